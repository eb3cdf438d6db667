"""What a worker asks of the target model."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from rayspec.protocol import Array, ForwardBatch, HiddenStates, Logprob, PersistentBatch, RowError, SampleRows


@dataclass(slots=True)
class LogprobTarget:
    """A given token whose logprob is wanted."""

    row: int  # of the forward pass
    token: int
    top: int  # the likeliest tokens to report with it


@dataclass(slots=True)
class TargetPass:
    inputs: ForwardBatch
    sample_at: Array  # the row of the pass for each of `rows`
    rows: SampleRows
    targets: list[LogprobTarget]
    parents: Array  # of each of `rows`, as `reached_rows` takes them
    device_tokens: Any = None  # the draft tokens that are still on the device: see `Proposal`
    keeps_states: bool = False  # the proposer that reads the hidden states is on the same device


@dataclass(slots=True)
class Sampled:
    tokens: Array  # one for each of the pass's sample rows, or -1 where there is none
    logprobs: dict[int, Logprob] = field(default_factory=dict)  # by sample row, for the requests that want them
    target_logprobs: list[Logprob] = field(default_factory=list)
    explain: Callable[[int], RowError | None] | None = None  # why a sample row has no token; None if it was deferred
    hidden_states: HiddenStates | None = None
    reached: Array | None = None  # `reached_rows`, if the device has found them


@dataclass(slots=True)
class Advance:
    """The requests that a pass has given tokens."""

    slots: Array
    rows: Array  # of the pass; each gave its request's last token
    generated: Array  # the tokens of each answer by now
    new: Array  # those from this pass
    stopped: Array  # it has reached a stop token
    ended: Array  # it has reached that, or its length limit


class Target(Protocol):
    """The target model as a worker sees it.

    `ModelRunner` is the real one; the simulator and the tests have their own.
    """

    def run(self, batch: PersistentBatch, work: TargetPass) -> Sampled:
        """Run the pass, and sample at each position as the model would have alone."""

    def move(self, sources: Array, destinations: Array) -> None:
        """Copy the KV of some rows of the last pass to the slots of earlier ones. It follows any pass with a tree."""

    def skip(self) -> None:
        """Note a step that needs no pass."""

    def predict_lengths(self, batch: PersistentBatch, advance: Advance) -> Array | None:
        """Predict the tokens still to come, after the last pass. It is NaN for some requests, or None for all."""
