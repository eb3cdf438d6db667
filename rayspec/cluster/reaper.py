"""A script that ends an embedded Ray's processes, and deletes its folders, once the program that started Ray is gone.

Ray's own reaper misses the node's agents, which would otherwise outlive a `kill -9`.

Usage: reaper.py FOLDER... Standard input is a pipe from the program, with one process id on each line.
"""

import contextlib
import shutil
import signal
import sys
from collections.abc import Iterable

import psutil


def with_descendants(roots: Iterable[psutil.Process]) -> set[psutil.Process]:
    """Return these processes, and all the descendants of those that are alive."""
    processes = set()
    for root in roots:
        processes.add(root)
        with contextlib.suppress(psutil.Error):
            processes.update(root.children(recursive=True))
    return processes


def kill_all(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        # psutil raises if the process has ended, even if another process has been given its id since.
        with contextlib.suppress(psutil.Error):
            process.kill()


def main(folders: list[str]) -> None:
    # A service manager can send SIGTERM to all of a program's processes, and the reaper must be the last to end.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)

    processes = []
    for line in sys.stdin:  # The pipe closes when the program ends.
        with contextlib.suppress(psutil.Error):
            processes.append(psutil.Process(int(line)))

    kill_all(with_descendants(processes))
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1:])
