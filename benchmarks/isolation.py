"""Sends a server the costliest requests that its limits let in, beside a stream, and reports that stream's pauses.

Usage: isolation.py [NAME...]. It starts `rayspec serve` itself, and ends it if its memory passes a cap.
"""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from rayspec.tools.figures import cpu_name, print_rows

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEMORY_CAP = 6e9  # bytes, over all the server's processes
COMPLETE = "/v1/completions"
CHAT = "/v1/chat/completions"
MEBIBYTES_16 = (16 << 20) - 100


def schema(properties):
    return {"type": "object", "properties": {f"p{n}": {"type": "string"} for n in range(properties)}}


def long_words(count):
    return [f"{n} " + "lorem ipsum " * 82 for n in range(count)]


def cases(part):
    """Each request's route, body and number of copies, by name. Its size is divided by `part`."""
    brief = {"prompt": "hi", "max_tokens": 1}
    many = brief | {"n": 128}
    ambiguous = {"guided_grammar": "start: s\ns: s s | /[a-z]/", "min_tokens": 32}
    turns = [{"role": "user", "content": "hi"}] * (100_000 // part)
    return {
        "bad words": (COMPLETE, brief | {"prompt": ["hi"] * (4096 // part), "bad_words": long_words(256 // part)}, 6),
        "800 properties": (COMPLETE, {"prompt": "hi", "guided_json": schema(800 // part)}, 1),
        "15,000 properties": (COMPLETE, {"prompt": "hi", "n": 8, "guided_json": schema(15_000 // part)}, 1),
        "ambiguous grammar": (COMPLETE, {"prompt": "hi", "n": 60 // part, "max_tokens": 32} | ambiguous, 1),
        "n of a long prompt": (COMPLETE, many | {"prompt": [5] * (1000 // part)}, 1),
        "prompt logprobs": (COMPLETE, brief | {"prompt": [5] * 100, "n": 128 // part, "prompt_logprobs": 100}, 1),
        "allowed ids": (COMPLETE, many | {"prompt": ["hi"] * (10 // part), "allowed_token_ids": [*range(49152)]}, 1),
        "stop strings": (COMPLETE, many | {"prompt": ["hi"] * (32 // part), "stop": long_words(256)}, 1),
        "wrong tokens": ("/detokenize", {"tokens": ["a"] * (1_000_000 // part)}, 1),
        "right tokens": ("/detokenize", {"tokens": [1234] * (1_000_000 // part)}, 1),
        "tokenize": ("/tokenize", {"prompt": "hello world " * (MEBIBYTES_16 // 12 // part)}, 1),
        "messages": (CHAT, {"messages": turns}, 1),
        "ids": (COMPLETE, {"prompt": [1] * (MEBIBYTES_16 // 2 // part)}, 1),
        "text": (COMPLETE, {"prompt": "1" * (MEBIBYTES_16 // part)}, 1),
        "unknown keys": (COMPLETE, {f"k{n}": 1 for n in range(299_000 // part)}, 1),
        "short strings": (COMPLETE, {"prompt": ["ab"] * (2_000_000 // part)}, 1),
    }


class Server:
    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        settings = "--target", MODEL, "--draft", MODEL, "--set", "target.kv_cache_tokens=16384"
        self.process = subprocess.Popen([sys.executable, "-m", "rayspec", "serve", "--port", str(self.port), *settings])
        self.peak = 0
        self.arrivals = []

    def send(self, route, data, seconds):
        """Send a request and return its status, or hang up after `seconds` and return None."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=seconds)) as connection:
            try:
                connection.request("POST" if data else "GET", route, data)
                response = connection.getresponse()
                response.read()
            except OSError:
                return None
            return response.status

    @contextlib.contextmanager
    def streaming(self):
        body = {"prompt": "Once upon a time", "max_tokens": 8000, "ignore_eos": True, "stream": True, "seed": 1}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            connection.request("POST", COMPLETE, json.dumps(body))
            response = connection.getresponse()
            done = threading.Event()
            self.arrivals = [time.monotonic()]

            def read():
                while not done.is_set() and response.readline():
                    self.arrivals.append(time.monotonic())

            (reader := threading.Thread(target=read)).start()
            yield
            done.set()
            reader.join()
            self.arrivals.append(time.monotonic())

    def memory(self):
        total = 0
        server = psutil.Process(self.process.pid)
        for process in [server, *server.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                info = process.memory_info()
                total += info.rss - info.shared
        return total

    def guard_memory(self):
        while self.process.poll() is None:
            self.peak = max(self.peak, self.memory())
            if self.peak > MEMORY_CAP:
                self.process.kill()
                print(f"The server passed {MEMORY_CAP / 1e9:g} GB.", flush=True)
                os._exit(1)
            time.sleep(0.25)


def measure(server, route, body, copies):
    """Send a request beside the stream, and return its row of the table.

    Several copies are hung up on after 3 s. A small request then shows whether any of their work is left.
    """
    data = json.dumps(body, separators=(",", ":")).encode()
    with server.streaming(), ThreadPoolExecutor(copies) as clients:
        server.peak = before = server.memory()
        began = time.monotonic()
        statuses = set(clients.map(lambda _: server.send(route, data, 3 if copies > 1 else 300), range(copies)))
        ended = time.monotonic()
        time.sleep(0.5)
        assert server.send(COMPLETE, b'{"prompt": "hi", "max_tokens": 1}', 60) == 200
        after = time.monotonic() - ended - 0.5
    return {
        "bytes": len(data),
        "status": ", ".join(sorted(str(each or "hung up") for each in statuses)),
        "seconds": ended - began,
        "pause": max(later - earlier for earlier, later in zip(server.arrivals, server.arrivals[1:], strict=False)),
        "memory": (server.peak - before) / 1e6,
        "after": after,
    }


if __name__ == "__main__":
    server = Server()
    rows = []
    try:
        deadline = time.monotonic() + 300
        while server.send("/health", None, 5) != 200:
            assert server.process.poll() is None and time.monotonic() < deadline, "the server did not start"
            time.sleep(0.5)
        threading.Thread(target=server.guard_memory, daemon=True).start()
        for part in 10, 1:
            for name, case in cases(part).items():
                if name in (sys.argv[1:] or [name]):
                    rows.append({"name": name, "size": "full" if part == 1 else "a tenth"} | measure(server, *case))
    finally:
        server.process.terminate()
        server.process.wait(120)
    columns = [
        ("Request", "name", "{}"),
        ("Size", "size", "{}"),
        ("Bytes", "bytes", "{:,}"),
        ("Status", "status", "{}"),
    ]
    columns += [("Seconds", "seconds", "{:.1f}"), ("Longest pause", "pause", "{:.2f}"), ("More MB", "memory", "{:.0f}")]
    print_rows([*columns, ("Next request", "after", "{:.2f}")], rows)
    print(cpu_name())
