"""How long `rayspec serve` takes to start, and what a stream over HTTP costs against the Python API.

Usage: python benchmarks/serving.py start
       python benchmarks/serving.py stream PROMPTS.jsonl [TARGET]
"""

import contextlib
import json
import socket
import statistics
import subprocess
import sys
import time
import urllib.request
import uuid
from pathlib import Path

from rayspec import Engine, SamplingParams
from rayspec.tools.figures import cpu_name
from rayspec.tools.workload import read_prompts

STARTS = 3
START_SECONDS = 300
PROMPTS = 16
REPEATS = 3
MAX_TOKENS = 128


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_healthy(url):
    try:
        urllib.request.urlopen(f"{url}/health", timeout=5).close()
    except OSError:
        return False
    return True


@contextlib.contextmanager
def running_server(*flags):
    """Start a server, and yield its URL once it is ready."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "rayspec", "serve", "--port", str(port), "--log-level", "warning", *flags]
    server = subprocess.Popen(command)
    try:
        deadline = time.monotonic() + START_SECONDS
        while not is_healthy(url):
            if server.poll() is not None or time.monotonic() > deadline:
                sys.exit("The server did not start.")
            time.sleep(0.1)
        yield url
    finally:
        server.terminate()
        server.wait(START_SECONDS)


def measure_start():
    times = []
    for _ in range(STARTS):
        began = time.perf_counter()
        with running_server():
            times.append(time.perf_counter() - began)
    listed = ", ".join(f"{seconds:.1f}" for seconds in times)
    print(f"Ready after {statistics.median(times):.1f} s, the median of {listed}.")


def answer_in_python(engine, messages):
    params = SamplingParams(temperature=0, max_tokens=MAX_TOKENS, ignore_eos=True, cache_salt=uuid.uuid4().hex)
    (output,) = engine.chat(messages, params)
    return output.text


def stream_over_http(url, messages):
    body = {
        "messages": messages,
        "temperature": 0,
        "max_tokens": MAX_TOKENS,
        "ignore_eos": True,
        "cache_salt": uuid.uuid4().hex,
        "stream": True,
    }
    text = ""
    with urllib.request.urlopen(f"{url}/v1/chat/completions", json.dumps(body).encode(), timeout=600) as response:
        for line in response:
            if line.startswith(b"data: {"):
                (choice,) = json.loads(line.removeprefix(b"data: "))["choices"]
                text += choice["delta"].get("content") or ""
    return text


def measure_stream(prompts_file, target="ibm-granite/granite-4.0-350m"):
    """Answer each prompt both ways, one request at a time. The two ways take turns in going first."""
    prompts = read_prompts(Path(prompts_file), PROMPTS)
    with running_server("--target", target) as url, Engine(target=target, progress=False) as engine:
        ways = {
            "Python": lambda messages: answer_in_python(engine, messages),
            "HTTP": lambda messages: stream_over_http(url, messages),
        }
        for answer in ways.values():
            answer(prompts[0])

        order = list(ways)
        for _ in range(REPEATS):
            seconds = dict.fromkeys(ways, 0.0)
            for messages in prompts:
                texts = set()
                for name in order:
                    began = time.perf_counter()
                    texts.add(ways[name](messages))
                    seconds[name] += time.perf_counter() - began
                assert len(texts) == 1, "The two ways gave different answers."
                order.reverse()

            rates = {name: len(prompts) * MAX_TOKENS / seconds[name] for name in ways}
            ratio = rates["HTTP"] / rates["Python"]
            print(f"Tokens a second: {rates['HTTP']:.1f} over HTTP, {rates['Python']:.1f} in Python ({ratio:.2f}).")


if __name__ == "__main__":
    measures = {"start": measure_start, "stream": measure_stream}
    if len(sys.argv) < 2 or sys.argv[1] not in measures:
        sys.exit(__doc__)
    print(cpu_name())
    measures[sys.argv[1]](*sys.argv[2:])
