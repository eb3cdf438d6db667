"""Folders for Unix sockets. A socket's path is limited to 107 bytes, and `TMPDIR` can be too long, as under Slurm."""

import os
import tempfile
from pathlib import Path

_MAX_SOCKET_PATH_BYTES = 107
_RAY_SUFFIX_BYTES = 68  # Ray adds at most this much to its temporary folder to name a socket.


def has_room_for_sockets(folder: str) -> bool:
    return len(os.fsencode(folder)) + _RAY_SUFFIX_BYTES <= _MAX_SOCKET_PATH_BYTES


def make_socket_folder() -> Path:
    """Make a temporary folder for a socket. Only this user can enter the folder, and the caller deletes it."""
    if has_room_for_sockets(tempfile.gettempdir()):
        return Path(tempfile.mkdtemp(prefix="rayspec-"))
    return make_short_folder()


def make_short_folder() -> Path:
    """Make a private temporary folder outside `TMPDIR`, only for sockets and links. The caller deletes the folder."""
    return Path(tempfile.mkdtemp(prefix="rayspec-", dir="/tmp"))
