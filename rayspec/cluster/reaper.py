"""A script that ends an embedded Ray's processes once the program that started them is gone.

Ray's own reaper misses the node's agents, which would otherwise outlive a `kill -9`.
Usage: reaper.py '{"folders": [...], "pids": [...]}', with a pipe from the program as standard input.
"""

import contextlib
import json
import shutil
import sys

import psutil


def with_descendants(roots: list[psutil.Process]) -> list[psutil.Process]:
    family = list(roots)
    for root in roots:
        with contextlib.suppress(psutil.Error):
            family += root.children(recursive=True)
    return family


def kill_all(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):  # psutil refuses an id that has been reused
            process.kill()


if __name__ == "__main__":
    orders = json.loads(sys.argv[1])
    known = with_descendants([psutil.Process(pid) for pid in orders["pids"] if psutil.pid_exists(pid)])
    sys.stdin.read()
    kill_all(with_descendants(known))
    for folder in orders["folders"]:
        shutil.rmtree(folder, ignore_errors=True)
