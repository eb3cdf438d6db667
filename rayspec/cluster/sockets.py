"""Folders for Unix sockets, whose paths can have only about 100 bytes. A `TMPDIR` can be longer, as under Slurm."""

import os
import tempfile
from pathlib import Path

_LONGEST_FOLDER = 39  # A socket's path can have 107 bytes, and Ray adds up to 68 to its temporary folder.


def has_room_for_sockets(folder: str) -> bool:
    return len(os.fsencode(folder)) <= _LONGEST_FOLDER


def make_socket_folder() -> Path:
    """Make a temporary folder for a socket, which only this user can enter. The caller deletes it."""
    if has_room_for_sockets(tempfile.gettempdir()):
        return Path(tempfile.mkdtemp(prefix="rayspec-"))
    return make_short_folder()


def make_short_folder() -> Path:
    """Make a private temporary folder outside `TMPDIR`. It is only for sockets and links. The caller deletes it."""
    return Path(tempfile.mkdtemp(prefix="rayspec-", dir="/tmp"))
