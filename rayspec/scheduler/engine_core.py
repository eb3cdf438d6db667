"""One replica as the router sees it: commands go in, and reports come out.

This class does no I/O and reads no clock. The coordinator drives it with real workers, and the simulator with timed
stand-ins.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from rayspec.errors import RayspecError
from rayspec.protocol import EngineOutput, EngineRequest, Stats
from rayspec.scheduler.capacity import CapacityReport
from rayspec.scheduler.executors.executor import Executor


@dataclass(slots=True, frozen=True)
class Failure:
    """Why a replica, or another part of the engine, has stopped working."""

    cause: str
    # The ids of the requests that were in the failed step, or None if those are unknown.
    request_ids: list[str] | None = None


@dataclass(slots=True, frozen=True)
class ReplicaReport:
    """The outputs that a replica has made since its last report, and the capacity that it has left."""

    outputs: list[EngineOutput]
    capacity: CapacityReport


class EngineCore:
    """Carries out the router's commands on one replica's scheduler.

    A new request is first deferred, so that the caller can fetch its KV and compile its grammar while the other
    requests go on. The caller then calls `admit`, and asks the executor for its next steps.
    """

    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self.scheduler = executor.scheduler
        self._deferred: dict[str, EngineRequest] = {}
        self._refusals: list[EngineOutput] = []
        # The router compares this count with its own, to tell which of its commands a report reflects.
        self._num_commands = 0

    @property
    def requests(self) -> list[EngineRequest]:
        """The unfinished requests, whether they are admitted or deferred."""
        admitted = [request.source for request in self.scheduler.requests.values()]
        return admitted + list(self._deferred.values())

    @property
    def has_refusals(self) -> bool:
        """Whether the next report ends a request that the scheduler could not take."""
        return bool(self._refusals)

    def execute(self, stops: list[str], give_back: list[str], starts: list[EngineRequest]) -> None:
        """Carry out one command: stop some requests, give others back if they still wait, and defer the new ones."""
        self._num_commands += 1
        self._stop(stops)
        self.scheduler.give_back(give_back)
        for request in starts:
            self._deferred[request.id] = request

    def is_deferred(self, request_id: str) -> bool:
        """Return whether a request still waits for `admit`. It does not if it was stopped meanwhile."""
        return request_id in self._deferred

    def admit(self, request_id: str) -> None:
        """Give a deferred request to the scheduler. If the scheduler refuses it, the next report has the error."""
        request = self._deferred.pop(request_id)
        try:
            self.executor.add(request)
        except RayspecError as error:
            refusal = EngineOutput(request.id, finish_reason="error", error=str(error), bad_request=True, stats=Stats())
            self._refusals.append(refusal)

    def stop_all(self) -> list[str]:
        """Stop every request, and return their ids. Their KV stays in the prefix cache."""
        request_ids = [*self.scheduler.requests, *self._deferred]
        self._stop(request_ids)
        return request_ids

    def reset(self) -> list[str]:
        """Drop all requests and outputs for a new router, and return the ids of those requests."""
        request_ids = self.stop_all()
        self.scheduler.outputs.take()
        self._refusals = []
        self._num_commands = 0
        return request_ids

    def capacity(self) -> CapacityReport:
        capacity = self.scheduler.admission.capacity_report()
        capacity.commands = self._num_commands
        return capacity

    def take_report(self) -> ReplicaReport:
        outputs = self._refusals + self.scheduler.outputs.take()
        self._refusals = []
        return ReplicaReport(outputs, self.capacity())

    def _stop(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            self.scheduler.abort(request_id)
            self._deferred.pop(request_id, None)
