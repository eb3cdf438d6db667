import asyncio
import threading

import pytest
from starlette.requests import ClientDisconnect, Request

from rayspec.api.errors import ApiError
from rayspec.frontend.cancellation import wait_unless_cancelled
from rayspec.serve.gate import Gate
from rayspec.serve.preparation import Preparer


def request_of(body, hung_up):
    messages = [{"type": "http.request", "body": body}]

    async def receive():
        return messages.pop() if messages else await hung_up.wait() and {"type": "http.disconnect"}

    return Request({"type": "http", "headers": []}, receive)


def test_preparing_counts_in_the_queue_lets_small_requests_pass_and_ends_at_a_hang_up():
    async def scenario():
        gate = Gate(4)
        hung_up = asyncio.Event()
        started = []
        preparer = Preparer(gate)
        large = b'{"a": "%s"}' % (b"x" * 100_000)

        def endless(_):
            started.append(0)
            return wait_unless_cancelled(threading.Event().wait, 60)

        def start(body):
            return asyncio.create_task(preparer.run(request_of(body, hung_up), endless))

        async def until(condition):
            async with asyncio.timeout(30):
                while not condition():
                    await asyncio.sleep(0.01)

        tasks = [start(large) for _ in range(3)]
        await until(lambda: len(started) == 2)
        assert await preparer.run(request_of(b'{"a": 1}', asyncio.Event()), len) == 1
        tasks.append(start(b"{}"))
        await until(lambda: len(started) == 3)
        with pytest.raises(ApiError, match="queue is full"):
            await start(b"{}")
        hung_up.set()
        assert [*map(type, await asyncio.gather(*tasks, return_exceptions=True))] == [ClientDisconnect] * 4
        await until(lambda: not gate.is_busy)

    asyncio.run(scenario())
