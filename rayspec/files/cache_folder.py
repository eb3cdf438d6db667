"""The folder where a node keeps what it can compute again: compiled kernels, and the digests of weight files."""

import atexit
import contextlib
import functools
import logging
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

logger = logging.getLogger("rayspec")

# The shell leaves a job in the background, which waits for the end of the shell's input and then removes the folder.
# The job has no parent, so it survives whatever ends this process and its descendants.
_REMOVER_SCRIPT = 'trap "" HUP INT TERM; exec 3<&0; { read line <&3; rm -rf -- "$0"; } &'
_REMOVER_START_SECONDS = 60


def cache_folder() -> Path:
    """Return the user's cache folder. If it cannot be written, return a folder that lasts as long as this process."""
    cache_home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    folder = Path(cache_home) / "rayspec"
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return _substitute_for(folder)
    return folder


@contextlib.contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """Make a temporary folder that is removed even if this process is killed, which is how Ray ends its workers."""
    folder = Path(tempfile.mkdtemp(prefix="rayspec-", dir=parent))

    # The pipe is the remover's input. It ends when this process closes the pipe, or dies.
    read_end, write_end = os.pipe()
    try:
        subprocess.run(
            ["/bin/sh", "-c", _REMOVER_SCRIPT, folder],
            stdin=read_end,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            timeout=_REMOVER_START_SECONDS,
            check=True,
        )
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.close(read_end)
        os.close(write_end)


@functools.cache
def _substitute_for(folder: Path) -> Path:
    """Return the scratch folder that stands in for an unwritable cache folder until this process exits."""
    logger.info("%s cannot be written, so nothing is cached for the next start.", folder, exc_info=True)
    until_exit = contextlib.ExitStack()
    atexit.register(until_exit.close)
    return until_exit.enter_context(scratch_folder())
