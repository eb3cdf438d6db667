"""The actor that runs the draft model for several replicas."""

import logging
import queue
import threading
import time
import uuid
from collections.abc import Collection
from concurrent.futures import Future
from dataclasses import dataclass

from rayspec.actors.worker.actor import WorkerActor
from rayspec.cluster.placement_groups import remove_orphaned_groups
from rayspec.cluster.weight_store import WeightStore
from rayspec.config.settings import Config
from rayspec.errors import EngineError
from rayspec.models.specs.plan import ModelPlan
from rayspec.planning.kv_sizing import pool_blocks
from rayspec.planning.topology import Topology
from rayspec.protocol import DraftOutput, DraftStep, Vocabulary, decode, encode
from rayspec.workers.gathering import Gathering
from rayspec.workers.pool import PoolWorker

logger = logging.getLogger("rayspec")

# After this long without a health check, the actor looks whether its router is dead for good.
_ORPHAN_SECONDS = 10


@dataclass(slots=True, frozen=True)
class _QueuedStep:
    client_id: str
    step: DraftStep
    output: Future[DraftOutput]


class PoolActor(WorkerActor):
    """Takes calls on many threads. One more thread runs the model, on all the draft steps that wait for it."""

    def __init__(self, config: Config, topology: Topology, vocabulary: Vocabulary, store: WeightStore) -> None:
        super().__init__()
        self._config = config
        self._topology = topology
        self._vocabulary = vocabulary
        self._weight_store = store
        self._num_blocks = 0

        # A replica gets a new client id each time that it attaches.
        self._client_ids: dict[int, str] = {}
        self._logits_processor_keys: dict[int, Collection[str]] = {}

        self._queue: queue.SimpleQueue[_QueuedStep] = queue.SimpleQueue()
        self._model_lock = threading.Lock()
        self._model_thread: threading.Thread | None = None
        self._busy_since: float | None = None
        self._last_checked = time.monotonic()

    def size_cache(self) -> None:
        """Estimate how many KV blocks fit. This fails before any weights are fetched if the model cannot fit."""
        topology = self._topology
        assert topology.draft
        memory = self.memory(topology.draft.device)
        self._num_blocks = pool_blocks(self._config, memory, topology.draft, topology.pool, topology.sharing)

    def load(self, plan: ModelPlan | None) -> list[str]:
        """Load this draft model in place of the present one, and return the warnings. None only frees the model."""
        self.fetch(self._weight_store, plan.spec.updates if plan else ())
        with self._model_lock:
            self.keep({"drafter": plan})
            if plan is None or self._drafter:
                return []

            report = self.load_draft(plan, self._vocabulary, self._num_blocks)
            is_first_load = self._model_thread is None
            if is_first_load:
                self._measure_cache(plan)
            self.allocate(num_blocks=self._num_blocks, num_slots=self._num_blocks)
            if is_first_load:
                self._model_thread = threading.Thread(target=self._run_model, name="rayspec-drafts", daemon=True)
                self._model_thread.start()
            return report.warnings

    def attach(self, replica_id: int) -> str:
        """Forget what this replica has sent so far. Returns the client id under which it is to send its steps."""
        client_id = uuid.uuid4().hex
        self._client_ids[replica_id] = client_id
        return client_id

    def check_health(self, replica_ids: Collection[int]) -> None:
        """Forget all replicas but these, and raise if the model hangs."""
        self._last_checked = time.monotonic()
        for replica_id in set(self._client_ids) - set(replica_ids):
            self._client_ids.pop(replica_id, None)
            self._logits_processor_keys.pop(replica_id, None)

        busy_since = self._busy_since
        limit = self._config.timeouts.job
        if busy_since and self._last_checked - busy_since > limit:
            raise EngineError(f"A draft step has run for {limit:g} s. If that is normal, raise `timeouts`.")

    def draft(self, step: bytes) -> bytes:
        """Queue a replica's `DraftStep`, which comes with its client id, and wait for the output."""
        client_id, draft_step = decode(step)
        queued = _QueuedStep(client_id, draft_step, Future())
        self._queue.put(queued)
        return encode(queued.output.result(self._config.timeouts.job))

    def retain_logits_processors(self, keys: Collection[str], replica_id: int) -> None:
        self._logits_processor_keys[replica_id] = keys
        needed: set[str] = set()
        for replica_keys in list(self._logits_processor_keys.values()):
            needed.update(replica_keys)
        super().retain_logits_processors(needed, replica_id)

    def _measure_cache(self, plan: ModelPlan) -> None:
        """On a GPU, replace the estimate of the cache's size by what the loaded model really leaves."""
        memory = self.measure()
        if memory:
            self._num_blocks = pool_blocks(self._config, memory, plan, self._topology.pool)

    def _run_model(self) -> None:
        assert self._worker
        pool = PoolWorker(self._worker, self._num_blocks)
        gathering = Gathering()
        while True:
            batch = self._gather_batch(gathering)
            with self._model_lock:
                began = time.monotonic()
                self._busy_since = began
                self._draft_batch(pool, batch)
            gathering.note_batch([queued.client_id for queued in batch], time.monotonic() - began)
            self._busy_since = None

    def _gather_batch(self, gathering: Gathering) -> list[_QueuedStep]:
        """Wait for a step, and then briefly for the steps of the other replicas that are likely to come."""
        batch = [self._wait_for_step()]
        first_arrival = time.monotonic()
        while True:
            deadline = first_arrival + gathering.patience([queued.client_id for queued in batch])
            try:
                batch.append(self._queue.get(timeout=max(0, deadline - time.monotonic())))
            except queue.Empty:
                return batch

    def _wait_for_step(self) -> _QueuedStep:
        while True:
            try:
                return self._queue.get(timeout=_ORPHAN_SECONDS)
            except queue.Empty:
                if time.monotonic() - self._last_checked > _ORPHAN_SECONDS:
                    # If the router is dead, this removes the actor's own placement group, and so ends the actor.
                    remove_orphaned_groups()

    def _draft_batch(self, pool: PoolWorker, batch: list[_QueuedStep]) -> None:
        """Run the steps as one, and give each step its output or an exception."""
        client_ids = set(self._client_ids.values())
        served = [queued for queued in batch if queued.client_id in client_ids]
        failure: Exception = EngineError("The draft actor no longer serves this replica.")
        try:
            pool.retain(client_ids)
            outputs = pool.draft([(queued.client_id, queued.step) for queued in served])
            for queued, output in zip(served, outputs, strict=True):
                queued.output.set_result(output)
        except Exception as error:
            # The actor can go on, because each replica whose step failed attaches again, and so starts afresh.
            logger.exception("A draft step failed.")
            failure = error

        for queued in batch:
            if not queued.output.done():
                queued.output.set_exception(failure)
