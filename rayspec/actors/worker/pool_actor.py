"""The actor that holds the draft model for several replicas."""

import contextlib
import logging
import queue
import threading
import time
import uuid
from collections.abc import Collection
from concurrent.futures import Future
from typing import Any

from rayspec.actors.worker.actor import WorkerActor
from rayspec.cluster.placement_groups import sweep
from rayspec.cluster.weight_store import WeightStore
from rayspec.errors import EngineError
from rayspec.models.specs.plan import ModelPlan
from rayspec.protocol import DraftStep, Vocabulary, decode, encode
from rayspec.workers.gathering import Gathering
from rayspec.workers.pool import PoolWorker

logger = logging.getLogger("rayspec")

_ORPHAN_SECONDS = 10  # without a check by the router, after which the actor looks whether that is dead


class PoolActor(WorkerActor):
    """Takes calls on many threads. One more thread runs the model, on all the draft steps that wait for it."""

    def __init__(self, job_seconds: float) -> None:
        super().__init__()
        self._job_seconds = job_seconds
        self._clients: dict[int, str] = {}  # by replica; a coordinator that starts afresh is a new client
        self._rules: dict[int, Collection[str]] = {}  # by replica, the token rules that it needs
        self._steps: queue.SimpleQueue[tuple[str, DraftStep, Future[Any]]] = queue.SimpleQueue()
        self._busy_since: float | None = None
        self._checked = time.monotonic()
        self._model_lock = threading.Lock()
        self._blocks = 0  # until it is first allocated

    def allocate(self, blocks: int, slots: int) -> None:
        super().allocate(blocks, slots)
        was_allocated = self._blocks > 0
        self._blocks = blocks
        if not was_allocated:
            pool = PoolWorker(self._worker, blocks)
            threading.Thread(target=self._run, args=(pool,), name="rayspec-drafts", daemon=True).start()

    def hold(self, plan: ModelPlan | None, vocabulary: Vocabulary, store: WeightStore) -> None:
        """Hold this draft model in place of the present one, or none."""
        self.fetch(store, plan.spec.updates if plan else ())
        with self._model_lock:
            self.keep({"drafter": plan})
            if plan and not self._drafter:
                self.load_draft(plan, vocabulary, self._blocks)
                self.allocate(self._blocks, self._blocks)

    def attach(self, replica: int) -> str:
        """Forget what this replica has sent so far. Returns the name under which it is to send its steps."""
        client = self._clients[replica] = uuid.uuid4().hex
        return client

    def check(self, replicas: Collection[int]) -> None:
        """Forget the replicas other than these, and raise if the model hangs."""
        self._checked, since = time.monotonic(), self._busy_since
        for replica in set(self._clients) - set(replicas):
            self._clients.pop(replica, None)
            self._rules.pop(replica, None)
        if since and self._checked - since > self._job_seconds:
            raise EngineError(f"A draft step has run for {self._job_seconds:g} s. If that is normal, raise `timeouts`.")

    def draft(self, step: bytes) -> bytes:
        (client, message), output = decode(step), Future[Any]()
        self._steps.put((client, message, output))
        return encode(output.result(self._job_seconds))

    def retain_logits_processors(self, needed: Collection[str], replica: int) -> None:
        self._rules[replica] = needed
        super().retain_logits_processors({key for keys in list(self._rules.values()) for key in keys}, replica)

    def _run(self, pool: PoolWorker) -> None:
        gathering = Gathering()
        while True:
            try:
                waiting = [self._steps.get(timeout=_ORPHAN_SECONDS)]
            except queue.Empty:
                if time.monotonic() - self._checked > _ORPHAN_SECONDS:
                    sweep()
                continue
            could_begin = time.monotonic()
            with contextlib.suppress(queue.Empty):
                while True:
                    begin = could_begin + gathering.patience([client for client, _, _ in waiting])
                    waiting.append(self._steps.get(timeout=max(0, begin - time.monotonic())))
            with self._model_lock:
                self._busy_since = began = time.monotonic()
                self._draft(pool, waiting)
            gathering.note_batch([client for client, _, _ in waiting], time.monotonic() - began)
            self._busy_since = None

    def _draft(self, pool: PoolWorker, waiting: list[tuple[str, DraftStep, Future[Any]]]) -> None:
        clients = set(self._clients.values())
        known = [each for each in waiting if each[0] in clients]
        failure: Exception = EngineError("The draft actor no longer serves this replica.")
        try:
            pool.retain(clients)
            for (_, _, future), output in zip(known, pool.draft([each[:2] for each in known]), strict=True):
                future.set_result(output)
        except Exception as error:  # its replicas attach again, and so start afresh
            logger.exception("A draft step failed.")
            failure = error
        for _, _, future in waiting:
            if not future.done():
                future.set_exception(failure)
