"""Sends requests to a router, turns their tokens into text, and hands each one's outputs to its listener."""

import contextvars
import logging
import threading
import time
import uuid
from collections import defaultdict
from typing import Any

import ray
from tokenizers import Tokenizer

from rayspec.actors.client.open_requests import Listener, OpenCall, OpenRequest
from rayspec.actors.client.watchdog import await_restart, restart_if_hung
from rayspec.actors.router.messages import Session, Submission
from rayspec.cluster.calls import POLL_SECONDS, WorkerLost, result
from rayspec.config.settings import TimeoutsConfig
from rayspec.errors import EngineError, RayspecError
from rayspec.frontend.detokenizer import OutputProcessor
from rayspec.protocol import EngineOutput, EngineRequest, Stats, Vocabulary, decode_outputs, encode

logger = logging.getLogger("rayspec")

# A request fails after this many restarts of the router with no new token, because it may be their cause.
_MOST_RESTARTS = 5


def _unparented(method: Any, *arguments: object) -> Any:
    """Make a Ray call that is not a child of the current task.

    Ray cancels a task's calls along with it, and Serve cancels the task when a client hangs up. The abort that follows
    must still reach the router.
    """
    return contextvars.Context().run(method.remote, *arguments)


class Client:
    """Submits requests to a router and polls for their outputs.

    The client keeps each request's tokens. If the router is restarted, or has dropped the requests because this
    process was suspended, the client sends them again from there.

    It is safe to use from any thread. Listeners are called on the client's own thread, and must not block.
    """

    def __init__(self, router: Any, timeouts: TimeoutsConfig, vocabulary: Vocabulary) -> None:
        self._tokenizer = Tokenizer.from_str(vocabulary.tokenizer)
        self._timeouts = timeouts
        self._epoch = 0  # The number of times that the client has sent its requests again.
        self._session: Session | None = None  # The session that has this epoch's requests, once it is known.
        self._unconfirmed: list[Any] = []  # The calls of `submit` whose answers have not been read.
        self._router = router
        self._id = uuid.uuid4().hex
        self._open: dict[str, OpenRequest] = {}
        self._cut: dict[str, int] = {}  # The lengths of answers that a stop string ended, until the router is told.
        self._changed = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._pump, name="rayspec-client", daemon=True)
        self._thread.start()

    def submit(self, requests: list[EngineRequest], listener: Listener, window: int | None = None) -> None:
        """Send one call's requests to the router, which runs at most `window` of them at once.

        The listener is sure to get a last output for each request that is not aborted.
        """
        submission = Submission(encode(requests), window)
        with self._changed:
            if self._closed:
                raise EngineError("This engine is closed. Create a new one.")
            if not self._open:
                self._forget_session()
            call = OpenCall(listener, window, submitted=time.perf_counter())
            call.submit_call = self._submit([submission])
            for request in requests:
                self._open[request.id] = OpenRequest(request, call)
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
            self._thread.join(5)  # Ray must not shut down under a waiting call.

    def _pump(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._open or self._closed)
                if self._closed:
                    return
            try:
                self._relay()
            except Exception as error:
                if self._closed:
                    logger.debug("A call to the router failed while the engine closed.", exc_info=True)
                    return
                logger.exception("The connection to the engine failed.")
                with self._changed:
                    self._send_aborts(self._open)  # The router may still be running them.
                self._fail_all(str(error) if isinstance(error, RayspecError) else f"Lost the engine: {error!r}")

    def _relay(self) -> None:
        """Deliver the router's next outputs, and send the requests again if the router may have lost any."""
        try:
            session, outputs = self._poll()
            for output in decode_outputs(outputs):
                self._deliver(output)
            with self._changed:
                if self._closed:
                    return
                self._send_cuts()
                sessions = self._sessions_seen(session)
        except WorkerLost:
            if self._closed:
                raise
            logger.info("The router did not answer.", exc_info=True)
            await_restart(self._router, self._timeouts, lambda: self._closed)
            self._count_restart()
            self._resubmit()
            return
        if len({each.router_life for each in sessions}) > 1:
            self._count_restart()
        if len(sessions) > 1:
            self._resubmit()

    def _poll(self) -> tuple[Session, bytes]:
        """Wait for the router's next outputs, and restart the router if it hangs.

        If it is only late, the same call is waited for once more, since its answer holds tokens that come only once.
        """
        stall = self._timeouts.stall
        call = self._router.poll.remote(self._id, self._epoch, self._session)
        answered, _ = ray.wait([call], timeout=POLL_SECONDS + stall / 2)  # The router answers even with no outputs.
        if not (answered or self._closed) and restart_if_hung(self._router, stall):
            raise WorkerLost("The engine's router gave no answer, and was restarted.")
        return result(call, POLL_SECONDS + stall, "generating")

    def _sessions_seen(self, polled: Session) -> set[Session]:
        """Return the sessions that have taken this epoch's requests or answered its polls. There should be one."""
        sessions = {polled, self._session or polled}
        self._session = polled
        if self._unconfirmed:
            done, self._unconfirmed = ray.wait(self._unconfirmed, num_returns=len(self._unconfirmed), timeout=0)
            sessions.update(result(done, self._timeouts.stall, "taking requests"))
        return sessions

    def _forget_session(self) -> None:
        self._session = None
        self._unconfirmed = []

    def _count_restart(self) -> None:
        """Count a restart of the router against each open request, and fail those that have had too many."""
        with self._changed:
            open_requests = list(self._open.values())
        for each in open_requests:
            each.router_restarts += 1
            if each.router_restarts > _MOST_RESTARTS:
                error = f"The engine's router failed {each.router_restarts} times in a row while it had this request."
                self._fail(each.request.id, error)

    def _resubmit(self) -> None:
        """Send every open request again, in a new epoch, to go on from the tokens that have been delivered."""
        with self._changed:
            if self._closed:
                return
            self._epoch += 1
            self._forget_session()
            now = time.perf_counter()
            requests_by_call: defaultdict[OpenCall, list[EngineRequest]] = defaultdict(list)
            for each in self._open.values():
                logger.info("Request %s is replayed after %d tokens.", each.request.id, len(each.tokens))
                requests_by_call[each.call].append(each.replay(now))
            submissions = [
                Submission(encode(requests), call.window, is_repeat=True, began_on=call.weight_version)
                for call, requests in requests_by_call.items()
            ]
            submit_call = self._submit(submissions)
            for call in requests_by_call:
                call.submit_call = submit_call

    def _submit(self, submissions: list[Submission]) -> Any:
        submit_call = _unparented(self._router.submit, self._id, self._epoch, submissions)
        self._unconfirmed.append(submit_call)
        return submit_call

    def _send_cuts(self) -> None:
        if self._cut and not self._closed:
            _unparented(self._router.end_at, self._cut)
        self._cut = {}

    def _send_aborts(self, requests: dict[str, OpenRequest]) -> None:
        ids_by_submit_call = defaultdict(list)
        for request_id, each in requests.items():
            ids_by_submit_call[each.call.submit_call].append(request_id)
        for submit_call, request_ids in ids_by_submit_call.items():
            _unparented(self._router.abort, request_ids, submit_call)

    def _deliver(self, output: EngineOutput) -> None:
        with self._changed:
            open_request = self._open.get(output.request_id)
            if open_request is None:
                return
            if open_request.processor is None:
                open_request.processor = OutputProcessor(self._tokenizer, open_request.request)
        open_request.record(output)
        cut = open_request.processor.process(output)
        if output.finish_reason:
            with self._changed:
                if self._open.pop(output.request_id, None) is None:  # The request was aborted meanwhile.
                    return
                if cut:
                    self._cut[output.request_id] = open_request.processor.num_tokens
        seconds = time.perf_counter() - open_request.call.submitted
        if open_request.first_token is None:
            open_request.first_token = seconds
        if stats := output.stats:
            stats.first_token_seconds = open_request.first_token
            stats.total_seconds = seconds
            # A replayed request has been queued again since its first token.
            stats.queue_seconds = min(stats.queue_seconds, open_request.first_token)
        open_request.call.listener(output)

    def _fail(self, request_id: str, error: str) -> None:
        self._deliver(EngineOutput(request_id, finish_reason="error", error=error, stats=Stats()))

    def _fail_all(self, error: str) -> None:
        with self._changed:
            request_ids = list(self._open)
        for request_id in request_ids:
            self._fail(request_id, error)
