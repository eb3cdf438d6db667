"""Follows each request from replica to replica, and keeps its tokens.

A request's tokens depend only on its prompt, settings and seed. So to move it is to start it elsewhere with the
tokens that the client already has.
"""

import dataclasses
import itertools
import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from rayspec.errors import EngineError, RequestError
from rayspec.protocol import EngineOutput, EngineRequest, Stats, WeightVersion, attempt_id, request_id_of
from rayspec.router.placement import Placement, Routing
from rayspec.router.replica import Replica, Routed, prefixes_of
from rayspec.router.windows import Window, Windows
from rayspec.scheduler.capacity import CapacityReport, Demand
from rayspec.scheduler.table import ROUND_STATS

logger = logging.getLogger("rayspec")

_PROGRESS_TOKENS = 16  # new tokens after which a request's crash count is reset
_SUMMED_STATS = (*ROUND_STATS, "preemptions")


class Predictor(Protocol):
    def predict(self, request: EngineRequest) -> float:
        """Predict the length of the answer, in tokens."""

    def observe(self, request: EngineRequest, cut: bool) -> None:
        """Learn from a finished request. If `cut`, its answer was truncated and would have been longer."""


class Superseded(EngineError):
    """The weights or the adapter that an answer began on have been replaced, so the answer cannot go on."""


class Versions:
    """Says which weights a request gets. This base class is for an engine whose weights never change."""

    def bind(self, request: EngineRequest, began_on: WeightVersion | None) -> None:
        """Look up the adapter of a request that is about to be queued. Raises RequestError if there is none.

        `began_on` identifies the weights of the request's earlier tokens. Raises Superseded if it cannot go on.
        """

    def weight_version(self, request: EngineRequest) -> WeightVersion | None:
        """Identify the weights that the request would run on now."""
        return None


@dataclass(slots=True)
class Commands:
    """The requests that one replica is to stop, to give back if they still wait, and to start, in that order."""

    stops: list[str] = field(default_factory=list)
    give_back: list[str] = field(default_factory=list)
    starts: list[EngineRequest] = field(default_factory=list)
    saved_kv: dict[str, Any] = field(default_factory=dict)  # by request in `starts`: where its KV is


