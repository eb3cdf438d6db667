"""Some of a soak's clients, in a process of their own that can be suspended."""

import asyncio
import contextlib
import os
from collections import Counter
from random import Random

from rayspec.actors.client.engine_handle import EngineHandle
from rayspec.engine import Engine
from rayspec.tools.soak.traffic import Case, Traffic


class RemoteClients:
    """An actor that uses the engine as another program would."""

    def __init__(self, handle: EngineHandle, cases: list[Case], seed: int) -> None:
        engine = Engine.__new__(Engine)
        engine._open(handle, contextlib.ExitStack())
        self._traffic = Traffic(engine, cases, Random(seed))

    async def run(self, clients: int) -> Counter[str]:
        """Send requests until `stop` is called, and return the count of each outcome."""
        with self._traffic.engine:
            await asyncio.gather(*(self._traffic.client() for _ in range(clients)))
        return self._traffic.counts

    async def stop(self) -> None:
        self._traffic.going = False

    async def pid(self) -> int:
        return os.getpid()
