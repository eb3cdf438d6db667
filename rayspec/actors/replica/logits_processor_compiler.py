"""Has a replica's workers compile a request's grammar before the request is admitted, so that no step waits for it."""

import asyncio
import time
from collections.abc import Callable, Iterable

from rayspec.actors.replica.worker_group import WorkerHandle
from rayspec.actors.worker.actor import WorkerActor
from rayspec.cluster.calls import await_result, logging_failure, remote
from rayspec.cluster.tasks import Tasks
from rayspec.protocol import EngineRequest, PackedLogitsProcessors

# Smaller logits processors with no grammar compile faster within a step than through a call of their own.
_MAX_INLINE_BYTES = 4096
_FIRST_POLL_SECONDS = 0.002
_LONGEST_POLL_SECONDS = 0.1


class LogitsProcessorCompiler:
    """Compiles grammars and other large logits processors on the workers' background threads.

    A worker compiles whatever a step needs and it lacks, so a failure here is left for that step to find.
    """

    def __init__(
        self, sampling_workers: Callable[[], list[WorkerHandle]], tasks: Tasks, seconds: float, replica_id: int
    ) -> None:
        """`sampling_workers` gives the workers that sample at that moment. Each may take `seconds` to compile."""
        self._sampling_workers = sampling_workers
        self._tasks = tasks
        self._seconds = seconds
        self._replica_id = replica_id
        self._compiling: dict[str, asyncio.Task[None]] = {}
        self._compiled: dict[str, PackedLogitsProcessors] = {}

    @property
    def is_empty(self) -> bool:
        return not (self._compiling or self._compiled)

    def start(self, request: EngineRequest) -> asyncio.Task[None] | None:
        """Start compiling a request's logits processors, and return the task to wait for, if there is one."""
        processors = request.sampling.logits_processors
        if processors is None or processors.key in self._compiled:
            return None
        if not processors.slow_to_compile and len(processors.data) <= _MAX_INLINE_BYTES:
            return None
        if processors.key not in self._compiling:
            self._compiling[processors.key] = self._tasks.spawn(self._compile_everywhere(processors))
        return self._compiling[processors.key]

    def drop_unused(self, requests: Iterable[EngineRequest]) -> None:
        """Let the workers forget the logits processors that none of these requests has."""
        needed_keys = set()
        for request in requests:
            if request.sampling.logits_processors:
                needed_keys.add(request.sampling.logits_processors.key)

        unused_keys = (self._compiled.keys() | self._compiling.keys()) - needed_keys
        if not unused_keys:
            return
        for key in unused_keys:
            self._compiled.pop(key, None)
            if key in self._compiling:
                self._compiling.pop(key).cancel()
        for worker in self._sampling_workers():
            remote(worker, WorkerActor.retain_logits_processors, needed_keys, self._replica_id)

    async def compile_on_new_worker(self, worker: WorkerHandle) -> None:
        """Compile the logits processors that are in use on a worker that has replaced another."""
        await asyncio.gather(*[self._compile(worker, processors) for processors in self._compiled.values()])

    async def _compile_everywhere(self, processors: PackedLogitsProcessors) -> None:
        await asyncio.gather(*[self._compile(worker, processors) for worker in self._sampling_workers()])
        del self._compiling[processors.key]
        self._compiled[processors.key] = processors

    async def _compile(self, worker: WorkerHandle, processors: PackedLogitsProcessors) -> None:
        """Have one worker compile, and poll it until it has finished.

        A worker runs one Ray call at a time, so a call that waited for the end would hold up its steps.
        """
        deadline = time.monotonic() + self._seconds
        poll_seconds = _FIRST_POLL_SECONDS
        with logging_failure("A worker could not compile a request's logits processors ahead of its first step."):
            call = remote(worker, WorkerActor.compile_logits_processors, processors)
            while True:
                is_compiling = await await_result(call, self._seconds, "compiling a grammar")
                if not is_compiling or time.monotonic() >= deadline:
                    return
                await asyncio.sleep(poll_seconds)
                poll_seconds = min(2 * poll_seconds, _LONGEST_POLL_SECONDS)
                call = remote(worker, WorkerActor.is_compiling, processors.key)
