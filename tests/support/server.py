"""A server in the background: `rayspec serve`, or the same app deployed on Ray Serve."""

import contextlib
import json
import re
import sys
import tempfile
import urllib.error
import urllib.request
from pathlib import Path

import openai
from prometheus_client.parser import text_string_to_metric_families

from tests.support.commands import RAYSPEC, Started
from tests.support.head import free_port
from tests.support.waiting import eventually

KEY = "secret"
UVICORN = "uvicorn"
RAY_SERVE = "ray-serve"

_PROGRAMS = {UVICORN: RAYSPEC, RAY_SERVE: [sys.executable, str(Path(__file__).with_name("on_ray_serve.py"))]}


class Server:
    def __init__(self, port, command=None, log=None, backend=UVICORN):
        self.port = port
        self.command = command
        self.backend = backend
        self.prefix = "rayspec:"
        self._log = log
        self.start_statuses = []
        self.url = f"http://127.0.0.1:{port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0, timeout=120)

    def request(self, path, body=None, key=KEY, method=None, headers=None):
        """The status, the headers and the text."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"Authorization": f"Bearer {key}"} | (headers or {})
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        try:
            response = urllib.request.urlopen(request, timeout=120)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.headers, response.read().decode()

    def log(self):
        """All that the process which handles HTTP has printed."""
        printed = Path(self._log).read_text()
        if self.backend == UVICORN:
            return printed
        ray_logs = Path(re.search("Ray's logs are in (.*)", printed)[1])
        (replica_pid,) = self.pids("ServeReplica")
        return "".join(file.read_text() for file in ray_logs.glob(f"worker-*-{replica_pid}.err"))

    def healthy(self):
        with contextlib.suppress(OSError):
            return self.request("/health")[0] == 200

    def started(self):
        """Ask for its health and note the answer. Once the port has answered, it must go on answering."""
        try:
            status, _, text = self.request("/health")
        except OSError:
            if self.start_statuses:
                self.start_statuses.append((None, "no answer"))
            return False
        if self.backend == UVICORN:
            self.start_statuses.append((status, json.loads(text)["status"]))
        return status == 200

    def metric(self, name, **labels):
        samples = [s for family in text_string_to_metric_families(self.request("/metrics")[2]) for s in family.samples]
        (value,) = (s.value for s in samples if s.name == self.prefix + name and labels.items() <= s.labels.items())
        return value

    def idle(self):
        gauges = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "draft_kv_cache_usage_perc"
        return not any(map(self.metric, gauges))

    def pids(self, title):
        return [each.pid for each in self.command.family() if each.cmdline()[0].startswith(f"ray::{title}")]


@contextlib.contextmanager
def serving(*arguments, backend=UVICORN, env=None, program=None, **options):
    """Start a server with the flags of `rayspec serve`, and wait until it is ready. `options` are for `Popen`."""
    port = free_port()
    program = program or _PROGRAMS[backend]
    env = {"RAYSPEC_API_KEY": KEY} | (env or {})
    with tempfile.NamedTemporaryFile("w+") as log:
        options |= {"program": program, "env": env, "stderr": log, "stdout": log}
        with Started("serve", "--port", port, *arguments, **options) as command:
            server = Server(port, command, log.name, backend)
            eventually(lambda: command.process.poll() is not None or server.started(), 200)
            assert command.process.poll() is None, Path(log.name).read_text()
            yield server
