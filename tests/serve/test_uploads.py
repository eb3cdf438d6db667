"""Slow uploads take bounded memory, and lock nobody out."""

import asyncio

from tests.support.asgi import Client, LocalServer, until
from tests.support.rig import encoder

MIB = 1 << 20


def test_the_oldest_uploads_make_way_when_their_memory_is_full(models):
    async def scenario():
        server = LocalServer(encoder(models.target), None, places=4)  # This gives 66 MiB.
        memory = server.gate.uploads.memory
        slow = [Client(server, "/tokenize") for _ in range(40)]
        for client in slow:
            client.upload(b" " * 15 * MIB)
        await until(lambda: sum(client.task.done() for client in slow) == 36)
        assert [client.status for client in slow] == [429] * 36 + [None] * 4
        assert memory.used == 60 * MIB

        small = Client(server, "/tokenize", {"prompt": "a"})
        large = Client(server, "/tokenize", {"prompt": "a", "user": "x" * 15 * MIB})
        await asyncio.gather(small.task, large.task)
        assert (small.status, large.status) == (200, 200)

        slow[-1].upload(b'{"prompt": "a"}', last=True)
        for client in slow[:-1]:
            client.hang_up()
        await asyncio.gather(*(client.task for client in slow))
        assert [client.status for client in slow[-4:]] == [429, 499, 499, 200]
        assert (memory.used, memory.shares) == (0, [])

    asyncio.run(scenario())


def test_the_oldest_uploads_make_way_when_there_are_too_many(models):
    async def scenario():
        server = LocalServer(encoder(models.target), None, places=4)  # This allows 260 uploads.
        slow = [Client(server, "/tokenize") for _ in range(300)]
        other = Client(server, "/tokenize", {"prompt": "a"})
        await until(lambda: other.task.done() and sum(client.task.done() for client in slow) == 41)
        assert other.status == 200
        assert [client.status for client in slow] == [429] * 41 + [None] * 259

    asyncio.run(scenario())
