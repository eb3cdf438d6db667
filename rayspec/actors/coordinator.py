"""The actor that drives one replica: it sends the scheduler's jobs to the workers and posts the results."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer

from rayspec.actors.group import Loaded, WorkerGroup
from rayspec.actors.mailboxes import Mailboxes
from rayspec.actors.topology import Topology
from rayspec.config import Config
from rayspec.errors import EngineError, RayspecError
from rayspec.protocol import DraftJob, Event, Stats, Vocabulary, decode, encode
from rayspec.roofline import first_guess
from rayspec.scheduling.policies.policy import Speculation
from rayspec.scheduling.scheduler import Scheduler, Ticket
from rayspec.scheduling.speculator import Speculator, possible_overlaps
from rayspec.scheduling.timeline import Interval
from rayspec.scheduling.totals import Totals
from rayspec.text import TextStream

logger = logging.getLogger(__name__)

_PATROL_SECONDS = 1.0
_RECORDED_JOBS = 100_000


@dataclass(slots=True, frozen=True)
class Status:
    error: str | None  # why the replica cannot serve
    running: int
    waiting: int
    target_cache_usage: float
    draft_cache_usage: float
    totals: Totals


class Coordinator:
    """Owns its workers, so they and their devices go when it does."""

    _scheduler: Scheduler

    def __init__(self, config: Config, topology: Topology, vocabulary: Vocabulary) -> None:
        self._config = config
        self._topology = topology
        self._tokenizer = Tokenizer.from_str(vocabulary.tokenizer)
        self._group = WorkerGroup(config, topology, vocabulary)
        self._mailboxes = Mailboxes()
        self._tasks: set[asyncio.Task[None]] = set()
        self._error: str | None = None
        self._timeline: deque[Interval] | None = None
        self._published: asyncio.Future[tuple[str, bytes]] = asyncio.Future()

    async def place(self) -> None:
        await self._group.place()

    async def load(self) -> Loaded:
        config, topology = self._config, self._topology
        loaded = await self._group.load()
        draft_positions = topology.draft.max_positions if topology.draft else 0
        limits = config.limits(
            topology.target.device, self._group.blocks, loaded.max_model_len, draft_positions, topology.drafter
        )
        costs = first_guess(topology.target), first_guess(topology.draft) if topology.draft else None
        speculator = Speculator(
            config.resolved_speculation(), *costs, possible_overlaps(topology.draft_bundle is not None, limits.drafter)
        )
        self._scheduler = Scheduler(limits, speculator, time.monotonic)
        self._spawn(self._patrol())
        return loaded

    async def publish(self, version: str, description: bytes) -> None:
        """Keep what other programs need to connect by name."""
        self._published.set_result((version, description))

    async def published(self) -> tuple[str, bytes]:
        return await asyncio.shield(self._published)

    async def submit(self, client: str, submissions: bytes) -> None:
        for submission in decode(submissions):
            self._mailboxes.expect(client, submission.id)
            try:
                if self._error:
                    raise EngineError(self._error)
                self._scheduler.add(submission, TextStream(self._tokenizer, submission))
            except RayspecError as error:
                self._mailboxes.post([Event(submission.id, finish_reason="error", error=str(error), stats=Stats())])
        self._advance([])

    async def abort(self, request_ids: list[str], _after: None = None) -> None:
        """Pass the `submit` call as `_after`, and Ray will not let this one overtake it."""
        self._end(request_ids)

    async def poll(self, client: str) -> bytes:
        return encode(await self._mailboxes.collect(client))

    async def status(self) -> Status:
        residency = self._scheduler.residency
        running = sum(not request.finished for request in residency.running)
        target, draft = (
            1 - pool.free / pool.size if pool.size else 0.0 for pool in (residency.target_pool, residency.draft_pool)
        )
        waiting = len(self._scheduler.requests) - running
        return Status(self._error, running, waiting, target, draft, self._scheduler.totals)

    async def retune(self, speculation: Speculation) -> None:
        """Lets a benchmark compare settings on the same loaded weights."""
        self._scheduler.speculator.tune(speculation)

    async def timeline(self) -> list[Interval]:
        """The jobs since the last call. Recording starts with the first."""
        recorded, self._timeline = list(self._timeline or []), deque(maxlen=_RECORDED_JOBS)
        return recorded

    async def workers(self) -> tuple[list[Any], Any]:
        return self._group.ranks, self._group.drafter

    async def close(self) -> None:
        self._group.stop()

    def _advance(self, events: list[Event]) -> None:
        # Jobs go out first: the workers are waiting, and the clients can be told while they compute.
        for ticket in self._scheduler.next_jobs():
            self._spawn(self._finish(ticket, self._group.send(ticket.job)))
        self._mailboxes.post(events)

    async def _finish(self, ticket: Ticket, calls: list[Any]) -> None:
        try:
            reply = await self._group.receive(calls)
        except RayspecError as error:
            if isinstance(ticket.job, DraftJob):
                logger.error("The drafter failed, so decoding goes on without it: %s", error)
                self._scheduler.speculator.drafter_up = False
            else:
                self._break(str(error))
            self._advance(self._scheduler.fail(ticket, str(error)))
        else:
            if self._timeline is not None:
                self._timeline.append(Interval.of(ticket, reply, time.monotonic()))
            self._advance(self._scheduler.complete(ticket, reply))

    async def _patrol(self) -> None:
        while not self._error:
            await asyncio.sleep(_PATROL_SECONDS)
            self._end(self._mailboxes.abandoned(), "The client stopped asking for this request's tokens.")
            if not self._scheduler.requests:
                try:
                    await self._group.check_target()
                except RayspecError as error:
                    self._break(str(error))

    def _end(self, request_ids: list[str], error: str | None = None) -> None:
        self._advance([event for each in request_ids for event in self._scheduler.abort(each, error)])

    def _break(self, cause: str) -> None:
        self._error = self._error or f"{cause} Restart the engine."
        self._end(list(self._scheduler.requests), self._error)

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            logger.error("The coordinator failed", exc_info=error)
            self._break(f"The coordinator failed: {error!r}.")
