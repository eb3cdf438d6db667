"""The settings that the router reads."""

from dataclasses import dataclass


@dataclass(slots=True, frozen=True)
class Routing:
    """The `routing` settings."""

    policy: str = "predicted"
    prompt_weight: float = 0.25  # Prefilling one prompt token costs as much as generating this many output tokens.
    max_replays: int = 3
    recovery_seconds: float = 600  # A request waits this long while no replica is up.
    prefix_cache: bool = True
    ageing: float = 2.0
    head_start: int = 0
    max_pause: float = 10.0

    @property
    def orders_by_length(self) -> bool:
        """Whether the requests that are predicted to be short go first."""
        return self.policy == "predicted"
