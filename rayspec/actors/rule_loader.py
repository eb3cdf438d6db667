"""Has a replica's workers compile a request's grammar before the request is admitted, so that no step waits for it."""

import asyncio
import time
from collections.abc import Callable, Iterable
from typing import Any

from rayspec.actors.calls import logging_failure, results
from rayspec.actors.tasks import Tasks
from rayspec.protocol import EngineRequest, PackedRules

_SMALL_BYTES = 4096  # smaller rules with no grammar compile faster within a step than by a call of their own
_FIRST_PAUSE, _LONGEST_PAUSE = 0.002, 0.1


class RuleLoader:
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
        self._loaded: dict[str, PackedRules] = {}

    def holds(self, request: EngineRequest) -> bool:
        """Hold the request back, and return True, if its rules have yet to be compiled."""
        rules = request.sampling.rules
        if rules is None or rules.key in self._loaded or not (rules.slow_to_compile or len(rules.data) > _SMALL_BYTES):
            return False
        self.held[request.id] = request
        if rules.key not in self._loading:
            self._loading[rules.key] = self._tasks.spawn(self._load(rules))
        return True

    def drop_unused(self, admitted: Iterable[EngineRequest]) -> None:
        """Let the workers forget the rules that no request has any more."""
        if not (known := self._loaded.keys() | self._loading.keys()):
            return
        needed = {each.sampling.rules.key for each in (*admitted, *self.held.values()) if each.sampling.rules}
        for key in known - needed:
            self._loaded.pop(key, None)
            if task := self._loading.pop(key, None):
                task.cancel()
        for worker in self._workers() if known - needed else ():
            worker.retain_rules.remote(needed, self._replica)

    async def reload(self, worker: Any) -> None:
        """Compile the rules that are in use on a worker that has replaced another."""
        await asyncio.gather(*(self._compile(worker, rules) for rules in list(self._loaded.values())))

    async def _load(self, rules: PackedRules) -> None:
        await asyncio.gather(*(self._compile(worker, rules) for worker in self._workers()))
        del self._loading[rules.key]
        self._loaded[rules.key] = rules
        self._admit([self.held.pop(each.id) for each in list(self.held.values()) if each.sampling.rules == rules])

    async def _compile(self, worker: Any, rules: PackedRules) -> None:
        """Have a worker compile rules on a thread, and poll it. A call that waited would hold up its steps."""
        deadline, pause = time.monotonic() + self._seconds, _FIRST_PAUSE
        with logging_failure("A worker could not compile a request's rules ahead of its first step."):
            call = worker.start_rules.remote(rules)
            while (await results([call], self._seconds, "compiling a grammar"))[0] and time.monotonic() < deadline:
                await asyncio.sleep(pause)
                call, pause = worker.compiling_rules.remote(rules.key), min(2 * pause, _LONGEST_PAUSE)
