"""A Unix socket that carries steps to a worker on the coordinator's node, for a fraction of a Ray call's time."""

import asyncio
import contextlib
import os
import shutil
import socket
import struct
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Sequence

from rayspec.actors.calls import actor_died, actor_failed

Method = Callable[[bytes], bytes]
_HEAD = struct.Struct("<BQ")  # the method, or in an answer whether it failed; and the length of what follows
_ACCEPT_SECONDS = 60


def listen(methods: Sequence[Method], prepare_thread: Callable[[], None] = lambda: None) -> str | None:
    """Serve one connection on a thread, a call at a time and in order.

    Returns the socket's path, or None if the socket cannot be made.
    """
    path = os.path.join(tempfile.mkdtemp(prefix="rayspec-"), "steps")  # only this user can enter the folder
    try:
        server = socket.create_server(path, family=socket.AF_UNIX)
    except OSError:
        os.rmdir(os.path.dirname(path))
        return None
    threading.Thread(
        target=_serve, args=(server, path, methods, prepare_thread), name="rayspec-steps", daemon=True
    ).start()
    return path


def _serve(server: socket.socket, path: str, methods: Sequence[Method], prepare_thread: Callable[[], None]) -> None:
    prepare_thread()
    with contextlib.suppress(OSError):
        try:
            server.settimeout(_ACCEPT_SECONDS)
            connection, _ = server.accept()
        finally:
            server.close()
            shutil.rmtree(os.path.dirname(path))
        with connection, connection.makefile("rb") as calls:
            while len(head := calls.read(_HEAD.size)) == _HEAD.size:  # it ends with the coordinator
                method, length = _HEAD.unpack(head)
                try:
                    failed, answer = False, methods[method](calls.read(length))
                except Exception as error:
                    failed, answer = True, repr(error).encode(errors="replace")
                connection.sendall(_HEAD.pack(failed, len(answer)) + answer)


class Channel:
    """The coordinator's end of the socket to a worker. It has no time limits: the caller sets them."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._writer = writer
        self._waiting: deque[asyncio.Future[bytes]] = deque()
        self._reading = asyncio.create_task(self._read(reader))

    @classmethod
    async def connect(cls, path: str) -> "Channel | None":
        """Connect to a worker's socket. Returns None if there is no such socket here, as on another node."""
        try:
            return cls(*await asyncio.open_unix_connection(path))
        except OSError:
            return None

    def call(self, method: int, payload: bytes) -> asyncio.Future[bytes]:
        answer: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        if self._writer.is_closing():
            answer.set_exception(actor_died("running the model"))
        else:
            self._writer.write(_HEAD.pack(method, len(payload)) + payload)
            self._waiting.append(answer)
        return answer

    def close(self) -> None:
        self._writer.close()

    async def _read(self, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(OSError, EOFError):
            while True:
                failed, length = _HEAD.unpack(await reader.readexactly(_HEAD.size))
                data, answer = await reader.readexactly(length), self._waiting.popleft()
                if failed and not answer.done():
                    answer.set_exception(actor_failed("running the model", data.decode()))
                elif not answer.done():
                    answer.set_result(data)
        self._writer.close()
        for answer in self._waiting:
            if not answer.done():
                answer.set_exception(actor_died("running the model"))
