"""Time and memory of `rayspec batch`, for a file and for one ten times as long.

Usage: python benchmarks/batch.py [LINES]
"""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from rayspec.config.settings import DEFAULT_DRAFT
from rayspec.tools.figures import cpu_name

SETTINGS = ["--target", DEFAULT_DRAFT, "--set", "target.kv_cache_tokens=4096", "--max-tokens", "4"]
LIMIT_SECONDS = 3600


def measure(lines, folder):
    """Seconds in all, seconds from the engine's being ready to the last line, and the peak of all resident sets."""
    source = folder / f"{lines}.jsonl"
    results = folder / f"{lines}-results.jsonl"
    source.write_text("".join(json.dumps({"prompt": f"{n:06} plus one is"}) + "\n" for n in range(lines)))
    command = [sys.executable, "-m", "rayspec", "batch", source, results, *SETTINGS]
    began = time.time()
    peak = 0
    with subprocess.Popen(["timeout", str(LIMIT_SECONDS), *command], stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("Ready"))
        ready = time.time()
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = psutil.Process(process.pid).children(recursive=True)
                peak = max(peak, sum(each.memory_info().rss for each in family))
            time.sleep(0.5)
    if len(results.read_text().splitlines()) != lines:
        sys.exit(f"The batch of {lines} lines did not finish.")
    return time.time() - began, results.stat().st_mtime - ready, peak


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 400
    print(cpu_name())
    with tempfile.TemporaryDirectory() as name:
        for lines in count, 10 * count:
            whole, answering, peak = measure(lines, Path(name))
            print(f"{lines} lines: {whole:.1f} s in all, {answering:.1f} s answering, {peak / 1e9:.2f} GB")
