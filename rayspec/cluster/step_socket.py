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

# A call starts with the index of its method, and then the length of its payload.
_CALL_HEADER = struct.Struct("<BQ")
# An answer starts with whether the call failed, and then the length of its payload.
_ANSWER_HEADER = struct.Struct("<?Q")
_ACCEPT_SECONDS = 60


def listen(methods: Sequence[Method], prepare_thread: Callable[[], None] = lambda: None) -> str | None:
    """Serve one connection on a thread, one call at a time and in order. This is the worker's end of the socket.

    Returns the socket's path, or None if the socket cannot be made.
    """
    path = str(make_socket_folder() / "steps")
    try:
        server = socket.create_server(path, family=socket.AF_UNIX)
    except OSError:
        logger.info("The socket for steps cannot be made, so steps go as Ray calls.", exc_info=True)
        os.rmdir(os.path.dirname(path))
        return None

    def serve() -> None:
        prepare_thread()
        try:
            with _accept_one(server, path) as connection:
                _answer_calls(connection, methods)
        except OSError:
            logger.info("The socket for steps has closed.", exc_info=True)

    threading.Thread(target=serve, name="rayspec-steps", daemon=True).start()
    return path


def _accept_one(server: socket.socket, path: str) -> socket.socket:
    """Wait for the coordinator to connect, and then remove the socket's folder, so that nothing else can."""
    try:
        server.settimeout(_ACCEPT_SECONDS)
        connection, _ = server.accept()
        return connection
    finally:
        server.close()
        shutil.rmtree(os.path.dirname(path))


def _answer_calls(connection: socket.socket, methods: Sequence[Method]) -> None:
    """Answer calls until the coordinator closes the connection or ends."""
    with connection.makefile("rb") as incoming:
        while True:
            header = incoming.read(_CALL_HEADER.size)
            if len(header) < _CALL_HEADER.size:
                return
            method_index, length = _CALL_HEADER.unpack(header)
            payload = incoming.read(length)

            try:
                answer = methods[method_index](payload)
                has_failed = False
            except Exception as error:
                logger.exception("A call of this worker failed.")
                answer = _encode_failure(error)
                has_failed = True
            connection.sendall(_ANSWER_HEADER.pack(has_failed, len(answer)) + answer)


def _encode_failure(error: Exception) -> bytes:
    """Encode the exception that is being handled, with its traceback."""
    texts = [repr(error), traceback.format_exc()]
    return encode([text.encode(errors="replace") for text in texts])


def _decode_failure(answer: bytes) -> EngineError:
    """Rebuild a worker's exception. The worker's traceback is a note, which a log shows and a client does not see."""
    cause, worker_traceback = decode(answer)
    error = actor_failed("running the model", cause.decode())
    error.add_note(worker_traceback.decode())
    return error


class Channel:
    """The coordinator's end of the socket to a worker. It has no time limits, so its caller must set them."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._writer = writer
        self._unanswered: deque[asyncio.Future[bytes]] = deque()
        self._reading = asyncio.create_task(self._read_answers(reader))

    @classmethod
    async def connect(cls, path: str) -> "Channel | None":
        """Connect to a worker's socket. Returns None if there is no such socket here, as on another node."""
        try:
            reader, writer = await asyncio.open_unix_connection(path)
        except OSError:
            logger.debug("The worker's socket is out of reach, so its steps go as Ray calls.", exc_info=True)
            return None
        return cls(reader, writer)

    def call(self, method_index: int, payload: bytes) -> asyncio.Future[bytes]:
        """Call one of the methods that the worker gave to `listen`."""
        answer: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        if self._writer.is_closing():
            answer.set_exception(actor_died("running the model"))
        else:
            self._writer.write(_CALL_HEADER.pack(method_index, len(payload)) + payload)
            self._unanswered.append(answer)
        return answer

    def close(self) -> None:
        self._writer.close()

    async def _read_answers(self, reader: asyncio.StreamReader) -> None:
        try:
            while True:
                header = await reader.readexactly(_ANSWER_HEADER.size)
                has_failed, length = _ANSWER_HEADER.unpack(header)
                payload = await reader.readexactly(length)

                answer = self._unanswered.popleft()
                if answer.cancelled():
                    continue
                if has_failed:
                    answer.set_exception(_decode_failure(payload))
                else:
                    answer.set_result(payload)
        except (OSError, EOFError):
            logger.debug("A worker's socket has closed.", exc_info=True)

        self._writer.close()
        for answer in self._unanswered:
            if not answer.cancelled():
                answer.set_exception(actor_died("running the model"))
