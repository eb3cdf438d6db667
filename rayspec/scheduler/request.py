"""What the scheduler keeps of a request besides its row in the request table."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rayspec.protocol import Array, EngineRequest, Logprob, Stats
from rayspec.scheduler.rule_hooks import UNCONSTRAINED, RuleConstraints, RuleState

# A request's priority, and whether the request is past its head start. The lowest class goes first.
PriorityClass = tuple[int, bool]


class QueueKey(NamedTuple):
    """A request's place in the waiting queue. The lowest key goes first."""

    priority: int
    has_no_token: bool  # A stream that has begun goes before the requests that have no token yet.
    delayed_arrival_time: float  # The arrival time, plus a delay for the predicted length.


@dataclass(slots=True, eq=False)
class Request:
    """A request, from its arrival at the replica to its last output."""

    source: EngineRequest
    stats: Stats
    arrival_time: float
    max_length: int  # The request ends on this replica once its prompt and output have this many tokens.

    # While the request has a slot, the table has the current values of these fields.
    last_token_time: float  # It is infinite before the first token.
    num_reported: int  # The caller has this many of the request's first tokens.
    saved_tokens: Array | None = None  # The prompt and the output, as int32.
    predicted_remaining: float = math.nan  # See `LengthPredictions.remaining`.

    slot: int | None = None  # A request has a slot while it runs or is paused.
    is_finished: bool = False
    queue_key: QueueKey = field(init=False)  # It is set whenever the request joins the waiting queue.
    was_passed_over: bool = False  # A step has been scheduled while the request waited for a slot.

    shares_prefix: bool = True  # The request may add its blocks to the prefix cache.
    block_hashes: list[bytes] = field(default_factory=list)  # The hashes of its first full blocks.

    unreported_logprobs: list[Logprob] = field(default_factory=list)
    unreported_prompt_logprobs: list[Logprob] | None = None  # It is None if they are unwanted, or have been reported.

    rule_state: RuleState | None = None  # It is set if the acceptance rule drives the request.
    constraints: RuleConstraints = UNCONSTRAINED

    @property
    def id(self) -> str:
        return self.source.id

    @property
    def priority_class(self) -> PriorityClass:
        """The priority class of a request without a slot."""
        num_output_tokens = len(self.tokens) - len(self.source.prompt)
        return self.source.priority, num_output_tokens >= self.source.head_start

    @property
    def tokens(self) -> Array:
        """The tokens of a request without a slot. The table has the tokens of a request with a slot."""
        if self.saved_tokens is None:
            self.saved_tokens = np.array(self.source.prompt + self.source.output, np.int32)
        return self.saved_tokens
