"""A record of one model's part in a step, for traces and for fitting profiles."""

from dataclasses import dataclass, field

from rayspec.protocol import MODEL, AcceptanceStats, Shape, Timing, request_id_of


@dataclass(slots=True, frozen=True)
class Interval:
    actor: str  # drafter or target
    name: str
    began: float
    seconds: float
    kernel_seconds: float  # zero unless they are the native CPU kernels
    overhead: float | None  # the rest of the time from sending to the output, unless the step was queued
    requests: int
    shapes: list[Shape]
    trials: list[int]  # by confidence bin, the draft model's first choices that were put to the test; or empty
    accepted: list[int]
    request_ids: list[str] = field(default_factory=list)

    @classmethod
    def of(
        cls,
        actor: str,
        name: str,
        timing: Timing,
        overhead: float | None,
        attempts: list[str],
        acceptance_stats: AcceptanceStats | None = None,
    ) -> "Interval":
        """Record a step. `attempts` are the ids that its requests have in the replica: see `attempt_id`."""
        ids = [request_id_of(each) for each in attempts]
        trials, accepted = (
            (acceptance_stats.trials[MODEL].tolist(), acceptance_stats.accepted[MODEL].tolist())
            if acceptance_stats
            else ([], [])
        )
        times = timing.began, timing.seconds, timing.kernel_seconds, overhead
        return cls(actor, name, *times, len(ids), timing.shapes, trials, accepted, ids)
