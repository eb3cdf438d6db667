"""Sends requests to a router, turns their tokens into text, and hands each one's outputs to its listener."""

import contextvars
import logging
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import ray
from tokenizers import Tokenizer

from rayspec.actors.calls import WorkerLost, result
from rayspec.actors.output_queues import POLL_SECONDS
from rayspec.actors.watchdog import await_restart, restart_if_hung
from rayspec.config.settings import TimeoutsConfig
from rayspec.errors import EngineError, RayspecError
from rayspec.frontend.detokenizer import OutputProcessor
from rayspec.protocol import EngineOutput, EngineRequest, Stamp, Stats, Vocabulary, decode_outputs, encode

logger = logging.getLogger("rayspec")

_MOST_RESTARTS = 5  # of the router with no new token; the request may be their cause

Listener = Callable[[EngineOutput], None]


@dataclass(slots=True)
class _Open:
    request: EngineRequest
    listener: Listener
    submit_call: Any
    submitted: float
    first_token: float | None = None
    processor: OutputProcessor | None = None  # from its first output on
    tokens: list[int] = field(default_factory=list)  # so that it can be sent again
    so_far: Stats = field(default_factory=Stats)  # its steps and drafter's tokens, if it is guided
    earlier: Stats = field(default_factory=Stats)  # those that the router does not know of, and its replays
    restarts: int = 0  # since its last token
    stamp: Stamp | None = None  # the latest


def _unparented(method: Any, *arguments: object) -> Any:
    """Make a Ray call that is not a child of the current task.

    Ray cancels a task's calls along with it, and Serve cancels the task when a client hangs up. The abort that follows
    must still reach the router.
    """
    return contextvars.Context().run(method.remote, *arguments)


def _keep(held: _Open, output: EngineOutput) -> None:
    """Keep an output's tokens and its stamp, and add to its stats what a restart of the router has lost."""
    held.stamp = output.stamp = output.stamp or held.stamp
    if output.token_ids:
        held.tokens += output.token_ids
        held.restarts = 0
    if output.drafter_tokens is not None:
        held.so_far.steps += 1
        held.so_far.drafter_tokens += output.drafter_tokens
    if stats := output.stats:
        stats.replays += held.earlier.replays
        stats.steps += held.earlier.steps
        stats.drafter_tokens += held.earlier.drafter_tokens


def _continued(held: _Open, now: float) -> EngineRequest:
    """The request that goes on from its delivered tokens, with the adapter that made them."""
    adapter_digest = held.stamp.adapter_digest if held.stamp else ""
    return replace(held.request, output=held.tokens, age=now - held.submitted, adapter_digest=adapter_digest)


