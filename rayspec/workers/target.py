"""The interface between a worker and its target model."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from rayspec.protocol import Array, ForwardBatch, HiddenStates, Logprob, PersistentBatch, RowError, SampleRows


@dataclass(slots=True)
class LogprobQuery:
    """Asks for the logprob of a token that is already known, such as a token of the prompt."""

    pass_row: int  # The row of the forward pass that comes before the token.
    token: int
    num_top: int  # The number of the likeliest tokens to report with the token.


@dataclass(slots=True)
class TargetPass:
    """One forward pass of the target, and the sampling after the pass."""

    inputs: ForwardBatch
    # [sample rows] The row of the forward pass whose logits each sample row uses.
    sample_at: Array
    # The request and the position of each sample row.
    rows: SampleRows
    # [sample rows] The sample row of each row's parent in its draft. A request's last token is its own parent.
    parents: Array
    # The known tokens whose logprobs are wanted.
    queries: list[LogprobQuery] = field(default_factory=list)
    # A tensor of the draft tokens that the host has not seen. In `inputs`, the id -1 - i stands for its token i.
    device_tokens: Any = None
    # Whether the draft head that reads the hidden states is on the same device, and so can take them as a tensor.
    keep_states_on_device: bool = False


@dataclass(slots=True)
class Sampled:
    """The result of a `TargetPass`."""

    # [sample rows] The sampled tokens. A row without a token has -1.
    tokens: Array
    # By sample row, the sampled token's logprob, if the row's request asks for logprobs.
    logprobs: dict[int, Logprob] = field(default_factory=dict)
    # The result of each of the pass's queries.
    query_logprobs: list[Logprob] = field(default_factory=list)
    # Given a sample row without a token, this returns the reason. It returns None if the row was only deferred.
    explain_missing_token: Callable[[int], RowError | None] | None = None
    # The hidden states of every row of the pass, if a draft head reads them.
    hidden_states: HiddenStates | None = None
    # [sample rows] The result of `reached_rows`, if the device has computed it.
    reached: Array | None = None


@dataclass(slots=True)
class Advance:
    """How far a round has taken the requests that it sampled. Each array has one entry for each of those requests."""

    slots: Array  # The request's slot in the worker's table.
    pass_rows: Array  # The row of the forward pass that gave the request's last token.
    num_generated: Array  # The length of the answer after the round.
    num_new: Array  # The number of the answer's tokens that are from this round.
    stopped: Array  # Whether the answer has reached a stop token.
    ended: Array  # Whether the answer has reached a stop token or its length limit.

    def take(self, indices: list[int]) -> "Advance":
        """Return the entries of some of the requests."""
        return Advance(
            slots=self.slots[indices],
            pass_rows=self.pass_rows[indices],
            num_generated=self.num_generated[indices],
            num_new=self.num_new[indices],
            stopped=self.stopped[indices],
            ended=self.ended[indices],
        )


class Target(Protocol):
    """The target model as a worker sees it. `ModelRunner` is the real one. The simulator and the tests have fakes."""

    def run(self, batch: PersistentBatch, work: TargetPass) -> Sampled:
        """Run the pass, and sample at each position exactly as the model would have without drafts."""

    def move(self, sources: Array, destinations: Array) -> None:
        """Copy the KV of some rows of the last pass to the slots of earlier rows.

        The worker calls this after every pass that has tree masks, even if there is nothing to move.
        """

    def skip(self) -> None:
        """Take note of a step that needs no pass."""

    def predict_lengths(self, batch: PersistentBatch, advance: Advance) -> Array | None:
        """Predict the number of tokens still to come for each request of `advance`, from the last pass.

        A request without a prediction gets NaN. The result may be None if no request has a prediction.
        """
