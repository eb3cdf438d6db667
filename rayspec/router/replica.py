"""What the router knows of each replica and of each request."""

from collections import OrderedDict, deque
from dataclasses import dataclass, field
from typing import Any

from rayspec.protocol import EngineRequest, Stats, WeightVersion
from rayspec.router.windows import Window
from rayspec.scheduler.capacity import CapacityReport, Demand
from rayspec.scheduler.policy import OVERRUN

_PREFIX_STEP = 64  # tokens


@dataclass(slots=True, eq=False)
class Routed:
    """A request, from its arrival at the router to its last output."""

    source: EngineRequest  # its `output` holds every token that the client has been sent
    prefixes: list[int]  # see `prefixes_of`
    predicted: float  # the answer's whole length
    arrived: float
    last_token: float  # when it got its last token, or else when it arrived
    head_start: int
    replica: "Replica | None" = None
    attempt: str = ""  # its id on that replica; outputs under an earlier one are stale
    since: float = 0.0  # when it came to that replica, or to the queue
    home: int | None = None  # the replica that it is to go to, if that has room
    passed: int = 0  # times that it let others go first, to wait for a replica with its prefix
    saved_kv: Any = None  # where its KV is, while that is between replicas
    prompt_work: float = 0.0  # in output tokens; zero once the prefill is done
    work: float = 0.0  # its part of the replica's work, or of the queue's
    crash_count: int = 0  # crashes that it was part of since it last made headway
    crashed_at: int = 0  # the length of its output at the last of them
    replays: int = 0
    steps: int = 0  # of a guided answer, over all its attempts
    drafter_tokens: int = 0
    earlier: Stats | None = None  # what the replicas that passed it on reported
    weight_version: WeightVersion | None = None  # of its present attempt, until its client has been sent that
    next_sibling: "Routed | None" = None  # the next sample of its prompt, until this one has started
    window: Window | None = None  # It is set if the request's call is too large to be queued at once.
    began_on: WeightVersion | None = (
        None  # The weights that made its call's latest tokens, if the client has sent it again.
    )
    is_bound: bool = False  # Its adapter has been looked up, and its weights have been checked.

    @property
    def suspect(self) -> bool:
        """Whether it was in enough crashes in a row to be run in isolation."""
        return self.crash_count >= 2

    @property
    def length(self) -> int:
        return len(self.source.prompt) + len(self.source.output)

    @property
    def remaining(self) -> float:
        """The tokens that it is expected to need still."""
        done = len(self.source.output)
        return min(self.source.max_tokens - done, max(self.predicted - done, OVERRUN * done, 1))

    def need(self, uncached: int, overdue: bool = False) -> Demand:
        """What it needs of a replica that lacks the KV of this many of its tokens."""
        past = len(self.source.output) >= self.head_start
        priority_class = (self.source.priority, past) if self.head_start else None
        return Demand(uncached + 1, 0 if self.source.kv_source else uncached, priority_class, overdue)


@dataclass(slots=True, eq=False)
class Replica:
    """A replica that is up."""

    id: int
    cache_tokens: int
    max_running: int
    prefill_only: bool = False
    room: CapacityReport = field(default_factory=CapacityReport)  # as last reported, less what has been sent since
    work: float = 0.0  # predicted, in output tokens
    requests: dict[str, Routed] = field(default_factory=dict)  # by attempt
    waiting: dict[str, Routed] = field(default_factory=dict)  # those that are paused or have not started
    leaving: dict[str, Routed] = field(default_factory=dict)  # those that it has been asked to give back
    commands: int = 0  # that it has been sent
    _unreported: deque[tuple[int, Demand]] = field(default_factory=deque)  # each with the number of its command
    _prefixes: OrderedDict[int, None] = field(default_factory=OrderedDict)  # what its cache probably holds

    @property
    def isolated(self) -> bool:
        return len(self.requests) == 1 and next(iter(self.requests.values())).suspect

    @property
    def up_to_date(self) -> bool:
        """Whether its last report covers all that it has been sent."""
        return self.room.commands == self.commands and not self._unreported

    def note_report(self, room: CapacityReport) -> None:
        """Take a report of its room, less the requests that were still on their way when it made that."""
        while self._unreported and self._unreported[0][0] <= room.commands:
            self._unreported.popleft()
        for _, need in self._unreported:
            room.take(need)
        self.room = room
        if self.leaving and room.commands == self.commands:
            self.leaving = {}
        for attempt in room.resumed:
            self.waiting.pop(attempt, None)
        self.waiting.update((each, self.requests[each]) for each in room.halted if each in self.requests)

    def add(self, request: Routed, need: Demand) -> None:
        """Note a request that goes out with the next command."""
        self.requests[request.attempt] = request
        self._unreported.append((self.commands + 1, need))
        self.room.take(need)
        for prefix in reversed(request.prefixes):
            self._prefixes[prefix] = None
            self._prefixes.move_to_end(prefix)
        while len(self._prefixes) > self.cache_tokens // _PREFIX_STEP:
            self._prefixes.popitem(last=False)
        self.reweigh(request)

    def remove(self, request: Routed) -> None:
        del self.requests[request.attempt]
        self.waiting.pop(request.attempt, None)
        self.work, request.work = self.work - request.work if self.requests else 0.0, 0.0

    def forget_prefixes(self) -> None:
        self._prefixes.clear()

    def uncached(self, request: Routed) -> int:
        """The request's tokens that this replica probably lacks the KV of."""
        cached = 0
        for prefix in request.prefixes:
            if prefix not in self._prefixes:
                break
            cached += _PREFIX_STEP
        return request.length - cached

    def reweigh(self, request: Routed) -> None:
        """Bring the request's part of `work` up to date."""
        work = request.prompt_work + (0 if self.prefill_only else request.remaining)
        self.work, request.work = self.work + work - request.work, work


def prefixes_of(request: EngineRequest) -> list[int]:
    """Hash the prompt's prefixes, one for every `_PREFIX_STEP` tokens."""
    hashes, prompt = [hash(request.cache_key)], request.prompt
    for end in range(_PREFIX_STEP, len(prompt) + 1, _PREFIX_STEP):
        hashes.append(hash((hashes[-1], *prompt[end - _PREFIX_STEP : end])))
    return hashes[1:]
