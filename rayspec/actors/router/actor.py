"""The actor that clients talk to. It owns the replicas, and keeps each request's tokens so that any can go on."""

import asyncio
import gc
import json
import logging
import os
import pickle
import time
import uuid
from typing import Any

from ray import cloudpickle

from rayspec.actors.replica.model_loader import Loaded
from rayspec.actors.replica.status import Status
from rayspec.actors.router.busy_clients import BusyClients
from rayspec.actors.router.messages import Session, Submission
from rayspec.actors.router.output_queues import OutputQueue, OutputQueues
from rayspec.actors.router.replica_set import ENGINE_TRACE, ReplicaSet, Snapshot
from rayspec.actors.router.state import RouterState, new_recording
from rayspec.actors.router.update_manager import UpdateManager
from rayspec.cluster.calls import logging_failure, results
from rayspec.cluster.logs import LogBuffer, LogLine
from rayspec.cluster.ray_internals import ON_HEAD, store_delete, store_get, store_put
from rayspec.cluster.tasks import Tasks
from rayspec.cluster.weight_store import WeightStore
from rayspec.config.settings import Config
from rayspec.errors import EngineError
from rayspec.planning.model_state import ModelState
from rayspec.planning.roofline import first_estimate
from rayspec.planning.topology import Topology
from rayspec.protocol import Vocabulary, decode, encode_outputs
from rayspec.router.dispatcher import Dispatcher
from rayspec.router.online import OnlinePredictor
from rayspec.scheduler.timeline import Interval

logger = logging.getLogger("rayspec")

ROUTER_OPTIONS = {
    "max_restarts": -1,
    "resources": ON_HEAD,  # The head is the one node whose loss nothing survives in any case.
    "enable_task_events": False,  # Ray's store would keep a record of every poll.
}
_HEALTH_CHECK_SECONDS = 1.0
_DELETE_SECONDS = 5
_RESUBMIT_SECONDS = 10  # at most, that a change waits after a restart for clients to send their requests again
_YOUNG_OBJECTS = 100_000  # between collections; outputs are freed without one, and each walks the requests' tokens
NAMESPACE = "rayspec"  # of named engines, and in Ray's store


def deposit(
    config: Config, topology: Topology, vocabulary: Vocabulary, store: WeightStore, front_end: tuple[object, ...]
) -> str:
    """Put a router's arguments in Ray's store, and return their key.

    Large constructor arguments would belong to the driver, and a restart would fail once that has gone.
    """
    key = uuid.uuid4().hex
    store_put(NAMESPACE, key, cloudpickle.dumps((config, topology, vocabulary, store, front_end)))
    return key


