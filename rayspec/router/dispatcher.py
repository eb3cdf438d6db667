"""Follows each request from replica to replica, and keeps its tokens.

A request's tokens depend only on its prompt, settings and seed. So to move a request is to start it elsewhere with the
tokens that the client already has.

A request is always in exactly one of four states, and passes through them in this order:

1. Paused, while the engine is paused, asleep or loading weights. Most requests skip this state.
2. Deferred, while its call has a full window of other requests under way. Only large calls have a window.
3. Queued, until a replica can start it.
4. On a replica. The request is queued again if the replica passes it on or is lost.
"""

import dataclasses
import itertools
import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from rayspec.errors import RequestError
from rayspec.protocol import EngineOutput, EngineRequest, Stats, WeightVersion, attempt_id, request_id_of
from rayspec.router.length_prediction import Predictor
from rayspec.router.placement import Assignment, Placement
from rayspec.router.prefixes import hash_prefixes
from rayspec.router.rebalancing import rebalance
from rayspec.router.replica import Replica
from rayspec.router.request import RoutedRequest
from rayspec.router.settings import Routing
from rayspec.router.versions import Superseded, Versions
from rayspec.router.windows import Window, Windows
from rayspec.scheduler.capacity import CapacityReport

logger = logging.getLogger("rayspec")


@dataclass(slots=True)
class Commands:
    """The attempts that one replica is to stop, to give back if they still wait, and to start, in that order."""

    stops: list[str] = field(default_factory=list)
    give_back: list[str] = field(default_factory=list)
    starts: list[EngineRequest] = field(default_factory=list)
    saved_kv: dict[str, Any] = field(default_factory=dict)  # This says where the KV of some attempts in `starts` is.


