"""The actor that clients talk to. It owns the replicas, and keeps each request's tokens for replays."""

import asyncio
import gc
import logging
import os
import time
import uuid

from rayspec.actors.replica.coordinator import Coordinator
from rayspec.actors.replica.messages import Loaded
from rayspec.actors.replica.status import Status
from rayspec.actors.replica.worker_group import WorkerHandle
from rayspec.actors.router.busy_clients import BusyClients
from rayspec.actors.router.messages import AdapterUpdate, AddedReplica, Publication, Session, Submission, WeightUpdate
from rayspec.actors.router.output_queues import OutputQueue, OutputQueues
from rayspec.actors.router.persistence import RouterStorage, Snapshot
from rayspec.actors.router.recordings import ENGINE_TRACE
from rayspec.actors.router.replica_set import ReplicaSet
from rayspec.actors.router.state import RouterState
from rayspec.actors.router.update_manager import UpdateManager
from rayspec.actors.router.weight_versions import WeightVersions
from rayspec.cluster.calls import Handle, await_results, logging_failure, remote
from rayspec.cluster.logs import LogBuffer, LogLine, LogPosition
from rayspec.cluster.ray_internals import ON_HEAD
from rayspec.cluster.tasks import Tasks
from rayspec.config.settings import Config
from rayspec.errors import EngineError
from rayspec.planning.model_state import ModelState
from rayspec.planning.roofline import first_estimate
from rayspec.protocol import decode, encode_outputs
from rayspec.router.dispatcher import Dispatcher
from rayspec.router.online_predictor import OnlinePredictor
from rayspec.scheduler.timeline import Interval

logger = logging.getLogger("rayspec")

ROUTER_OPTIONS = {
    "max_restarts": -1,
    "resources": ON_HEAD,  # The head is the one node whose loss nothing survives in any case.
    "enable_task_events": False,  # Ray's store would keep a record of every poll.
}

_HEALTH_CHECK_SECONDS = 1.0
_DELETE_SECONDS = 5
# After a restart, a change waits at most this long for the clients to send their requests again.
_RESUBMIT_SECONDS = 10
# Outputs are freed without the garbage collector, and each collection walks the requests' tokens, so it runs rarely.
_ALLOCATIONS_PER_COLLECTION = 100_000


