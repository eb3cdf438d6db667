"""Calls the Hugging Face Hub under a time limit, which stands still while the hub's rate limit lasts."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from http import HTTPStatus
from typing import Any, TypeVar

from huggingface_hub import errors, get_session
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

from rayspec.errors import ModelError

logger = logging.getLogger("rayspec")

_LONGEST_WAIT = 900  # seconds for the rate limits of one call; the hub's own windows last 300
_DEFAULT_WAIT = 10  # seconds, if the hub does not say when its limit resets
_POLL_SECONDS = 0.1

_Result = TypeVar("_Result")


def call_hub(model: str, seconds: float, work: Callable[[], _Result]) -> _Result:
    """Run `work`, and raise TimeoutError if it takes more than `seconds` after any rate limit has reset.

    On a dead network the hub's client retries for minutes, and offers no overall limit.
    """
    limit = _RateLimit(model)
    with limit.watching():
        while True:
            try:
                return _run(work, seconds, limit)
            except errors.HfHubHTTPError as error:
                if error.response.status_code != HTTPStatus.TOO_MANY_REQUESTS:
                    raise
                # The client waits for a rate limit in some of its calls, and gives up in the others.
                logger.debug("A call for %s met the hub's rate limit.", model, exc_info=True)
                limit.note(error.response)
                limit.wait()


class _RateLimit:
    """What the hub's answers have said of its rate limit during one call."""

    def __init__(self, model: str) -> None:
        self.resets_at = time.monotonic()
        self._model = model
        self._first_met: float | None = None
        self._refusal: str | None = None  # It is set once the limit has lasted too long, or is going to.

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        hooks = get_session().event_hooks["response"]
        hooks.append(self.note)
        try:
            yield
        finally:
            hooks.remove(self.note)

    def note(self, response: Any) -> None:
        if response.status_code != HTTPStatus.TOO_MANY_REQUESTS:
            return
        now = time.monotonic()
        seconds = _seconds_to_reset(response.headers)
        if self._first_met is None:
            self._first_met = now
        reason = f"The hub's rate limit holds up {self._model}, and resets in {seconds} s."
        advice = "The limit is higher with an account's HF_TOKEN."
        if now + seconds > self._first_met + _LONGEST_WAIT:
            self._refusal = self._refusal or f"{reason} Try again then, or give a local folder. {advice}"
            return
        if now >= self.resets_at:
            logger.warning("%s Waiting for that. %s", reason, advice)
        self.resets_at = max(self.resets_at, now + seconds)

    def wait(self) -> None:
        self.require_short()
        time.sleep(max(0, self.resets_at - time.monotonic()) + 1)  # The hub rounds to whole seconds.

    def require_short(self) -> None:
        if self._refusal:
            raise ModelError(self._refusal)


def _seconds_to_reset(headers: Any) -> int:
    limit = parse_ratelimit_headers(headers)
    if limit and limit.remaining == 0:
        return limit.reset_in_seconds
    retry_after = headers.get("Retry-After", "")
    if retry_after.isdecimal():
        return int(retry_after)
    return _DEFAULT_WAIT


def _start(work: Callable[[], _Result]) -> Future[_Result]:
    """Run `work` on a daemon thread, so that a call that has been given up cannot keep the program from ending."""
    future: Future[_Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:  # noqa: BLE001 (The caller's thread raises it.)
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _run(work: Callable[[], _Result], seconds: float, limit: _RateLimit) -> _Result:
    began = time.monotonic()
    future = _start(work)
    while not wait([future], _POLL_SECONDS).done:
        limit.require_short()
        if time.monotonic() > max(began, limit.resets_at) + seconds:
            raise TimeoutError
    return future.result()