class Client:
    """Submits requests to a router and polls for their outputs.

    It keeps each request's tokens. If the router is restarted, it sends the requests again from there.
    Safe to use from any thread. Listeners are called on the client's own thread, and must not block.
    """

    def __init__(self, router: Any, timeouts: TimeoutsConfig, vocabulary: Vocabulary) -> None:
        self._tokenizer = Tokenizer.from_str(vocabulary.tokenizer)
        self._timeouts = timeouts
        self._epoch = 0  # the times that it has sent its requests again
        self._life: str | None = None  # the run of the router that has this epoch's requests
        self._unconfirmed: list[Any] = []  # calls of `submit`
        self._router = router
        self._id = uuid.uuid4().hex
        self._open: dict[str, _Open] = {}
        self._cut: dict[str, int] = {}  # the lengths of answers that a stop string ended, until the router is told
        self._changed = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._pump, name="rayspec-client", daemon=True)
        self._thread.start()

    def submit(self, requests: list[EngineRequest], listener: Listener) -> None:
        """Send requests to the router. The listener is sure to get a last output for each one that is not aborted."""
        with self._changed:
            if self._closed:
                raise EngineError("This engine is closed. Create a new one.")
            self._life = self._life if self._open else None
            now, call = time.perf_counter(), self._submit(requests)
            self._open.update((request.id, _Open(request, listener, call, now)) for request in requests)
            self._changed.notify()

    def abort(self, request_ids: list[str]) -> None:
        """Abort these requests, skipping those that have ended."""
        with self._changed:
            self._send_aborts({each: self._open.pop(each) for each in request_ids if each in self._open})

    def close(self) -> None:
        with self._changed:
            self._send_cuts()
            self._send_aborts(self._open)
            self._closed = True
            self._changed.notify()
        self._fail_all("The engine was closed while this request ran.")
        if threading.current_thread() is not self._thread:
            self._thread.join(5)  # Ray must not shut down under a waiting call

    def _pump(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._open or self._closed)
                if self._closed:
                    return
            try:
                if not self._relay():
                    await_restart(self._router, self._timeouts, lambda: self._closed)
                    self._resubmit()
            except Exception as error:
                with self._changed:
                    self._send_aborts({} if self._closed else self._open)  # the router may still be running them
                self._fail_all(str(error) if isinstance(error, RayspecError) else f"Lost the engine: {error!r}")

    def _relay(self) -> bool:
        """Deliver the router's next outputs. Returns False if it may have lost requests or outputs."""
        try:
            life, polled = self._poll()
            for output in decode_outputs(polled):
                self._deliver(output)
            with self._changed:
                self._send_cuts()
                return self._closed or self._confirm(life)
        except WorkerLost:
            return self._closed

    def _poll(self) -> tuple[str, bytes]:
        """Wait for the router's next outputs, and restart the router if it hangs.

        If it is only late, the same call is waited for once more, since its answer holds tokens that come only once.
        """
        call, stall = self._router.poll.remote(self._id, self._epoch), self._timeouts.stall
        answered, _ = ray.wait([call], timeout=POLL_SECONDS + stall / 2)  # it answers every poll, even with nothing
        if not (answered or self._closed) and restart_if_hung(self._router, stall):
            raise WorkerLost("The engine's router gave no answer, and was restarted.")
        return result(call, POLL_SECONDS + stall, "generating")

    def _confirm(self, life: str) -> bool:
        """Whether the run of the router that answered a poll is the one that took the requests."""
        done: list[Any] = []
        if calls := self._unconfirmed:
            done, self._unconfirmed = ray.wait(calls, num_returns=len(calls), timeout=0)
        lives = {life, self._life or life, *(result(done, self._timeouts.stall, "taking requests") if done else ())}
        self._life = life
        return len(lives) == 1

    def _resubmit(self) -> None:
        """Send every open request again, to go on from the tokens that have been delivered."""
        with self._changed:
            for held in self._open.values():
                logger.info("Request %s is replayed after %d tokens.", held.request.id, len(held.tokens))
                held.restarts += 1
                held.earlier = replace(held.so_far, replays=held.earlier.replays + 1)
            hopeless = [request_id for request_id, held in self._open.items() if held.restarts > _MOST_RESTARTS]
        error = f"The engine's router failed {_MOST_RESTARTS + 1} times in a row while it had this request."
        for request_id in hopeless:
            self._deliver(EngineOutput(request_id, finish_reason="error", error=error, stats=Stats()))
        with self._changed:
            if not self._closed:
                now, self._epoch, self._life, self._unconfirmed = time.perf_counter(), self._epoch + 1, None, []
                kept = self._open.values()
                call = self._submit([_continued(held, now) for held in kept])
                for held in kept:
                    held.submit_call = call

    def _submit(self, requests: list[EngineRequest]) -> Any:
        self._unconfirmed.append(call := _unparented(self._router.submit, self._id, self._epoch, encode(requests)))
        return call

    def _send_cuts(self) -> None:
        cut, self._cut = self._cut, {}
        if cut and not self._closed:
            _unparented(self._router.end_at, cut)

    def _send_aborts(self, requests: dict[str, _Open]) -> None:
        by_call = defaultdict(list)
        for request_id, request in requests.items():
            by_call[request.submit_call].append(request_id)
        for submit_call, request_ids in by_call.items():
            _unparented(self._router.abort, request_ids, submit_call)

    def _deliver(self, output: EngineOutput) -> None:
        """Add the text to an output, and give it to its listener."""
        with self._changed:
            held = self._open.get(output.request_id)
            if held is None:
                return
            held.processor = held.processor or OutputProcessor(self._tokenizer, held.request)
        _keep(held, output)
        cut = held.processor.process(output)
        if output.finish_reason:
            with self._changed:
                if self._open.pop(output.request_id, None) is None:  # it was aborted meanwhile
                    return
                if cut:
                    self._cut[output.request_id] = held.processor.num_tokens
        seconds = time.perf_counter() - held.submitted
        held.first_token = held.first_token or seconds
        if output.stats:
            output.stats.first_token_seconds, output.stats.total_seconds = held.first_token, seconds
            output.stats.queue_seconds = min(output.stats.queue_seconds, held.first_token)  # if it was replayed
        held.listener(output)

    def _fail_all(self, error: str) -> None:
        with self._changed:
            request_ids = list(self._open)
        for request_id in request_ids:
            self._deliver(EngineOutput(request_id, finish_reason="error", error=error, stats=Stats()))
