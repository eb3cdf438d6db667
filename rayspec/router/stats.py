"""Keeps the figures that span a request's attempts, since a replica knows only of its own attempt."""

from dataclasses import dataclass

from rayspec.protocol import EngineOutput, Stats
from rayspec.scheduler.table import ROUND_STATS

_SUMMED_STATS = (*ROUND_STATS, "preemptions")


@dataclass(slots=True)
class RouterStats:
    """The part of a request's `Stats` that only the router knows."""

    num_replays: int = 0
    earlier_attempts: Stats | None = None  # The replicas that passed the request on have reported these figures.

    # These two fields are for reward-guided decoding.
    num_reasoning_steps: int = 0
    num_drafter_tokens: int = 0

    def count_reasoning_step(self, output: EngineOutput) -> None:
        """Count an output of a reward-guided answer, unless the output only gives the request back."""
        assert output.drafter_tokens is not None
        if output.token_ids or output.finish_reason != "returned":
            self.num_reasoning_steps += 1
            self.num_drafter_tokens += output.drafter_tokens

    def add_to(self, stats: Stats) -> None:
        """Turn the stats of the request's present attempt into the stats of the whole request."""
        stats.replays = self.num_replays
        stats.steps = self.num_reasoning_steps
        stats.drafter_tokens = self.num_drafter_tokens

        earlier = self.earlier_attempts
        if earlier is None:
            return
        stats.cached_tokens = earlier.cached_tokens
        stats.queue_seconds = earlier.queue_seconds
        for name in _SUMMED_STATS:
            total = getattr(stats, name) + getattr(earlier, name)
            setattr(stats, name, total)