class Router:
    """Sends each request to a replica, and each output to its client.

    If it dies, Ray starts it again. It then adopts its replicas as they are, and its clients send their requests again.
    """

    def __init__(self, key: str) -> None:
        """Read the arguments that `deposit` stored under `key`."""
        config, topology, vocabulary, store, front_end = pickle.loads(store_get(NAMESPACE, key))
        self._topology = topology
        self._keys = key, f"{key}/saved", f"{key}/clients"
        self._dispatcher = Dispatcher(
            config.resolved_routing(first_estimate(topology.target)), OnlinePredictor(), time.monotonic
        )
        self._tasks = Tasks(lambda _: os._exit(1))  # a restart is the one way back to a known state
        store.create()
        state, log = ModelState(topology), LogBuffer.of_actor()
        self._shared = RouterState(
            config, vocabulary, self._dispatcher, self._flush, self._save, log, store, state, state
        )
        self._replicas = ReplicaSet(self._shared, self._tasks)
        self._changes = self._dispatcher.versions = UpdateManager(self._shared, self._replicas, front_end)
        self._output_queues = OutputQueues()
        self._busy_clients = BusyClients(json.loads(store_get(NAMESPACE, self._keys[2]) or "{}"), self._save_clients)
        self._autoscaler = config.autoscaler()
        self._published: tuple[str, bytes] | None = None
        self._is_published = asyncio.Event()
        self._serving = False  # it has loaded its replicas, and has not been closed
        self._resumed = asyncio.Event()
        self._takes_changes = asyncio.Event()
        if stored := store_get(NAMESPACE, self._keys[1]):
            snapshot, self._published = pickle.loads(stored)
            if self._published:
                self._is_published.set()
            asyncio.get_event_loop().call_soon_threadsafe(self._tasks.spawn, self._resume(snapshot))
        else:
            self._resumed.set()
            self._takes_changes.set()

    # Starting and stopping

    async def place(self) -> None:
        await self._replicas.place()

    async def load(self) -> Loaded:
        loaded = await self._replicas.load()
        self._begin()
        return loaded

    async def publish(self, version: str, description: bytes) -> None:
        """Keep what other programs need to connect by name."""
        self._published = version, description
        self._is_published.set()
        self._save()

    async def is_published(self) -> bool:
        return self._is_published.is_set()

    async def published(self) -> tuple[str, bytes] | None:
        await self._is_published.wait()
        return self._published

    async def close(self) -> None:
        self._tasks.cancel()
        self._serving = False
        for key in self._keys:
            store_delete(NAMESPACE, key)
        self._replicas.stop()
        with logging_failure("The stored weights could not be deleted on every node."):
            await results(self._shared.store.delete([self._shared.store.folder]), _DELETE_SECONDS, "closing")

    # Requests

    async def submit(self, client: str, epoch: int, submissions: list[Submission]) -> Session:
        """Queue the requests of a client's calls, and return the session that has them."""
        await self._resumed.wait()
        queue = self._hear(client, epoch)
        if queue.epoch == epoch:
            for submission in submissions:
                self._add_call(client, submission)
            self._flush()
            self._busy_clients.add(client, epoch)
        return self._session_of(queue)

    async def abort(self, request_ids: list[str], _after: object = None) -> None:
        """End requests. Pass the `submit` call as `_after`, and Ray will not let this one overtake it."""
        for request_id in request_ids:
            self._dispatcher.abort(request_id)
        self._flush()

    async def end_at(self, lengths: dict[str, int]) -> None:
        """Stop the requests in whose first tokens the front end has found a stop string."""
        for request_id, length in lengths.items():
            self._dispatcher.end_at(request_id, length)
        self._flush()

    async def poll(self, client: str, epoch: int, expected: Session | None) -> tuple[Session, bytes]:
        """Return a client's session and its next outputs. A client that expects another session is told at once."""
        queue = self._hear(client, epoch)
        outputs = []
        if queue.epoch == epoch:
            if expected in (None, self._session_of(queue)):
                await queue.wait()
            outputs = queue.take()
        return self._session_of(queue), encode_outputs(outputs)

    # Weights and adapters

    async def change(self, method: str, *arguments: object) -> Any:
        """Call `pause`, `resume`, `set_asleep`, `update` or `set_adapter` of `UpdateManager`."""
        await self._takes_changes.wait()
        self._busy_clients.keep_only(self._output_queues.owners)  # so that a crash in the change awaits no idle client
        return await getattr(self._changes, method)(*arguments)

    async def adapters(self) -> dict[str, str]:
        """The digest of each adapter, by its name."""
        await self._resumed.wait()
        state = self._shared.committed
        return {name: state.digest_of(number) for name, number in state.names.items()}

    # Replicas

    async def add_replica(self) -> tuple[int, tuple[str, ...]]:
        await self._resumed.wait()
        return await self._replicas.add()

    async def remove_replica(self, replica_id: int | None) -> int:
        await self._resumed.wait()
        return self._replicas.remove(replica_id)

    async def status(self) -> Status:
        await self._resumed.wait()
        reports = await asyncio.gather(*(each.report() for each in self._replicas.supervisors.values()))
        loads, totals = [load for _, load in reports], self._shared.retired.copy()
        for supervisor in self._replicas.supervisors.values():
            totals.add(supervisor.totals)
        running, paused = sum(each.running for each in loads), sum(each.paused for each in loads)
        return Status(
            replicas=[info for info, _ in reports],
            running=running,
            paused=paused,
            waiting=max(0, self._dispatcher.num_undeferred - running - paused),
            target_cache_usage=sum(each.target_cache_usage for each in loads) / max(1, len(loads)),
            draft_cache_usage=sum(each.draft_cache_usage for each in loads) / max(1, len(loads)),
            swap_bytes=sum(each.swap_bytes for each in loads),
            predicted_work=self._dispatcher.work,
            replays=self._dispatcher.replays,
            totals=totals,
            drafting_off=[each.drafting_off for each in loads if each.drafting_off],
            drafters_down=sum(bool(each.error) for each in self._replicas.pool),
            weights_version=self._shared.committed.versions["target"],
            halt="asleep" if self._shared.committed.asleep else "paused" if self._shared.paused else None,
        )

    # Logs and traces

    async def write_log(self, lines: list[LogLine]) -> None:
        self._shared.log.add(lines)

    async def read_log(self, place: tuple[str, int] | None) -> tuple[list[LogLine], tuple[str, int]]:
        """Return the lines since a place that an earlier call gave, and the next place. None starts from now."""
        life = self._shared.life
        lines, count = self._shared.log.since(place and place[1] * (place[0] == life))
        return lines, (life, count)

    async def trace(self, seconds: float) -> dict[int, list[Interval]]:
        """Record each replica's steps for this long."""
        await self._resumed.wait()
        await self._record()  # so that it gets no step from before
        recordings, key = self._shared.recordings, uuid.uuid4().hex
        recording = recordings[key] = new_recording()
        try:
            await self._record()
            await asyncio.sleep(seconds)
            await self._record()
        finally:
            del recordings[key]
            self._tasks.spawn(self._record())
        return {replica: list(recording[replica]) for replica in sorted(recording)}

    async def timelines(self) -> dict[int, list[Interval]]:
        """Each replica's steps since the last call. Recording starts with the first."""
        recording = self._shared.recordings.setdefault(ENGINE_TRACE, new_recording())
        self._save()
        await self._record()
        return {replica: list(recording.pop(replica)) for replica in sorted(recording)}

    # For rayspec's own tools

    async def retune(self, config: Config) -> None:
        """Change settings on the same loaded weights, for a benchmark. The router forgets what it learnt of lengths."""
        self._dispatcher.tune(config.resolved_routing(first_estimate(self._topology.target)), OnlinePredictor())
        await asyncio.gather(*(each.call("retune", config.resolved_speculation()) for each in self._replicas.up))

    async def coordinators(self) -> dict[int, Any]:
        return {each.id: each.actor.handle for each in self._replicas.up if each.actor}

    async def workers(self) -> tuple[list[Any], Any]:
        """The ranks and the drafter of one replica."""
        if not self._replicas.up:
            raise EngineError("No replica is up. Try again.")
        return await self._replicas.up[-1].call("workers")

    async def pid(self) -> int:
        return os.getpid()

    async def _resume(self, snapshot: Snapshot) -> None:
        logger.warning("The router failed, and was restarted.")
        await self._replicas.resume(snapshot)
        self._begin()
        self._changes.settle()
        self._resumed.set()
        logger.info("The router is up again, with %d replicas.", len(self._replicas.up))
        await self._busy_clients.await_return(_RESUBMIT_SECONDS)
        self._takes_changes.set()

    async def _record(self) -> None:
        await asyncio.gather(*(each.record() for each in self._replicas.up))

    def _begin(self) -> None:
        gc.freeze()
        gc.set_threshold(_YOUNG_OBJECTS)
        self._serving = True
        self._save()
        self._tasks.spawn(self._check_health())

    def _save(self) -> None:
        """Keep what a restart needs in Ray's own store."""
        if self._serving:
            store_put(NAMESPACE, self._keys[1], pickle.dumps((self._replicas.snapshot(), self._published)))

    def _save_clients(self, epochs: dict[str, int]) -> None:
        if self._serving:
            store_put(NAMESPACE, self._keys[2], json.dumps(epochs).encode())

    def _hear(self, client: str, epoch: int) -> OutputQueue:
        """Note a client's call, and return the queue of the client's latest epoch."""
        for request_id in self._output_queues.renew(client, epoch):
            self._dispatcher.forget(request_id)
        return self._output_queues.queue_of(client)

    def _session_of(self, queue: OutputQueue) -> Session:
        return Session(self._shared.life, queue.id)

    def _add_call(self, client: str, submission: Submission) -> None:
        requests = decode(submission.requests)
        for request in requests:
            self._output_queues.expect(client, request.id)
        self._dispatcher.add_call(requests, submission.window, submission.began_on)
        if self._changes.refuses_requests and not submission.is_repeat:
            for request in requests:
                self._dispatcher.abort(request.id, "The engine is asleep. Wake it first.")

    def _flush(self) -> None:
        for replica_id, commands in self._dispatcher.take_commands().items():
            self._replicas.supervisors[replica_id].send(commands)
        self._output_queues.post(self._dispatcher.take_outputs())

    async def _check_health(self) -> None:
        dispatcher, replicas = self._dispatcher, self._replicas
        while True:
            await asyncio.sleep(_HEALTH_CHECK_SECONDS)
            for request_id in self._output_queues.take_abandoned():
                logger.info("Request %s is dropped until its client, which has gone silent, comes back.", request_id)
                dispatcher.forget(request_id)
            dispatcher.expire(next((each.error for each in replicas.supervisors.values() if each.error), ""))
            self._changes.expire()
            self._flush()
            self._busy_clients.keep_only(self._output_queues.owners)
            if self._takes_changes.is_set() and self._changes.can_free_adapters:
                self._tasks.spawn(self._changes.free_adapters())
            if self._autoscaler and (not dispatcher.holds or dispatcher.num_unheld):
                work = max(dispatcher.work, dispatcher.num_undeferred)
                replicas.scale(self._autoscaler.step(time.monotonic(), work, len(replicas.decoding)))
