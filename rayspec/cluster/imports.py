"""Imports torch and transformers quickly, since those imports take most of the time of a start."""

import contextlib
import gc
import importlib
import logging
import threading
from collections.abc import Iterator

from rayspec.errors import ResourceError

logger = logging.getLogger("rayspec")

_IMPORT_SECONDS = 600


def import_quickly(module: str) -> None:
    """Import with the garbage collector paused. The collector would walk the new objects many times, and free none."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        importlib.import_module(module)
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def import_in_background(module: str) -> Iterator[None]:
    """Import a module on a thread while the block runs. If that fails, an `import` after the block raises the error.

    The end of the block waits for the thread. If a later `import` did the waiting instead, then a failure would give
    that `import` a half-built module and no error.
    """

    def try_import() -> None:
        try:
            import_quickly(module)
        except Exception:
            logger.debug("Cannot import %s", module, exc_info=True)

    thread = threading.Thread(target=try_import, name="rayspec-import", daemon=True)
    thread.start()
    yield

    thread.join(_IMPORT_SECONDS)
    if thread.is_alive():
        raise ResourceError(
            f"Importing {module} has not finished in {_IMPORT_SECONDS} s. Check the disk that holds Python's packages."
        )
