"""Holds the server's port from the first second, and answers 503 until the engine can take requests."""

import contextlib
import ctypes
import json
import socket
import socketserver
import struct
import threading
from http.server import BaseHTTPRequestHandler
from typing import Any

from rayspec.api.errors import ApiError
from rayspec.errors import ResourceError
from rayspec.protocol.version import __version__

_SO_ATTACH_REUSEPORT_CBPF = 51
_BPF_RETURN = 0x06
_MAX_BODY_BYTES = 16 << 20


class Placeholder(socketserver.ThreadingTCPServer):
    allow_reuse_address = allow_reuse_port = daemon_threads = True
    request_queue_size = 128

    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            with socket.socket(self.address_family) as probe:  # without SO_REUSEPORT, which could join another server
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind((host, port))
            super().__init__((host, port), _Handler)
        except OSError as error:
            raise ResourceError(
                f"Cannot listen on {host}:{port} ({error.strerror}). Change --host or --port."
            ) from None
        threading.Thread(target=self.serve_forever, args=(0.02,), name="rayspec-placeholder", daemon=True).start()

    def keep_connections(self) -> bool:
        """Take every connection until closed, even once Serve listens on the port too. False if the system cannot."""
        return self._steer_to(0)

    def close(self) -> None:
        """Leave the port to Serve. The connections that are queued here are answered, or closing would reset them."""
        if self.socket.fileno() < 0:
            return
        self._steer_to(1)
        self.shutdown()
        self.timeout = 0
        for _ in range(self.request_queue_size):
            self.handle_request()
        self.server_close()

    def _steer_to(self, listener: int) -> bool:
        """Send the port's new connections to one of its listeners, which are numbered in order of arrival."""
        program = ctypes.create_string_buffer(struct.pack("HBBI", _BPF_RETURN, 0, 0, listener))
        try:
            filters = struct.pack("HP", 1, ctypes.addressof(program))
            self.socket.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_REUSEPORT_CBPF, filters)
        except OSError:
            return False
        return True


class _Handler(BaseHTTPRequestHandler):
    timeout = 10

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # the client hung up
            super().handle()

    def refuse(self) -> None:
        with contextlib.suppress(ValueError):  # closing with a body unread would reset the connection
            self.rfile.read(min(max(0, int(self.headers.get("Content-Length", 0))), _MAX_BODY_BYTES))
        body = ApiError(503, "The server is starting. Try again once /health answers 200.", "starting").body(self.path)
        if self.path.partition("?")[0] == "/health":
            body = {"status": "starting", "version": __version__, "replicas": []} | body
        data = json.dumps(body).encode()
        self.send_response(503)
        for name, value in ("Content-Type", "application/json"), ("Content-Length", len(data)), ("Retry-After", 2):
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = do_OPTIONS = refuse

    def log_message(self, *_: Any) -> None:
        """Log no requests."""
