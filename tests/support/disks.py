"""A stand-in for a full disk."""

import contextlib
import resource
from unittest import mock


@contextlib.contextmanager
def files_limited_to(size):
    """Make the system fail every write of this process that would grow a file beyond `size` bytes."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        # A module that is first imported in the block would leave a truncated .pyc file, and never load again.
        with mock.patch("sys.dont_write_bytecode", True):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
