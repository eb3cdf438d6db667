"""Sends requests to a router, turns their tokens into text, and hands each request's outputs to its listener."""

import contextvars
import logging
import threading
import time
import uuid
from collections import defaultdict

import ray
from tokenizers import Tokenizer

from rayspec.actors.client.open_requests import Listener, OpenCall, OpenRequest
from rayspec.actors.client.watchdog import await_restart, restart_if_hung
from rayspec.actors.router.actor import Router
from rayspec.actors.router.messages import Session, Submission
from rayspec.cluster.calls import POLL_SECONDS, Call, Handle, WorkerLost, remote, result
from rayspec.config.settings import TimeoutsConfig
from rayspec.errors import EngineError, RayspecError
from rayspec.frontend.detokenizer import OutputProcessor
from rayspec.protocol import EngineOutput, EngineRequest, Stats, Vocabulary, decode_outputs, encode

logger = logging.getLogger("rayspec")

# A request fails after this many restarts of the router with no new token, because it may be their cause.
_MAX_ROUTER_RESTARTS = 5
_JOIN_SECONDS = 5


class Client:
    """Submits requests to a router and polls for their outputs.

    The client keeps each request's tokens. If the router is restarted, or has dropped the requests because this
    process was suspended, the client sends them again from there.

    It is safe to use from any thread. Listeners are called on the client's own thread, and must not block.
    """

    def __init__(self, router: Handle[Router], timeouts: TimeoutsConfig, vocabulary: Vocabulary) -> None:
        self._router = router
        self._timeouts = timeouts
        self._tokenizer = Tokenizer.from_str(vocabulary.tokenizer)
        self._id = uuid.uuid4().hex

        # The epoch counts the times that the client has sent its requests again.
        self._epoch = 0
        # This is the session that has this epoch's requests, once the client knows it.
        self._session: Session | None = None
        # These are the calls of `Router.submit` whose answers have not been read.
        self._unconfirmed: list[Call[Session]] = []

        self._open: dict[str, OpenRequest] = {}
        # These are the lengths of the answers that a stop string has ended, until the router is told of them.
        self._stop_lengths: dict[str, int] = {}

        self._changed = threading.Condition()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run_output_loop, name="rayspec-client", daemon=True)
        self._thread.start()

    def submit(self, requests: list[EngineRequest], listener: Listener, window: int | None = None) -> None:
        """Send one call's requests to the router, which runs at most `window` of them at once.

        The listener is sure to get a last output for each request that is not aborted.
        """
        submission = Submission(encode(requests), window)
        with self._changed:
            if self._is_closed:
                raise EngineError("This engine is closed. Create a new one.")
            if not self._open:
                self._forget_session()
            call = OpenCall(listener, window, submit_time=time.perf_counter())
            call.submit_call = self._send_submissions([submission])
            for request in requests:
                self._open[request.id] = OpenRequest(request, call)
            self._changed.notify()

    def abort(self, request_ids: list[str]) -> None:
        """Abort these requests. Those that have already ended are skipped."""
        with self._changed:
            aborted = {}
            for request_id in request_ids:
                if request_id in self._open:
                    aborted[request_id] = self._open.pop(request_id)
            self._send_aborts(aborted)

    def close(self) -> None:
        with self._changed:
            self._send_stop_lengths()
            self._send_aborts(self._open)
            self._is_closed = True
            self._changed.notify()
        self._fail_all("The engine was closed while this request ran.")
        if threading.current_thread() is not self._thread:
            self._thread.join(_JOIN_SECONDS)  # Ray must not shut down under a waiting call.

    def _run_output_loop(self) -> None:
        """Poll for outputs whenever a request is open, until the client is closed."""
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._open or self._is_closed)
                if self._is_closed:
                    return
            try:
                self._handle_next_outputs()
            except Exception as error:
                if self._is_closed:
                    logger.debug("A call to the router failed while the engine closed.", exc_info=True)
                    return
                logger.exception("The connection to the engine failed.")
                with self._changed:
                    self._send_aborts(self._open)  # The router may still be running these requests.
                if isinstance(error, RayspecError):
                    self._fail_all(str(error))
                else:
                    self._fail_all(f"Lost the engine: {error!r}")

    def _handle_next_outputs(self) -> None:
        """Deliver the router's next outputs, and send the requests again if the router may have lost any."""
        try:
            session, outputs = self._poll()
            for output in decode_outputs(outputs):
                self._deliver(output)
            with self._changed:
                if self._is_closed:
                    return
                self._send_stop_lengths()
                sessions = self._sessions_seen(session)
        except WorkerLost:
            if self._is_closed:
                raise
            logger.info("The router did not answer.", exc_info=True)
            await_restart(self._router, self._timeouts, has_given_up=lambda: self._is_closed)
            self._count_router_restart()
            self._resubmit()
            return

        incarnation_ids = {session.incarnation_id for session in sessions}
        if len(incarnation_ids) > 1:
            self._count_router_restart()
        if len(sessions) > 1:
            self._resubmit()

    def _poll(self) -> tuple[Session, bytes]:
        """Wait for the router's next outputs, and restart the router if it hangs.

        If the router is only late, the same call is waited for again, because its answer has tokens that come only
        once.
        """
        stall_seconds = self._timeouts.stall
        call = remote(self._router, Router.poll, self._id, self._epoch, self._session)
        # The router answers within POLL_SECONDS, even when it has no outputs.
        answered, _ = ray.wait([call], timeout=POLL_SECONDS + stall_seconds / 2)
        is_late = not answered and not self._is_closed
        if is_late and restart_if_hung(self._router, stall_seconds):
            raise WorkerLost("The engine's router gave no answer, and was restarted.")
        return result(call, POLL_SECONDS + stall_seconds, "generating")

    def _sessions_seen(self, polled: Session) -> set[Session]:
        """Return the sessions that have taken this epoch's requests or answered its polls. There should be one."""
        sessions = {polled}
        if self._session:
            sessions.add(self._session)
        self._session = polled

        if self._unconfirmed:
            answered: list[Call[Session]]
            answered, self._unconfirmed = ray.wait(self._unconfirmed, num_returns=len(self._unconfirmed), timeout=0)
            sessions.update(result(answered, self._timeouts.stall, "taking requests"))
        return sessions

    def _forget_session(self) -> None:
        self._session = None
        self._unconfirmed = []

    def _count_router_restart(self) -> None:
        """Count a restart of the router against each open request, and fail the requests that have had too many."""
        with self._changed:
            open_requests = list(self._open.values())
        for open_request in open_requests:
            open_request.num_router_restarts += 1
            num_restarts = open_request.num_router_restarts
            if num_restarts > _MAX_ROUTER_RESTARTS:
                error = f"The engine's router failed {num_restarts} times in a row while it had this request."
                self._fail(open_request.request.id, error)

    def _resubmit(self) -> None:
        """Send every open request again, in a new epoch, to go on from the tokens that have been delivered."""
        with self._changed:
            if self._is_closed:
                return
            self._epoch += 1
            self._forget_session()

            now = time.perf_counter()
            requests_by_call: defaultdict[OpenCall, list[EngineRequest]] = defaultdict(list)
            for request_id, open_request in self._open.items():
                logger.info("Request %s is replayed after %d tokens.", request_id, len(open_request.tokens))
                requests_by_call[open_request.call].append(open_request.replay(now))

            submissions = []
            for call, requests in requests_by_call.items():
                submission = Submission(encode(requests), call.window, is_repeat=True, began_on=call.weight_version)
                submissions.append(submission)
            submit_call = self._send_submissions(submissions)
            for call in requests_by_call:
                call.submit_call = submit_call

    # The next three methods call Ray in an empty context, so that their calls are not children of the current task.
    # Ray Serve cancels that task when an HTTP client hangs up, and Ray would cancel the task's calls along with it.

    def _send_submissions(self, submissions: list[Submission]) -> Call[Session]:
        def send() -> Call[Session]:
            return remote(self._router, Router.submit, self._id, self._epoch, submissions)

        submit_call = contextvars.Context().run(send)
        self._unconfirmed.append(submit_call)
        return submit_call

    def _send_stop_lengths(self) -> None:
        if self._stop_lengths and not self._is_closed:
            contextvars.Context().run(lambda: remote(self._router, Router.end_at, self._stop_lengths))
        self._stop_lengths = {}

    def _send_aborts(self, requests: dict[str, OpenRequest]) -> None:
        ids_by_submit_call = defaultdict(list)
        for request_id, open_request in requests.items():
            ids_by_submit_call[open_request.call.submit_call].append(request_id)

        def send() -> None:
            for submit_call, request_ids in ids_by_submit_call.items():
                remote(self._router, Router.abort, request_ids, submit_call)

        contextvars.Context().run(send)

    def _deliver(self, output: EngineOutput) -> None:
        """Add the text and the timings to an output, and give it to its request's listener."""
        with self._changed:
            open_request = self._open.get(output.request_id)
            if open_request is None:
                return
            if open_request.processor is None:
                open_request.processor = OutputProcessor(self._tokenizer, open_request.request)

        open_request.record(output)
        found_stop_string = open_request.processor.process(output)

        if output.finish_reason:
            with self._changed:
                was_aborted = self._open.pop(output.request_id, None) is None
                if was_aborted:
                    return
                if found_stop_string:
                    self._stop_lengths[output.request_id] = open_request.processor.num_tokens

        open_request.record_times(output, now=time.perf_counter())
        open_request.call.listener(output)

    def _fail(self, request_id: str, error: str) -> None:
        self._deliver(EngineOutput(request_id, finish_reason="error", error=error, stats=Stats()))

    def _fail_all(self, error: str) -> None:
        with self._changed:
            request_ids = list(self._open)
        for request_id in request_ids:
            self._fail(request_id, error)
