"""The forward passes that a proposer asks of its model, and what they return."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from rayspec.protocol import Array, DraftBudget, ForwardBatch, PersistentBatch, SampleRows


@dataclass(slots=True)
class MultiStepDraft:
    """Forward passes that run one after another, with no word from the host between them."""

    batch: PersistentBatch
    rows: SampleRows  # the first position to draft, for each request
    inputs: ForwardBatch  # the token before it
    first: bool  # the prefill has already run those inputs
    passes: int
    left: Array  # the tokens that each request may still draft
    budget: DraftBudget
    is_async: bool = False  # do not wait for the output


@dataclass(slots=True)
class BurstOutput:
    """What a burst sampled. Each array is [passes, requests]."""

    tokens: Array  # -1 where the sampling settings allow none
    scores: Array  # each token's share of the softmax of the noisy scores
    entropies: Array
    runners_up: Array
    device_tokens: Any = (
        None  # the tokens as a flat tensor, if the arrays are not to be read until the device is waited for
    )


@dataclass(slots=True)
class Leaves:
    """The tokens of trees whose children are wanted."""

    batch: PersistentBatch
    rows: SampleRows
    inputs: ForwardBatch | None  # None for the roots, which the prefill has run
    parents: Array  # where each one's parent comes among the roots and the leaves since
    budget: DraftBudget


@dataclass(slots=True)
class Children:
    """Each leaf's likeliest next tokens under the request's noise, best first."""

    tokens: Array  # [leaves, CHILDREN]; -1 where the sampling settings allow no more
    scores: Array
    entropies: Array  # [leaves]


class Runner(Protocol):
    """Runs the model. `DraftRunner` is the real one, and the simulator and the tests have their own."""

    asynchronous: bool  # reading a result stalls the device, so bursts should be long

    def copy_blocks(self, copies: list[tuple[int, int]]) -> None: ...

    def prefill(self, batch: PersistentBatch, slots: Array, inputs: ForwardBatch, drafting: Array) -> Array | None:
        """Run the inputs, and keep the last state of the sequences at `drafting`.

        It may return their predicted lengths, which are not to be read until the device is waited for.
        """

    def draft(self, burst: MultiStepDraft) -> BurstOutput: ...

    def branch(self, leaves: Leaves) -> Children: ...

    def keep(self, indices: Array) -> None:
        """Go on with only these of the requests in the last burst."""

    def mark(self, wait: bool) -> Callable[[], float]:
        """End a step of an `asynchronous` runner. See `Stream.mark`."""
