"""The faults that a soak injects. Each hits one process of the engine's own embedded Ray, by the id that it reports."""

import signal
from dataclasses import dataclass
from random import Random

import psutil

from rayspec.actors.replica.coordinator import Coordinator
from rayspec.actors.router.actor import Router
from rayspec.actors.worker.actor import WorkerActor
from rayspec.cluster.calls import remote, result
from rayspec.engine import Engine

_ASK_SECONDS = 60


@dataclass(slots=True, frozen=True)
class Fault:
    victim: str  # It is drafter, rank, coordinator, router, prefill rank, replica, client, weights or adapter.
    action: str  # It is killed, paused, drained, suspended, updated or swapped.

    def __str__(self) -> str:
        return f"{self.victim} {self.action}"


CLIENT_SUSPENDED = Fault("client", "suspended")
WEIGHTS_UPDATED = Fault("weights", "updated")
ADAPTER_SWAPPED = Fault("adapter", "swapped")


def possible_faults(engine: Engine) -> list[Fault]:
    """List the faults of this engine's own actors."""
    victims = ["rank", "coordinator", "router"] + ["drafter"] * bool(engine._connection.handle.topology.draft_bundle)
    victims += ["prefill rank"] * any(each.role == "prefill" for each in engine.replicas())
    drains = [Fault("replica", "drained")] * (sum(each.role == "decode" for each in engine.replicas()) > 1)
    return [Fault(victim, action) for victim in victims for action in ("killed", "paused")] + drains


def inject(engine: Engine, fault: Fault, random: Random) -> psutil.Process | None:
    """Inject a fault into the router or the busiest replica. Returns the process that was hit, or None for a drain."""
    role = "prefill" if fault.victim == "prefill rank" else "decode"
    replica = max((each for each in engine.replicas() if each.role == role), key=lambda each: each.requests).id
    if fault.action == "drained":
        engine.remove_replica(replica)
        engine.add_replica()
        return None
    process = psutil.Process(_pid_of(engine, fault.victim, replica, random))
    process.send_signal(signal.SIGKILL if fault.action == "killed" else signal.SIGSTOP)
    return process


def _pid_of(engine: Engine, victim: str, replica_id: int, random: Random) -> int:
    if victim == "router":
        return engine._connection.ask(Router.pid)

    coordinator = engine._connection.ask(Router.coordinators)[replica_id]
    if victim == "coordinator":
        return result(remote(coordinator, Coordinator.pid), _ASK_SECONDS, "being found")

    ranks, drafter = result(remote(coordinator, Coordinator.workers), _ASK_SECONDS, "being found")
    if victim == "drafter" and drafter:
        worker = drafter
    else:
        worker = random.choice(ranks)
    return result(remote(worker, WorkerActor.pid), _ASK_SECONDS, "being found")
