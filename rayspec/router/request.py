"""What the router knows of a request."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from rayspec.protocol import EngineOutput, EngineRequest, WeightVersion
from rayspec.router.length_prediction import remaining_tokens
from rayspec.router.stats import RouterStats
from rayspec.scheduler.capacity import Demand

if TYPE_CHECKING:
    from rayspec.router.replica import Replica
    from rayspec.router.windows import Window

_SUSPECT_CRASHES = 2  # A request that was in this many crashes in a row runs in isolation.
_PROGRESS_TOKENS = 16  # A request's crash count is reset once the request has this many new tokens.


@dataclass(slots=True, eq=False)
class RoutedRequest:
    """A request, from its arrival at the router to its last output. Each run of it on a replica is an attempt."""

    source: EngineRequest  # Its `output` holds every token that the client has been sent.
    predicted_length: float  # This is the length of the whole answer.
    head_start: int
    arrival_time: float
    last_token_time: float  # Until the first token, this is when the router got the request.
    since: float  # The request came to its replica, to the queue or to the paused requests at this time.
    window: "Window | None" = None  # It is set if the request's call is too large to be queued at once.
    stats: RouterStats = field(default_factory=RouterStats)

    # These fields say which weights the request runs on.
    began_on: WeightVersion | None = None  # If the client has sent the call again, these made its latest tokens.
    is_bound: bool = False  # The adapter has been looked up, and the weights have been checked.
    unsent_weight_version: WeightVersion | None = None  # The attempt's first output tells the client of this version.

    # These fields guide the choice of a replica.
    prefix_hashes: list[int] = field(default_factory=list)
    preferred_replica_id: int | None = None  # The request goes to this replica, if the replica can take it.
    times_overtaken: int = 0  # The request has let this many others go first, to wait for a replica with its prefix.
    next_sibling: "RoutedRequest | None" = None  # This is the prompt's next sample, until this sample has started.
    saved_kv: Any = None  # This says where the request's KV is, while the KV is between replicas.

    # These fields describe the present attempt.
    replica: "Replica | None" = None
    attempt: str = ""  # This is the request's id on its replica. Outputs under an earlier attempt's id are stale.
    prefill_work: float = 0.0  # This is in output tokens, and is 0 once the prefill is done.
    work: float = 0.0  # This is the request's part of its replica's work, or of the queue's work.

    crash_count: int = 0  # The request has been in this many crashes since it last made progress.
    num_generated_at_crash: int = 0

    @property
    def is_suspect(self) -> bool:
        """Whether the request may be the cause of the crashes that it was in."""
        return self.crash_count >= _SUSPECT_CRASHES

    @property
    def num_tokens(self) -> int:
        return len(self.source.prompt) + len(self.source.output)

    @property
    def remaining(self) -> float:
        """How many more tokens the request is expected to generate."""
        return remaining_tokens(self.source, self.predicted_length)

    def demand(self, num_uncached: int, is_overdue: bool = False) -> Demand:
        """Return what the request needs of a replica that lacks the KV of this many of its tokens."""
        source = self.source
        priority_class = None
        if self.head_start:
            is_past_head_start = len(source.output) >= self.head_start
            priority_class = (source.priority, is_past_head_start)

        num_kv_tokens = num_uncached + 1
        num_prefill_tokens = 0 if source.kv_source else num_uncached
        return Demand(num_kv_tokens, num_prefill_tokens, priority_class, is_overdue)

    def note_output(self, output: EngineOutput, now: float) -> None:
        """Keep the tokens and the figures of an output of the present attempt."""
        source = self.source
        if output.token_ids:
            source.output += output.token_ids
            self.last_token_time = now
            self.prefill_work = 0.0
        if output.remaining is not None:
            self.predicted_length = len(source.output) + output.remaining
        if output.drafter_tokens is not None:
            self.stats.count_reasoning_step(output)
        if self.crash_count and len(source.output) >= self.num_generated_at_crash + _PROGRESS_TOKENS:
            self.crash_count = 0

    def note_crash(self) -> None:
        self.crash_count += 1
        self.num_generated_at_crash = len(self.source.output)

    def forget_saved_kv(self) -> None:
        self.source.kv_source = None
        self.saved_kv = None