class Router:
    """Sends each request to a replica, and each output to its client.

    If it dies, Ray starts it again. It then adopts its replicas as they are, and its clients send their requests again.
    """

    def __init__(self, key: str) -> None:
        """`key` names the setup that `deposit` has stored."""
        self._storage = RouterStorage(key)
        setup = self._storage.read_setup()
        setup.store.create()
        # If a background task fails, a restart is the one way back to a known state.
        self._tasks = Tasks(on_failure=lambda _: os._exit(1))

        self._target_cost = first_estimate(setup.topology.target)
        routing = setup.config.resolved_routing(self._target_cost)
        self._dispatcher = Dispatcher(routing, OnlinePredictor(), time.monotonic)
        models = ModelState(setup.topology)
        self._state = RouterState(
            config=setup.config,
            vocabulary=setup.vocabulary,
            store=setup.store,
            dispatcher=self._dispatcher,
            log=LogBuffer.of_actor(),
            flush=self._flush,
            save=self._save,
            committed=models,
            wanted=models,
        )
        versions = WeightVersions(self._state, setup.front_end)
        self._dispatcher.versions = versions
        self._replicas = ReplicaSet(self._state, self._tasks)
        self._updates = UpdateManager(self._state, self._replicas, versions)
        self._output_queues = OutputQueues()
        self._busy_clients = BusyClients(self._storage.read_busy_clients(), self._save_busy_clients)
        self._autoscaler = setup.config.autoscaler()

        self._publication: Publication | None = None
        self._is_published = asyncio.Event()
        # This is true once the replicas are loaded, and until the router is closed.
        self._is_serving = False
        # After a restart, calls wait for these two events.
        self._is_restored = asyncio.Event()
        self._takes_changes = asyncio.Event()

        snapshot = self._storage.read_snapshot()
        if snapshot:
            self._restore_state(snapshot)
            asyncio.get_event_loop().call_soon_threadsafe(self._tasks.spawn, self._restore_replicas(snapshot))
        else:
            self._is_restored.set()
            self._takes_changes.set()

    # Starting and stopping

    async def place(self) -> None:
        await self._replicas.place()

    async def load(self) -> Loaded:
        loaded = await self._replicas.load()
        self._begin_serving()
        return loaded

    async def publish(self, publication: Publication) -> None:
        """Keep what other programs need in order to connect by name."""
        self._publication = publication
        self._is_published.set()
        self._save()

    async def is_published(self) -> bool:
        return self._is_published.is_set()

    async def publication(self) -> Publication:
        await self._is_published.wait()
        assert self._publication
        return self._publication

    async def close(self) -> None:
        self._tasks.cancel()
        self._is_serving = False
        self._storage.delete()
        self._replicas.kill()
        store = self._state.store
        with logging_failure("The stored weights could not be deleted on every node."):
            await await_results(store.delete([store.folder]), _DELETE_SECONDS, "closing")

    # Requests

    async def submit(self, client_id: str, epoch: int, submissions: list[Submission]) -> Session:
        """Queue the requests of a client's calls, and return the session that has them."""
        await self._is_restored.wait()
        queue = self._hear_from(client_id, epoch)
        if queue.epoch == epoch:
            for submission in submissions:
                self._add_requests(client_id, submission)
            self._flush()
            self._busy_clients.add(client_id, epoch)
        return self._session_of(queue)

    async def abort(self, request_ids: list[str], _after: object = None) -> None:
        """End requests. Pass the call of `submit` as `_after`, and Ray will not let this call overtake it."""
        for request_id in request_ids:
            self._dispatcher.abort(request_id)
        self._flush()

    async def end_at(self, lengths: dict[str, int]) -> None:
        """Stop the requests in which a client has found a stop string. `lengths` says where each answer ends."""
        for request_id, length in lengths.items():
            self._dispatcher.end_at(request_id, length)
        self._flush()

    async def poll(self, client_id: str, epoch: int, expected: Session | None) -> tuple[Session, bytes]:
        """Return a client's session and its next outputs. A client that expects another session is told at once."""
        queue = self._hear_from(client_id, epoch)
        outputs = []
        if queue.epoch == epoch:
            if expected is None or expected == self._session_of(queue):
                await queue.wait()
            outputs = queue.take()
        return self._session_of(queue), encode_outputs(outputs)

    # Pauses, weights and adapters

    async def pause(self, mode: str) -> None:
        await self._prepare_for_change()
        await self._updates.pause(mode)

    async def resume(self) -> None:
        await self._prepare_for_change()
        self._updates.resume()

    async def set_asleep(self, asleep: bool) -> None:
        await self._prepare_for_change()
        await self._updates.set_asleep(asleep)

    async def update_weights(self, update: WeightUpdate) -> int:
        await self._prepare_for_change()
        return await self._updates.update_weights(update)

    async def update_adapter(self, update: AdapterUpdate) -> None:
        await self._prepare_for_change()
        await self._updates.update_adapter(update)

    async def adapters(self) -> dict[str, str]:
        """Return the digest of each adapter, by the adapter's name."""
        await self._is_restored.wait()
        models = self._state.committed
        return {name: models.digest_of(number) for name, number in models.names.items()}

    # Replicas

    async def add_replica(self) -> AddedReplica:
        await self._is_restored.wait()
        return await self._replicas.add()

    async def remove_replica(self, replica_id: int | None) -> int:
        await self._is_restored.wait()
        return self._replicas.remove(replica_id)

    async def status(self) -> Status:
        await self._is_restored.wait()
        return await self._replicas.status()

    # Logs and traces

    async def write_log(self, lines: list[LogLine]) -> None:
        self._state.log.add(lines)

    async def read_log(self, position: LogPosition | None) -> tuple[list[LogLine], LogPosition]:
        """Return the lines since a position that an earlier call gave, and the next position. None starts from now."""
        incarnation_id = self._state.incarnation_id
        if position is None:
            num_read = None
        elif position.incarnation_id == incarnation_id:
            num_read = position.num_lines
        else:
            num_read = 0
        lines, num_lines = self._state.log.since(num_read)
        return lines, LogPosition(incarnation_id, num_lines)

    async def trace(self, seconds: float) -> dict[int, list[Interval]]:
        """Record each replica's steps for this long."""
        await self._is_restored.wait()
        await self._collect_timelines()  # The new recording must get no step from before it.
        recordings = self._state.recordings
        key = uuid.uuid4().hex
        recordings.start(key)
        try:
            await self._collect_timelines()
            await asyncio.sleep(seconds)
            await self._collect_timelines()
            return recordings.take(key)
        finally:
            recordings.stop(key)
            self._tasks.spawn(self._collect_timelines())

    async def timelines(self) -> dict[int, list[Interval]]:
        """Return each replica's steps since the last call. Recording starts with the first call."""
        self._state.recordings.start(ENGINE_TRACE)
        self._save()
        await self._collect_timelines()
        return self._state.recordings.take(ENGINE_TRACE)

    # For rayspec's own tools

    async def retune(self, config: Config) -> None:
        """Change settings on the same loaded weights, for a benchmark. The router forgets what it learnt of lengths."""
        self._dispatcher.tune(config.resolved_routing(self._target_cost), OnlinePredictor())
        speculation = config.resolved_speculation()
        for replica in self._replicas.up:
            await replica.await_call(remote(replica.coordinator, Coordinator.retune, speculation))

    async def coordinators(self) -> dict[int, Handle[Coordinator]]:
        return {replica.id: replica.coordinator for replica in self._replicas.up}

    async def workers(self) -> tuple[list[WorkerHandle], WorkerHandle | None]:
        """Return the ranks and the drafter of the newest replica."""
        if not self._replicas.up:
            raise EngineError("No replica is up. Try again.")
        replica = self._replicas.up[-1]
        return await replica.await_call(remote(replica.coordinator, Coordinator.workers))

    async def pid(self) -> int:
        return os.getpid()

    def _begin_serving(self) -> None:
        gc.freeze()
        gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
        self._is_serving = True
        self._save()
        self._tasks.spawn(self._check_health())

    def _hear_from(self, client_id: str, epoch: int) -> OutputQueue:
        """Note a client's call, and return the queue of the client's latest epoch."""
        for request_id in self._output_queues.renew(client_id, epoch):
            self._dispatcher.forget(request_id)
        return self._output_queues.queue_of(client_id)

    def _session_of(self, queue: OutputQueue) -> Session:
        return Session(self._state.incarnation_id, queue.id)

    def _add_requests(self, client_id: str, submission: Submission) -> None:
        requests = decode(submission.requests)
        for request in requests:
            self._output_queues.expect(client_id, request.id)
        self._dispatcher.add_call(requests, submission.window, submission.began_on)
        if self._updates.refuses_requests and not submission.is_repeat:
            for request in requests:
                self._dispatcher.abort(request.id, "The engine is asleep. Wake it first.")

    def _flush(self) -> None:
        """Pass the dispatcher's commands to the replicas, and its outputs to the clients."""
        for replica_id, commands in self._dispatcher.take_commands().items():
            self._replicas.supervisors[replica_id].send(commands)
        self._output_queues.post(self._dispatcher.take_outputs())
        self._state.progress.notify()

    async def _prepare_for_change(self) -> None:
        await self._takes_changes.wait()
        # If the router crashes during the change, its next incarnation must not wait for an idle client.
        self._busy_clients.keep_only(self._output_queues.busy_client_ids)

    async def _collect_timelines(self) -> None:
        await asyncio.gather(*[replica.collect_timeline() for replica in self._replicas.up])

    async def _check_health(self) -> None:
        """Once a second, end what has waited too long, free unused adapters, and scale."""
        while True:
            await asyncio.sleep(_HEALTH_CHECK_SECONDS)
            self._expire_requests()
            self._busy_clients.keep_only(self._output_queues.busy_client_ids)
            if self._takes_changes.is_set() and self._updates.can_free_adapters:
                self._tasks.spawn(self._updates.free_adapters())
            self._autoscale()

    def _expire_requests(self) -> None:
        for request_id in self._output_queues.take_abandoned():
            logger.info("Request %s is dropped until its client, which has gone silent, comes back.", request_id)
            self._dispatcher.forget(request_id)

        errors = [replica.error for replica in self._replicas.supervisors.values() if replica.error]
        self._dispatcher.expire(errors[0] if errors else "")
        self._updates.expire_requests()
        self._flush()

    def _autoscale(self) -> None:
        dispatcher = self._dispatcher
        is_halted = dispatcher.is_admission_paused and not dispatcher.num_unpaused
        if self._autoscaler is None or is_halted:
            return
        work = max(dispatcher.work, dispatcher.num_undeferred)
        step = self._autoscaler.step(time.monotonic(), work, len(self._replicas.decoding))
        self._replicas.scale(step)

    def _save(self) -> None:
        """Keep what a restart needs in Ray's own store."""
        if not self._is_serving:
            return
        state = self._state
        snapshot = Snapshot(
            replicas=self._replicas.snapshot(),
            num_blocks=state.num_blocks,
            models=state.committed,
            change_log=state.change_log,
            # A pause that still waits for requests is not saved, or it would hold them back when they are sent again.
            is_paused=state.is_paused and not self._dispatcher.num_unpaused,
            keeps_answers=state.keeps_answers,
            has_engine_trace=state.recordings.has(ENGINE_TRACE),
            retired_totals=state.retired_totals,
            num_replays=self._dispatcher.num_replays,
            publication=self._publication,
        )
        self._storage.write_snapshot(snapshot)

    def _save_busy_clients(self, epochs: dict[str, int]) -> None:
        if self._is_serving:
            self._storage.write_busy_clients(epochs)

    def _restore_state(self, snapshot: Snapshot) -> None:
        state = self._state
        state.num_blocks = snapshot.num_blocks
        state.committed = snapshot.models
        state.wanted = snapshot.models
        state.change_log = snapshot.change_log
        state.is_paused = snapshot.is_paused
        state.keeps_answers = snapshot.keeps_answers
        state.retired_totals = snapshot.retired_totals
        if snapshot.has_engine_trace:
            state.recordings.start(ENGINE_TRACE)
        self._dispatcher.num_replays = snapshot.num_replays
        self._publication = snapshot.publication
        if snapshot.publication:
            self._is_published.set()

    async def _restore_replicas(self, snapshot: Snapshot) -> None:
        logger.warning("The router failed, and was restarted.")
        await self._replicas.restore(snapshot.replicas)
        self._begin_serving()
        self._updates.update_admission()
        self._is_restored.set()
        logger.info("The router is up again, with %d replicas.", len(self._replicas.up))

        await self._busy_clients.await_return(_RESUBMIT_SECONDS)
        self._takes_changes.set()
