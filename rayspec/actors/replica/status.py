"""How an engine and its replicas are doing."""

from dataclasses import dataclass

from rayspec.scheduler.totals import Totals


@dataclass(slots=True, frozen=True)
class Load:
    """One replica's load: its requests, its use of the KV caches, and whether it drafts."""

    running: int = 0
    paused: int = 0
    target_cache_usage: float = 0.0
    draft_cache_usage: float = 0.0
    swap_bytes: int = 0
    draft_error: str | None = None  # why it decodes without its drafter
    drafting_off: str | None = None  # why it makes no drafts: one of `OFF_REASONS`


@dataclass(slots=True, frozen=True)
class ReplicaInfo:
    id: int
    role: str  # decode or prefill
    state: str  # starting, up, degraded (its drafter is down) or recovering
    requests: int
    restarts: int
    error: str | None  # why it is degraded or recovering


@dataclass(slots=True, frozen=True)
class Status:
    replicas: list[ReplicaInfo]
    running: int
    paused: int
    waiting: int
    target_cache_usage: float
    draft_cache_usage: float
    swap_bytes: int
    predicted_work: float
    replays: int
    totals: Totals
    drafting_off: list[str]  # the reason of each replica that makes no drafts
    drafters_down: int = 0  # the actors of the pool that have failed, and are not back yet
    weights_version: int = 0
    halt: str | None = None  # paused or asleep

    @property
    def state(self) -> str:
        """The engine's health.

        It is ok, degraded (it serves with less than it should have), idle (it has scaled to zero, or is on its way up
        from there) or recovering (requests wait). Its user may also have it paused or asleep.
        """
        if self.halt:
            return self.halt
        states = {each.state for each in self.replicas if each.role == "decode"}
        if not states & {"up", "degraded"}:
            return "recovering" if "recovering" in states else "idle"
        failed = self.drafters_down or any(each.state in ("degraded", "recovering") for each in self.replicas)
        return "degraded" if failed else "ok"

    @property
    def error(self) -> str | None:
        causes = [each.error for each in self.replicas if each.error]
        return f"No replica is up yet. {causes[0] if causes else ''}".strip() if self.state == "recovering" else None
