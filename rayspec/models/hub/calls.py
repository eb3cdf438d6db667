"""Calls the Hugging Face Hub under a time limit, which stands still while the hub's rate limit lasts."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from http import HTTPStatus
from typing import Protocol, TypeVar

from huggingface_hub import errors, get_session
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

from rayspec.errors import ModelError

logger = logging.getLogger("rayspec")

_MAX_WAIT_SECONDS = 900  # One call waits this long in all for rate limits. The hub's own windows last 300 seconds.
_DEFAULT_WAIT_SECONDS = 10  # A call waits this long if the hub does not say when its rate limit resets.
_POLL_SECONDS = 0.1

_Result = TypeVar("_Result")


class _Response(Protocol):
    """The part of the hub client's HTTP response that tells of a rate limit."""

    @property
    def status_code(self) -> int: ...

    @property
    def headers(self) -> Mapping[str, str]: ...


def call_hub(model: str, timeout_seconds: float, call: Callable[[], _Result]) -> _Result:
    """Run `call`, and raise TimeoutError if it takes more than `timeout_seconds` after any rate limit has reset.

    On a dead network the hub's client retries for minutes, and offers no overall time limit.
    """
    rate_limit = _RateLimit(model)
    with rate_limit.watching_responses():
        while True:
            try:
                return _call_with_timeout(call, timeout_seconds, rate_limit)
            except errors.HfHubHTTPError as error:
                if error.response.status_code != HTTPStatus.TOO_MANY_REQUESTS:
                    raise
                # The client waits for a rate limit in some of its calls, and gives up in the others.
                logger.debug("A call for %s met the hub's rate limit.", model, exc_info=True)
                rate_limit.observe(error.response)
                rate_limit.wait_for_reset()


class _RateLimit:
    """What the hub's responses have said of its rate limit during one call."""

    def __init__(self, model: str) -> None:
        self.resets_at = time.monotonic()
        self._model = model
        self._first_limited_at: float | None = None
        self._error_message: str | None = None  # This is set once the limit has lasted too long, or is going to.

    @contextlib.contextmanager
    def watching_responses(self) -> Iterator[None]:
        """Observe every response that the hub's client gets, including those that the client retries by itself."""
        hooks = get_session().event_hooks["response"]
        hooks.append(self.observe)
        try:
            yield
        finally:
            hooks.remove(self.observe)

    def observe(self, response: _Response) -> None:
        """If a response tells of a rate limit, record when the limit resets, and warn once for each wait."""
        if response.status_code != HTTPStatus.TOO_MANY_REQUESTS:
            return

        now = time.monotonic()
        seconds = _seconds_to_reset(response.headers)
        if self._first_limited_at is None:
            self._first_limited_at = now

        reason = f"The hub's rate limit holds up {self._model}, and resets in {seconds} s."
        advice = "The limit is higher with an account's HF_TOKEN."
        if now + seconds > self._first_limited_at + _MAX_WAIT_SECONDS:
            if self._error_message is None:
                self._error_message = f"{reason} Try again then, or give a local folder. {advice}"
            return

        if now >= self.resets_at:
            logger.warning("%s Waiting for that. %s", reason, advice)
        self.resets_at = max(self.resets_at, now + seconds)

    def wait_for_reset(self) -> None:
        self.raise_if_too_long()
        remaining_seconds = max(0, self.resets_at - time.monotonic())
        time.sleep(remaining_seconds + 1)  # The hub rounds to whole seconds.

    def raise_if_too_long(self) -> None:
        if self._error_message is not None:
            raise ModelError(self._error_message)


def _seconds_to_reset(headers: Mapping[str, str]) -> int:
    limit = parse_ratelimit_headers(headers)
    if limit and limit.remaining == 0:
        return limit.reset_in_seconds

    retry_after = headers.get("Retry-After", "")
    if retry_after.isdecimal():
        return int(retry_after)
    return _DEFAULT_WAIT_SECONDS


def _call_with_timeout(call: Callable[[], _Result], timeout_seconds: float, rate_limit: _RateLimit) -> _Result:
    started_at = time.monotonic()
    future = _start_in_background(call)
    while not wait([future], _POLL_SECONDS).done:
        rate_limit.raise_if_too_long()
        deadline = max(started_at, rate_limit.resets_at) + timeout_seconds
        if time.monotonic() > deadline:
            raise TimeoutError
    return future.result()


def _start_in_background(call: Callable[[], _Result]) -> Future[_Result]:
    """Run `call` on a daemon thread, so that a call that has been given up cannot keep the program from ending."""
    future: Future[_Result] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:  # noqa: BLE001 (The caller's thread raises the error.)
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
