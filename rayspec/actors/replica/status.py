"""How an engine and its replicas are doing."""

from dataclasses import dataclass

from rayspec.scheduler.totals import Totals


@dataclass(slots=True, frozen=True)
class ReplicaLoad:
    """One replica's load: its requests, its use of the KV caches, and whether it drafts."""

    running: int = 0
    paused: int = 0
    target_cache_usage: float = 0.0
    draft_cache_usage: float = 0.0
    swap_bytes: int = 0
    # This is the failure because of which the replica decodes without its drafter.
    draft_error: str | None = None
    # If the replica makes no drafts, this is the reason, which is one of `OFF_REASONS`.
    drafting_off: str | None = None


@dataclass(slots=True, frozen=True)
class ReplicaInfo:
    """One replica, as `Engine.replicas()` and `/health` show it."""

    id: int
    # The role is decode or prefill.
    role: str
    # The state is starting, up, degraded (the replica's drafter is down) or recovering.
    state: str
    requests: int
    restarts: int
    # This says why the replica is degraded or recovering.
    error: str | None


@dataclass(slots=True, frozen=True)
class Status:
    """The whole engine. Requests and bytes are summed over the replicas, and the caches' usage is their mean."""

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
    # This has the reason of each replica that makes no drafts.
    drafting_off: list[str]
    # This counts the actors of the draft pool that have failed and are not back yet.
    drafters_down: int = 0
    weights_version: int = 0
    # This is "paused" or "asleep" if the engine's user has halted it.
    halt: str | None = None

    @property
    def state(self) -> str:
        """The engine's health, which is one of these:

        - ok: it serves, and nothing has failed.
        - degraded: it serves, with fewer replicas or drafters than it should have.
        - idle: it has scaled to zero, or is on its way up from there.
        - recovering: no replica can decode, so requests wait.
        - paused or asleep: its user has halted it.
        """
        if self.halt:
            return self.halt

        decode_states = {replica.state for replica in self.replicas if replica.role == "decode"}
        if "up" not in decode_states and "degraded" not in decode_states:
            return "recovering" if "recovering" in decode_states else "idle"

        if self.drafters_down or any(replica.state in ("degraded", "recovering") for replica in self.replicas):
            return "degraded"
        return "ok"

    @property
    def error(self) -> str | None:
        """Why the engine cannot serve, if it is recovering."""
        if self.state != "recovering":
            return None
        for replica in self.replicas:
            if replica.error:
                return f"No replica is up yet. {replica.error}"
        return "No replica is up yet."