class Dispatcher:
    """Decides which replica runs each request.

    After any call, carry out `take_commands()` and give the clients `take_outputs()`.
    """

    def __init__(self, routing: Routing, predictor: Predictor, clock: Callable[[], float]) -> None:
        self.requests: dict[str, RoutedRequest] = {}
        self.replicas: dict[int, Replica] = {}  # Only the replicas that are up are here.
        self.paused: dict[str, RoutedRequest] = {}  # These requests wait for `resume`.
        self.is_admission_paused = False
        self.versions = Versions()
        self.num_replays = 0

        self._routing = routing
        self._predictor = predictor
        self._clock = clock
        self._windows = Windows()
        self._placement = Placement(self.replicas, routing)
        self._attempt_numbers = itertools.count()
        self._last_admitted: RoutedRequest | None = None
        self._last_serving_time = clock()  # A decode replica was last known to be up at this time.
        # These replicas ran these requests for an earlier router. The clients are expected to send the requests again.
        self._former_replica_ids: dict[str, int] = {}

        # These three collect what has happened since the last `take_commands` or `take_outputs`.
        self._commands: dict[int, Commands] = {}
        self._outputs: list[EngineOutput] = []
        self._reporting_replicas: list[Replica] = []

    def tune(self, routing: Routing, predictor: Predictor) -> None:
        """Switch to these settings and this predictor."""
        self._routing = routing
        self._predictor = predictor
        self._placement.tune(routing)

    @property
    def work(self) -> float:
        """The predicted work that is outstanding in the whole engine, in output tokens."""
        return sum(replica.work for replica in self.replicas.values()) + self._placement.queue.work

    @property
    def num_unpaused(self) -> int:
        """The number of requests that are deferred, queued or on a replica."""
        return len(self.requests) - len(self.paused)

    @property
    def num_undeferred(self) -> int:
        """The number of requests that are paused, queued or on a replica."""
        return len(self.requests) - self._windows.num_deferred

    # Calls from the clients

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
        """Add a request. While admission is paused, the request waits for `resume`."""
        predicted_length = self._predictor.predict(source)
        now = self._clock()
        request = RoutedRequest(
            source=source,
            predicted_length=predicted_length,
            head_start=self._routing.head_start,
            arrival_time=now - source.age,
            last_token_time=now,
            since=now,
            window=window,
            began_on=began_on,
            preferred_replica_id=self._former_replica_ids.pop(source.id, None),
        )
        self.requests[source.id] = request

        if self.is_admission_paused:
            self.paused[source.id] = request
        else:
            self._admit(request)

    def abort(self, request_id: str, error: str | None = None, bad_request: bool = False) -> None:
        """Stop a request, and make its last output at once."""
        request = self.requests.get(request_id)
        if request is None:
            return
        self.forget(request_id)

        source = request.source
        stats = Stats(prompt_tokens=len(source.prompt), generated_tokens=len(source.output))
        request.stats.add_to(stats)
        reason = "error" if error else "abort"
        output = EngineOutput(request_id, finish_reason=reason, error=error, bad_request=bad_request, stats=stats)
        if not source.output:  # Otherwise the client already has the weight version of the request's last tokens.
            output.weight_version = self.versions.weight_version(source)
        self._outputs.append(output)

    def forget(self, request_id: str) -> None:
        """Stop a request, with no last output."""
        request = self.requests.pop(request_id)
        self._withdraw(request)
        self.paused.pop(request_id, None)

    def end_at(self, request_id: str, length: int) -> None:
        """Stop a request whose answer turned out to end after `length` tokens."""
        request = self.requests.get(request_id)
        if request is None:
            return
        del request.source.output[length:]
        self._predictor.observe(request.source, cut=False)
        self.abort(request_id)

    # Pausing the engine

    def pause_admission(self) -> None:
        """Make new requests wait for `resume`. The present requests go on."""
        self.is_admission_paused = True

    def pause_all(self) -> None:
        """Pause admission and take every request back, to go on from its tokens after `resume`."""
        self.pause_admission()
        for request_id, request in self.requests.items():
            if request_id in self.paused:
                continue
            self._withdraw(request)
            request.forget_saved_kv()  # The weights that made the KV may have been replaced by the time of `resume`.
            request.since = self._clock()
            self.paused[request_id] = request

    def resume(self) -> None:
        """Admit the paused requests, and admit new requests from now on."""
        paused_requests = list(self.paused.values())
        self.paused = {}
        self.is_admission_paused = False
        for request in paused_requests:
            self._admit(request)

    # News of the replicas

    def replica_up(self, replica: Replica, capacity: CapacityReport, dropped: Collection[str] = ()) -> None:
        """Add a replica. `dropped` are the attempts that it ran for an earlier router, whose KV it may still have."""
        self.replicas[replica.id] = replica
        for attempt in dropped:
            self._former_replica_ids[request_id_of(attempt)] = replica.id
        self.receive(replica.id, [], capacity)

    def receive(
        self,
        replica_id: int,
        outputs: list[EngineOutput],
        capacity: CapacityReport | None,
        saved_kv: Mapping[str, Any] | None = None,
    ) -> None:
        """Take a replica's outputs and capacity report. `saved_kv` locates the KV of the attempts that it passes on."""
        replica = self.replicas.get(replica_id)
        if replica is None:
            return

        now = self._clock()
        for output in outputs:
            request = replica.requests.get(output.request_id)
            if request is not None:
                self._process_output(replica, request, output, now, saved_kv)

        if capacity is not None:
            replica.note_report(capacity)
            self._placement.note_report(replica)
            self._reporting_replicas.append(replica)

    def replica_lost(self, replica_id: int, cause: str, running: Collection[str] | None = None) -> None:
        """Replay a replica's requests elsewhere, and count a crash for the requests that were in the failed step.

        `running` holds that step's attempts. If it is None, the attempts are unknown, and every request that was not
        waiting is blamed. To drain a replica, pass an empty collection.
        """
        replica = self.replicas.pop(replica_id, None)
        if replica is None:
            return
        if not replica.prefill_only:
            self._last_serving_time = self._clock()
        if running is None:
            running = replica.requests.keys() - replica.waiting.keys()

        for request in list(replica.requests.values()):
            if request.attempt in running:
                request.note_crash()
            self._replay(request)
            if request.crash_count > self._routing.max_replays:
                error = f"A worker failed {request.crash_count} times in a row while it ran this request. {cause}"
                self.abort(request.source.id, error)
        self._commands.pop(replica_id, None)

    def expire(self, cause: str) -> None:
        """End the requests that have waited too long while no decode replica is up."""
        if any(not replica.prefill_only for replica in self.replicas.values()):
            return
        now = self._clock()
        max_seconds = self._routing.recovery_seconds
        if now - self._last_serving_time <= max_seconds:
            return

        for request_id, request in list(self.requests.items()):
            if now - request.since > max_seconds and request_id not in self.paused:
                self.abort(request_id, f"No replica could take this request for {max_seconds:g} s. {cause}")

    # The results

    def take_commands(self) -> dict[int, Commands]:
        """Place the requests that can start now, and return what each replica is to do."""
        now = self._clock()
        self._queue_deferred_requests(now)
        self._isolate_next_suspect(now)
        for assignment in self._placement.place(now):
            self._start(assignment, now)
        self._rebalance(now)

        commands = self._commands
        self._commands = {}
        for replica_id in commands:
            self.replicas[replica_id].num_commands_sent += 1
        return commands

    def take_outputs(self) -> list[EngineOutput]:
        outputs = self._outputs
        self._outputs = []
        return outputs

    # The way to a replica

    def _admit(self, request: RoutedRequest) -> None:
        """Defer or queue a request that is new or was paused, once its adapter and its prefixes are known."""
        source = request.source
        try:
            if not request.is_bound:  # A request that `pause_all` took back keeps its adapter, even if the name moved.
                self.versions.bind(source, request.began_on)
        except RequestError as error:
            self.abort(source.id, str(error), bad_request=True)
            return
        except Superseded as reason:
            logger.warning("Request %s is aborted after %d tokens. %s", source.id, len(source.output), reason)
            self.abort(source.id)
            return
        request.is_bound = True

        # The samples of one prompt arrive one after another.
        previous = self._last_admitted
        self._last_admitted = request
        if previous is not None and _are_siblings(previous.source, source):
            request.prefix_hashes = previous.prefix_hashes
            previous.next_sibling = request
        elif self._routing.prefix_cache:
            request.prefix_hashes = hash_prefixes(source)

        if request.window is None:
            self._enqueue(request)
        else:
            self._windows.defer(request, request.window)

    def _queue_deferred_requests(self, now: float) -> None:
        for request in self._windows.take_ready():
            if not request.source.output:  # The time that it was deferred must not put it ahead of other callers.
                request.arrival_time = now
                request.last_token_time = now
            self._enqueue(request)

    def _enqueue(self, request: RoutedRequest) -> None:
        request.since = self._clock()
        self._placement.add(request)

    def _isolate_next_suspect(self, now: float) -> None:
        """Run a suspect by itself, so that another crash shows whether the suspect is the cause."""
        suspects = self._placement.queue.suspects
        if not suspects:
            return
        replica = self._placement.replica_to_isolate()
        if replica is None:
            return

        for request in list(replica.requests.values()):
            self._replay(request)
        suspect = suspects.first()
        self._start(Assignment(suspect, replica, suspect.demand(suspect.num_tokens)), now)

    def _start(self, assignment: Assignment, now: float) -> None:
        """Send a request to a replica, as a new attempt that goes on from the request's tokens so far."""
        request = assignment.request
        replica = assignment.replica
        self._placement.queue.discard(request)

        request.replica = replica
        request.attempt = attempt_id(request.source.id, next(self._attempt_numbers))
        request.since = now
        request.preferred_replica_id = None
        request.unsent_weight_version = self.versions.weight_version(request.source)
        request.prefill_work = self._routing.prompt_weight * assignment.demand.prefill_tokens
        replica.add(request, assignment.demand)

        # The prompt's next sample follows, so that the samples share their prefill and their suffix history.
        if request.next_sibling is not None:
            request.next_sibling.preferred_replica_id = replica.id
            request.next_sibling = None

        commands = self._commands_for(replica)
        commands.starts.append(self._make_attempt(request, replica, now))
        if request.saved_kv is not None:
            commands.saved_kv[request.attempt] = request.saved_kv
        request.forget_saved_kv()

    def _make_attempt(self, request: RoutedRequest, replica: Replica, now: float) -> EngineRequest:
        """Return the copy of a request that its replica is sent."""
        attempt = dataclasses.replace(request.source, id=request.attempt, output=list(request.source.output))
        attempt.prefill_only = replica.prefill_only
        attempt.head_start = request.head_start
        attempt.predicted = request.remaining if self._routing.orders_by_length else None
        attempt.age = now - request.arrival_time
        attempt.silence = now - request.last_token_time
        return attempt

    def _commands_for(self, replica: Replica) -> Commands:
        if replica.id not in self._commands:
            self._commands[replica.id] = Commands()
        return self._commands[replica.id]

    # The way back from a replica

    def _process_output(
        self,
        replica: Replica,
        request: RoutedRequest,
        output: EngineOutput,
        now: float,
        saved_kv: Mapping[str, Any] | None,
    ) -> None:
        """Keep an output's tokens, and pass the output on to the client."""
        output.request_id = request.source.id
        request.note_output(output, now)
        replica.update_work(request)
        if output.stats is not None:
            request.stats.add_to(output.stats)

        if output.finish_reason:
            replica.remove(request)
            request.replica = None
            if output.finish_reason in ("transfer", "returned"):
                self._pass_on(request, output, saved_kv)
            else:
                self._finish(request, output.finish_reason)

        if output.token_ids or output.finish_reason:
            output.weight_version = request.unsent_weight_version
            request.unsent_weight_version = None
            self._outputs.append(output)

    def _pass_on(self, request: RoutedRequest, output: EngineOutput, saved_kv: Mapping[str, Any] | None) -> None:
        """Queue a request that its replica has given up, with its KV ("transfer") or without it ("returned")."""
        if output.finish_reason == "transfer":
            request.source.kv_source = request.attempt
            request.saved_kv = saved_kv.get(request.attempt) if saved_kv else None
        request.stats.earlier_attempts = output.stats if request.source.output else None
        output.finish_reason = None  # For the client, the request goes on.
        self._enqueue(request)

    def _finish(self, request: RoutedRequest, finish_reason: str) -> None:
        del self.requests[request.source.id]
        self._windows.discard(request)
        if finish_reason in ("stop", "length"):
            self._predictor.observe(request.source, cut=finish_reason == "length")

    def _rebalance(self, now: float) -> None:
        """Ask the replicas that have just reported to give back waiting requests that other replicas could start."""
        for donor in self._reporting_replicas:
            has_waiting_requests = donor.id in self.replicas and donor.waiting and donor.is_up_to_date
            if not has_waiting_requests or self._placement.has_requests_for(donor):
                continue

            leaving = rebalance(donor, self.replicas.values(), now)
            if leaving:
                donor.leaving = {request.attempt: request for request in leaving}
                self._commands_for(donor).give_back.extend(donor.leaving)
        self._reporting_replicas.clear()

    def _replay(self, request: RoutedRequest) -> None:
        """Take a request from its replica, and queue it to be computed again from its tokens."""
        self._stop_attempt(request)
        self._enqueue(request)
        logger.info("Request %s is replayed after %d tokens.", request.source.id, len(request.source.output))
        request.stats.num_replays += 1
        self.num_replays += 1

    def _withdraw(self, request: RoutedRequest) -> None:
        """Take a request from its replica, from the queue, or from its window."""
        self._stop_attempt(request)
        self._placement.queue.discard(request)
        self._windows.discard(request)

    def _stop_attempt(self, request: RoutedRequest) -> None:
        """If a request is on a replica, tell that replica to stop the request."""
        replica = request.replica
        if replica is not None:
            replica.remove(request)
            request.replica = None
            self._commands_for(replica).stops.append(request.attempt)


def _are_siblings(first: EngineRequest, second: EngineRequest) -> bool:
    """Return whether two requests are samples of one prompt, and may share that prompt's KV."""
    if not second.group:
        return False
    return first.group == second.group and first.cache_key == second.cache_key
