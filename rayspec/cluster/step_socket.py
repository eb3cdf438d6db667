"""A Unix socket that carries steps to a worker on the coordinator's node, for a fraction of a Ray call's time."""

import asyncio
import logging
import os
import shutil
import socket
import struct
import threading
import traceback
from collections import deque
from collections.abc import Callable, Sequence

from rayspec.cluster.calls import actor_died, actor_failed
from rayspec.cluster.sockets import make_socket_folder
from rayspec.errors import EngineError
from rayspec.protocol import decode, encode

logger = logging.getLogger("rayspec")

Method = Callable[[bytes], bytes]
_HEAD = struct.Struct("<BQ")  # the method, or in an answer whether it failed; and the length of what follows
_ACCEPT_SECONDS = 60


def listen(methods: Sequence[Method], prepare_thread: Callable[[], None] = lambda: None) -> str | None:
    """Serve one connection on a thread, a call at a time and in order.

    Returns the socket's path, or None if the socket cannot be made.
    """
    path = str(make_socket_folder() / "steps")
    try:
        server = socket.create_server(path, family=socket.AF_UNIX)
    except OSError:
        logger.info("The socket for steps cannot be made, so steps go as Ray calls.", exc_info=True)
        os.rmdir(os.path.dirname(path))
        return None
    threading.Thread(
        target=_serve, args=(server, path, methods, prepare_thread), name="rayspec-steps", daemon=True
    ).start()
    return path


def _serve(server: socket.socket, path: str, methods: Sequence[Method], prepare_thread: Callable[[], None]) -> None:
    prepare_thread()
    try:
        try:
            server.settimeout(_ACCEPT_SECONDS)
            connection, _ = server.accept()
        finally:
            server.close()
            shutil.rmtree(os.path.dirname(path))
        with connection, connection.makefile("rb") as calls:
            while len(head := calls.read(_HEAD.size)) == _HEAD.size:  # it ends with the coordinator
                method, length = _HEAD.unpack(head)
                failed, answer = _answer(methods[method], calls.read(length))
                connection.sendall(_HEAD.pack(failed, len(answer)) + answer)
    except OSError:
        logger.info("The socket for steps has closed.", exc_info=True)


def _answer(method: Method, payload: bytes) -> tuple[bool, bytes]:
    """Call a method, and return whether it failed, and then its answer or its exception with the traceback."""
    try:
        return False, method(payload)
    except Exception as error:
        logger.exception("A call of this worker failed.")
        texts = repr(error), traceback.format_exc()
        return True, encode([text.encode(errors="replace") for text in texts])


def _failure_of(answer: bytes) -> EngineError:
    """Rebuild a worker's exception. The worker's traceback is a note, which a log shows and a client does not see."""
    cause, workers_traceback = decode(answer)
    error = actor_failed("running the model", cause.decode())
    error.add_note(workers_traceback.decode())
    return error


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
            logger.debug("The worker's socket is out of reach, so its steps go as Ray calls.", exc_info=True)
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
        try:
            while True:
                failed, length = _HEAD.unpack(await reader.readexactly(_HEAD.size))
                data, answer = await reader.readexactly(length), self._waiting.popleft()
                if failed and not answer.done():
                    answer.set_exception(_failure_of(data))
                elif not answer.done():
                    answer.set_result(data)
        except (OSError, EOFError):
            logger.debug("A worker's socket has closed.", exc_info=True)
        self._writer.close()
        for answer in self._waiting:
            if not answer.done():
                answer.set_exception(actor_died("running the model"))
