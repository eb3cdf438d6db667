"""Holds each client's events until it polls, so that one call carries a whole round's news."""

import asyncio
import contextlib
import time
from collections import defaultdict
from dataclasses import dataclass, field

from rayspec.protocol import Event

POLL_SECONDS = 2.0
_ABANDONED_SECONDS = 60.0
_FORGOTTEN_SECONDS = 3600.0


@dataclass(slots=True)
class _Mailbox:
    events: list[Event] = field(default_factory=list)
    filled: asyncio.Event = field(default_factory=asyncio.Event)
    seen: float = field(default_factory=time.monotonic)


class Mailboxes:
    def __init__(self) -> None:
        self._boxes: defaultdict[str, _Mailbox] = defaultdict(_Mailbox)
        self._owners: dict[str, str] = {}  # request id to client id

    def expect(self, client: str, request_id: str) -> None:
        self._owners[request_id] = client
        self._boxes[client].seen = time.monotonic()

    def post(self, events: list[Event]) -> None:
        for event in events:
            box = self._boxes[
                self._owners.pop(event.request_id) if event.finish_reason else self._owners[event.request_id]
            ]
            box.events.append(event)
            box.filled.set()

    async def collect(self, client: str) -> list[Event]:
        box = self._boxes[client]
        box.seen = time.monotonic()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(POLL_SECONDS):
                await box.filled.wait()
        box.filled.clear()
        events, box.events = box.events, []
        return events

    def abandoned(self) -> list[str]:
        """The requests whose client has stopped polling."""
        now = time.monotonic()
        requests = [
            each for each, client in self._owners.items() if now - self._boxes[client].seen > _ABANDONED_SECONDS
        ]
        for client in [client for client, box in self._boxes.items() if now - box.seen > _FORGOTTEN_SECONDS]:
            del self._boxes[client]
        return requests
