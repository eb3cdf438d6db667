"""The forward passes that a proposer asks of its draft model, and what they return. This module needs no torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from rayspec.protocol import Array, DraftBudget, ForwardBatch, PersistentBatch, SampleRows


@dataclass(slots=True)
class MultiStepDraft:
    """Asks for several tokens of each chain. The passes run one after another, with no word from the host between."""

    batch: PersistentBatch
    rows: SampleRows  # These are the first positions to draft, one for each chain.
    inputs: ForwardBatch  # This holds the token before each of those positions.
    first: bool  # These are the chains' first tokens, so the prefill has already run `inputs`.
    passes: int  # Each chain gets this many tokens.
    left: Array  # [chains]: how many more tokens each chain may have. Tokens beyond that number are ignored.
    budget: DraftBudget
    is_async: bool = False  # The runner returns without waiting for the device.


@dataclass(slots=True)
class MultiStepOutput:
    """What a `MultiStepDraft` sampled. Each array is [passes, chains]."""

    tokens: Array  # A token is -1 where the sampling settings allow no token.
    scores: Array  # A score is the token's share of the softmax of the logits, after the noise has been added.
    entropies: Array  # These are of the model's own distributions, in nats.
    runners_up: Array  # These are the second choices, or -1.

    # For an async draft, this is `tokens` as a flat tensor. The arrays may then be read only after waiting for the
    # device.
    device_tokens: Any = None


@dataclass(slots=True)
class Leaves:
    """Asks for the children of some leaves of draft trees."""

    batch: PersistentBatch
    rows: SampleRows  # These are the positions of the children, one for each leaf.
    inputs: ForwardBatch | None  # This is None if the leaves are the roots, which the prefill has already run.
    parents: Array  # [leaves]: the index of each leaf's parent, among the roots and all the leaves run since.
    budget: DraftBudget


@dataclass(slots=True)
class Children:
    """Each leaf's likeliest next tokens under its request's noise, best first."""

    tokens: Array  # [leaves, CHILDREN]: a token is -1 where the sampling settings allow no more tokens.
    scores: Array  # [leaves, CHILDREN]
    entropies: Array  # [leaves]


class Runner(Protocol):
    """Runs a draft model. `DraftRunner` runs a real model, and the simulator and the tests have stand-ins.

    A draft step calls `prefill`, and then either `draft` and `keep` for chains, or `branch` for trees. The runner
    keeps the hidden states that one call leaves for the next.
    """

    # Reading a result stalls the device, as on a GPU, so a multi-step draft should have many passes.
    asynchronous: bool

    def copy_blocks(self, copies: list[tuple[int, int]]) -> None:
        """Copy the KV of each pair's first block to its second block."""

    def prefill(self, batch: PersistentBatch, slots: Array, inputs: ForwardBatch, drafting: Array) -> Array | None:
        """Run the inputs, and keep the last hidden state of the sequences whose indices are in `drafting`.

        A runner that predicts lengths returns the tokens still to come in each of those sequences' answers. That array
        may be read only after waiting for the device.
        """

    def draft(self, multi_step: MultiStepDraft, /) -> MultiStepOutput:
        """Sample the next tokens of each chain."""

    def keep(self, indices: Array) -> None:
        """Go on with only these chains of the last multi-step draft."""

    def branch(self, leaves: Leaves) -> Children:
        """Run the leaves, and find their children."""

    def mark(self, wait: bool) -> Callable[[], float]:
        """End a draft step of an `asynchronous` runner, and wait for the device if `wait` is true.

        Once the device has been waited for, the result gives the seconds since the device finished the step.
        """
