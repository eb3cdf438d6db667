"""A record of one model's part in a step, for traces and for fitting profiles."""

from dataclasses import dataclass, field

from rayspec.protocol import MODEL, AcceptanceStats, Shape, Timing, request_id_of


@dataclass(slots=True, frozen=True)
class Interval:
    """The time for which one model worked on one step."""

    actor: str  # It is "drafter" or "target".
    name: str
    began: float
    seconds: float
    kernel_seconds: float  # It is zero unless the kernels are the native CPU kernels.
    overhead: float | None  # The rest of the step's round trip, or None if the step was queued behind another.
    requests: int
    shapes: list[Shape]
    # For each confidence bin, the draft model's first choices that were verified, and those that were accepted.
    # Both lists are empty if the step verified nothing.
    trials: list[int]
    accepted: list[int]
    request_ids: list[str] = field(default_factory=list)

    @classmethod
    def of(
        cls,
        actor: str,
        name: str,
        timing: Timing,
        overhead: float | None,
        attempt_ids: list[str],
        acceptance_stats: AcceptanceStats | None = None,
    ) -> "Interval":
        """Record a step. `attempt_ids` are the ids that the step's requests have in the replica: see `attempt_id`."""
        trials = []
        accepted = []
        if acceptance_stats:
            trials = acceptance_stats.trials[MODEL].tolist()
            accepted = acceptance_stats.accepted[MODEL].tolist()

        return cls(
            actor=actor,
            name=name,
            began=timing.began,
            seconds=timing.seconds,
            kernel_seconds=timing.kernel_seconds,
            overhead=overhead,
            requests=len(attempt_ids),
            shapes=timing.shapes,
            trials=trials,
            accepted=accepted,
            request_ids=[request_id_of(attempt_id) for attempt_id in attempt_ids],
        )