class Dispatcher:
    """Decides which replica runs each request.

    After any call, carry out `take_commands()` and give the clients `take_outputs()`.
    """

    def __init__(self, routing: Routing, predictor: Predictor, clock: Callable[[], float]) -> None:
        self.requests: dict[str, Routed] = {}
        self.replicas: dict[int, Replica] = {}  # those that are up
        self.replays = 0
        self.versions = Versions()
        self.held: dict[str, Routed] = {}  # the requests that wait for `release`
        self.holds = False  # whether new requests go to `held`, and not to the queue
        self._homes: dict[str, int] = {}  # for requests that are expected back, the replicas that had them
        self._placement = Placement(self.replicas)
        self._windows = Windows()
        self._suspects: dict[str, Routed] = {}  # those that wait to run in isolation
        self._clock = clock
        self._attempts = itertools.count()
        self._commands: dict[int, Commands] = {}
        self._outputs: list[EngineOutput] = []
        self._reported: list[Replica] = []  # those that have reported since the last `take_commands`
        self._served = clock()  # when a replica that decodes was last known to be up
        self._last_admitted: Routed | None = None
        self.tune(routing, predictor)

    def tune(self, routing: Routing, predictor: Predictor) -> None:
        self._routing, self._predictor = routing, predictor
        self._placement.tune(routing)

    @property
    def work(self) -> float:
        """The predicted work that is outstanding in the whole engine, in output tokens."""
        queued = self._placement.begun.work + self._placement.new.work
        queued += sum(each.remaining for each in self._suspects.values())
        return sum(each.work for each in self.replicas.values()) + queued

    @property
    def num_unheld(self) -> int:
        """The requests that are deferred, queued or on a replica."""
        return len(self.requests) - len(self.held)

    @property
    def num_undeferred(self) -> int:
        """The requests other than those that wait for a place in their call's window."""
        return len(self.requests) - self._windows.num_deferred

    def add_call(
        self, sources: list[EngineRequest], window_size: int | None, began_on: WeightVersion | None = None
    ) -> None:
        """Add one call's requests, of which at most `window_size` are to be queued or running at once."""
        window = None
        if window_size is not None and len(sources) > window_size:
            window = Window(window_size)
        for source in sources:
            self.add(source, window, began_on)

    def add(self, source: EngineRequest, window: Window | None = None, began_on: WeightVersion | None = None) -> None:
        """Queue a request, or hold it while `holds` is set."""
        predicted, head_start, now = self._predictor.predict(source), self._routing.head_start, self._clock()
        request = self.requests[source.id] = Routed(source, [], predicted, now - source.age, now, head_start, since=now)
        request.home = self._homes.pop(source.id, None)
        request.window = window
        request.began_on = began_on
        if self.holds:
            self.held[source.id] = request
        else:
            self._admit(request)

    def hold_all(self) -> None:
        """Take every request back from its replica, to go on from its tokens after `release`."""
        self.holds = True
        for request in [each for each in self.requests.values() if each.source.id not in self.held]:
            self._withdraw(request)
            request.source.kv_source = request.saved_kv = None  # it may be of other weights by then
            self.held[request.source.id], request.since = request, self._clock()

    def release(self) -> None:
        """Queue the held requests, and stop holding new ones."""
        held, self.held, self.holds = self.held, {}, False
        for request in held.values():
            self._admit(request)

    def abort(self, request_id: str, error: str | None = None, bad_request: bool = False) -> None:
        """Stop a request, and make its last output at once."""
        if request := self.requests.get(request_id):
            stats = Stats(prompt_tokens=len(request.source.prompt), generated_tokens=len(request.source.output))
            _complete_stats(stats, request)
            self.forget(request_id)
            reason = "error" if error else "abort"
            output = EngineOutput(request_id, finish_reason=reason, error=error, bad_request=bad_request, stats=stats)
            if not request.source.output:  # or its client has the stamp of its last tokens
                output.weight_version = self.versions.weight_version(request.source)
            self._outputs.append(output)

    def forget(self, request_id: str) -> None:
        """Stop a request, with no last output."""
        self._withdraw(self.requests.pop(request_id))
        self.held.pop(request_id, None)

    def end_at(self, request_id: str, length: int) -> None:
        """Stop a request whose answer turned out to end after `length` tokens."""
        if request := self.requests.get(request_id):
            del request.source.output[length:]
            self._predictor.observe(request.source, cut=False)
            self.abort(request_id)

    def receive(
        self,
        replica_id: int,
        outputs: list[EngineOutput],
        room: CapacityReport | None,
        saved_kv: Mapping[str, Any] | None = None,
    ) -> None:
        """Take a replica's report. `saved_kv` says where the KV of the requests that it passes on is."""
        if replica := self.replicas.get(replica_id):
            now = self._clock()
            for output in outputs:
                if request := replica.requests.get(output.request_id):
                    self._take(replica, request, output, now, saved_kv)
            if room:
                replica.note_report(room)
                self._placement.note_change(replica)
                self._reported.append(replica)

    def replica_up(self, replica: Replica, room: CapacityReport, dropped: Collection[str] = ()) -> None:
        """Add a replica. `dropped` are the attempts that it ran for an earlier router, whose KV it may still have."""
        self.replicas[replica.id] = replica
        self._homes.update((request_id_of(attempt), replica.id) for attempt in dropped)
        self.receive(replica.id, [], room)

    def replica_lost(self, replica_id: int, cause: str, running: Collection[str] | None = None) -> None:
        """Move a replica's requests elsewhere, and count a crash for those that were in the failed step.

        `running` holds that step's attempts. If they are unknown it is None, and all are blamed but those that
        were waiting. To drain a replica, give an empty one.
        """
        replica = self.replicas.pop(replica_id, None)
        if replica is None:
            return
        if not replica.prefill_only:
            self._served = self._clock()
        for request in list(replica.requests.values()):
            was_running = request.attempt not in replica.waiting if running is None else request.attempt in running
            if was_running:
                request.crash_count, request.crashed_at = request.crash_count + 1, len(request.source.output)
            self._move(request)
            if request.crash_count > self._routing.max_replays:
                times = f"{request.crash_count} times in a row"
                self.abort(request.source.id, f"A worker failed {times} while it ran this request. {cause}")
        self._commands.pop(replica_id, None)

    def expire(self, cause: str) -> None:
        """End the requests that have waited too long with no replica up."""
        seconds, now = self._routing.recovery_seconds, self._clock()
        if now - self._served <= seconds or any(not each.prefill_only for each in self.replicas.values()):
            return
        for request in [each for each in self.requests.values() if now - each.since > seconds]:
            if request.source.id not in self.held:
                self.abort(request.source.id, f"No replica could take this request for {seconds:g} s. {cause}")

    def take_commands(self) -> dict[int, Commands]:
        """Place the requests that can start now, and return what each replica is to do."""
        now = self._clock()
        for request in self._windows.take_ready():
            if not request.source.output:  # The time that it was deferred must not put it ahead of other callers.
                request.arrived = request.last_token = now
            self._queue(request)
        if self._suspects:
            self._isolate(now)
        for request, replica, need in self._placement.place(now):
            self._start(request, replica, need, now)
        for donor in self._reported:
            if donor.id in self.replicas and (leaving := self._placement.rebalance(donor, now)):
                donor.leaving = {each.attempt: each for each in leaving}
                self._commands_for(donor).give_back += donor.leaving
        commands, self._commands, self._reported = self._commands, {}, []
        for replica_id in commands:
            self.replicas[replica_id].commands += 1
        return commands

    def take_outputs(self) -> list[EngineOutput]:
        outputs, self._outputs = self._outputs, []
        return outputs

    def _admit(self, request: Routed) -> None:
        """Queue a request that is new or was held, once its adapter and its prefixes are known."""
        source, last = request.source, self._last_admitted
        try:
            if not request.is_bound:  # A request that `hold_all` took back keeps its adapter, whatever its name now is.
                self.versions.bind(source, request.began_on)
        except RequestError as error:
            self.abort(source.id, str(error), bad_request=True)
            return
        except Superseded as reason:
            logger.warning("Request %s is aborted after %d tokens. %s", source.id, len(source.output), reason)
            self.abort(source.id)
            return
        request.is_bound = True
        if last and source.group and (last.source.group, last.source.cache_key) == (source.group, source.cache_key):
            request.prefixes, last.next_sibling = last.prefixes, request  # a prompt's samples come in a row
        elif self._routing.prefix_cache:
            request.prefixes = prefixes_of(source)
        self._last_admitted = request
        if request.window:
            self._windows.defer(request, request.window)
        else:
            self._queue(request)

    def _isolate(self, now: float) -> None:
        """Run a request that was in two crashes in a row by itself, so that the next shows whether it is the cause."""
        decoding = [each for each in self.replicas.values() if not each.prefill_only]
        if decoding and not any(each.isolated for each in decoding):
            chosen = min(decoding, key=lambda each: len(each.requests))
            for request in list(chosen.requests.values()):
                self._move(request)
            suspect = self._suspects.pop(next(iter(self._suspects)))
            self._start(suspect, chosen, suspect.need(suspect.length), now)

    def _start(self, request: Routed, replica: Replica, need: Demand, now: float) -> None:
        """Send a request to a replica, as a new attempt that goes on from its tokens so far."""
        source, commands = request.source, self._commands_for(replica)
        self._placement.discard(request)
        request.replica, request.attempt = replica, attempt_id(source.id, next(self._attempts))
        request.since, request.home, request.weight_version = now, None, self.versions.weight_version(source)
        if sibling := request.next_sibling:  # so that they share their prefill and their suffix history
            sibling.home, request.next_sibling = replica.id, None
        request.prompt_work = self._routing.prompt_weight * need.prefill_tokens
        replica.add(request, need)
        attempt = dataclasses.replace(source, id=request.attempt, output=list(source.output))
        attempt.prefill_only, attempt.head_start = replica.prefill_only, request.head_start
        attempt.predicted = request.remaining if self._routing.policy == "predicted" else None
        attempt.age, attempt.silence = now - request.arrived, now - request.last_token
        commands.starts.append(attempt)
        if request.saved_kv is not None:
            commands.saved_kv[attempt.id] = request.saved_kv
        source.kv_source = request.saved_kv = None

    def _take(
        self, replica: Replica, request: Routed, output: EngineOutput, now: float, saved_kv: Mapping[str, Any] | None
    ) -> None:
        """Keep an output's tokens, and pass it on. A request that the replica has given up is queued again."""
        source, reason = request.source, output.finish_reason
        output.request_id = source.id
        if output.token_ids:
            source.output += output.token_ids
            request.last_token, request.prompt_work = now, 0.0
        if output.drafter_tokens is not None and (output.token_ids or reason != "returned"):
            request.steps, request.drafter_tokens = request.steps + 1, request.drafter_tokens + output.drafter_tokens
        if output.remaining is not None:
            request.predicted = len(source.output) + output.remaining
        if request.crash_count and len(source.output) >= request.crashed_at + _PROGRESS_TOKENS:
            request.crash_count = 0
        replica.reweigh(request)
        if output.stats:
            _complete_stats(output.stats, request)
        if reason:
            self._recall(request, running=False)
        if reason in ("transfer", "returned"):
            if reason == "transfer":
                source.kv_source, request.saved_kv = request.attempt, (saved_kv or {}).get(request.attempt)
            request.earlier = output.stats if source.output else None
            output.finish_reason = None
            self._queue(request)
        elif reason:
            del self.requests[source.id]
            self._windows.discard(request)
            if reason in ("stop", "length"):
                self._predictor.observe(source, cut=reason == "length")
        if output.finish_reason or output.token_ids:
            output.weight_version, request.weight_version = request.weight_version, None
            self._outputs.append(output)

    def _queue(self, request: Routed) -> None:
        request.since = self._clock()
        if request.suspect:
            self._suspects[request.source.id] = request
        else:
            self._placement.add(request)

    def _move(self, request: Routed) -> None:
        """Take a request from its replica, and queue it to be replayed."""
        self._recall(request)
        self._queue(request)
        logger.info("Request %s is replayed after %d tokens.", request.source.id, len(request.source.output))
        request.replays += 1
        self.replays += 1

    def _withdraw(self, request: Routed) -> None:
        """Take a request from wherever it is: its replica, or a queue."""
        self._recall(request)
        self._placement.discard(request)
        self._suspects.pop(request.source.id, None)
        self._windows.discard(request)

    def _recall(self, request: Routed, running: bool = True) -> None:
        """Take a request from its replica, if it has one. Unless it has ended there, the replica is told to stop it."""
        if replica := request.replica:
            replica.remove(request)
            request.replica = None
            if running:
                self._commands_for(replica).stops.append(request.attempt)

    def _commands_for(self, replica: Replica) -> Commands:
        return self._commands.setdefault(replica.id, Commands())


def _complete_stats(stats: Stats, request: Routed) -> None:
    """Add what only the router knows to a replica's stats."""
    stats.replays, stats.steps, stats.drafter_tokens = request.replays, request.steps, request.drafter_tokens
    if before := request.earlier:
        stats.cached_tokens, stats.queue_seconds = before.cached_tokens, before.queue_seconds
        for name in _SUMMED_STATS:
            setattr(stats, name, getattr(stats, name) + getattr(before, name))
