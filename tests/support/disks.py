"""A stand-in for a full disk."""

import contextlib
import resource


@contextlib.contextmanager
def files_limited_to(size):
    """Make the system fail every write of this process that would grow a file beyond `size` bytes."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
