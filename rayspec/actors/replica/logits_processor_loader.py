"""Has a replica's workers compile a request's grammar before the request is admitted, so that no step waits for it."""

import asyncio
import time
from collections.abc import Callable, Iterable
from typing import Any

from rayspec.cluster.calls import logging_failure, results
from rayspec.cluster.tasks import Tasks
from rayspec.protocol import EngineRequest, PackedLogitsProcessors

_SMALL_BYTES = 4096  # smaller rules with no grammar compile faster within a step than by a call of their own
_FIRST_PAUSE, _LONGEST_PAUSE = 0.002, 0.1


class LogitsProcessorLoader:
    """Holds requests back while the workers compile their sampling rules.

    A worker compiles any rules that a step needs and it lacks, so a failure here is left for that step to find.
    """

    def __init__(
        self,
        workers: Callable[[], list[Any]],
        admit: Callable[[list[EngineRequest]], None],
        tasks: Tasks,
        seconds: float,
        replica: int,
    ) -> None:
        """`workers` gives those that sample, and `admit` is called with the requests whose rules are ready."""
        self.held: dict[str, EngineRequest] = {}
        self._workers, self._admit, self._tasks, self._seconds = workers, admit, tasks, seconds
        self._replica = replica
        self._loading: dict[str, asyncio.Task[None]] = {}
        self._loaded: dict[str, PackedLogitsProcessors] = {}

    def holds(self, request: EngineRequest) -> bool:
        """Hold the request back, and return True, if its rules have yet to be compiled."""
        logits_processors = request.sampling.logits_processors
        if (
            logits_processors is None
            or logits_processors.key in self._loaded
            or not (logits_processors.slow_to_compile or len(logits_processors.data) > _SMALL_BYTES)
        ):
            return False
        self.held[request.id] = request
        if logits_processors.key not in self._loading:
            self._loading[logits_processors.key] = self._tasks.spawn(self._load(logits_processors))
        return True

    def drop_unused(self, admitted: Iterable[EngineRequest]) -> None:
        """Let the workers forget the rules that no request has any more."""
        if not (known := self._loaded.keys() | self._loading.keys()):
            return
        needed = {
            each.sampling.logits_processors.key
            for each in (*admitted, *self.held.values())
            if each.sampling.logits_processors
        }
        for key in known - needed:
            self._loaded.pop(key, None)
            if task := self._loading.pop(key, None):
                task.cancel()
        for worker in self._workers() if known - needed else ():
            worker.retain_logits_processors.remote(needed, self._replica)

    async def reload(self, worker: Any) -> None:
        """Compile the rules that are in use on a worker that has replaced another."""
        await asyncio.gather(
            *(self._compile(worker, logits_processors) for logits_processors in list(self._loaded.values()))
        )

    async def _load(self, logits_processors: PackedLogitsProcessors) -> None:
        await asyncio.gather(*(self._compile(worker, logits_processors) for worker in self._workers()))
        del self._loading[logits_processors.key]
        self._loaded[logits_processors.key] = logits_processors
        self._admit(
            [
                self.held.pop(each.id)
                for each in list(self.held.values())
                if each.sampling.logits_processors == logits_processors
            ]
        )

    async def _compile(self, worker: Any, logits_processors: PackedLogitsProcessors) -> None:
        """Have a worker compile rules on a thread, and poll it. A call that waited would hold up its steps."""
        deadline, pause = time.monotonic() + self._seconds, _FIRST_PAUSE
        with logging_failure("A worker could not compile a request's rules ahead of its first step."):
            call = worker.compile_logits_processors.remote(logits_processors)
            while (await results([call], self._seconds, "compiling a grammar"))[0] and time.monotonic() < deadline:
                await asyncio.sleep(pause)
                call, pause = (
                    worker.compiling_logits_processors.remote(logits_processors.key),
                    min(2 * pause, _LONGEST_PAUSE),
                )
