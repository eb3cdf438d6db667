"""A script that isolates itself and then runs a program. It starts in fresh namespaces: see `sandbox`.

It runs on the problems' own Python, so it uses the standard library alone.
Usage: sandbox_process.py BYTES, in the program's folder, with the program as standard input.
It prints `ready`, and then `passed`.
"""

import ctypes
import os
import resource
import struct
import sys

_LIBC = ctypes.CDLL(None, use_errno=True)
_MS_BIND = 0x1000
_MS_REC = 0x4000
_SYS_MOUNT_SETATTR = 442
_AT_FDCWD = -100
_AT_RECURSIVE = 0x8000
_MOUNT_ATTR_RDONLY = 1
_CLONE_NEWUSER = 0x10000000
_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")
# The folders of / that a program can read. The last two hold all the libraries of NixOS and of Guix.
_SYSTEM_FOLDERS = {"bin", "etc", "lib", "lib32", "lib64", "proc", "sbin", "sys", "usr", "nix", "gnu"}


def _check(result: int, doing: str) -> None:
    if result:
        raise OSError(ctypes.get_errno(), f"{doing}: {os.strerror(ctypes.get_errno())}")


def _cover(folder: str, size: int) -> None:
    _check(_LIBC.mount(b"tmpfs", os.fsencode(folder), b"tmpfs", 0, b"size=%d" % size), f"mounting {folder}")


def _make_all_read_only() -> None:
    attributes = struct.pack("4Q", _MOUNT_ATTR_RDONLY, 0, 0, 0)
    numbers = map(ctypes.c_long, (_SYS_MOUNT_SETATTR, _AT_FDCWD))
    _check(_LIBC.syscall(*numbers, b"/", _AT_RECURSIVE, attributes, ctypes.c_long(len(attributes))), "mount_setattr")


def _python_paths() -> list[str]:
    """Return the folders that this Python runs and imports from. A folder comes before the folders in it."""
    paths = {sys.prefix, sys.base_prefix, *sys.path}
    paths |= {os.path.realpath(path) for path in paths}
    return sorted(path for path in paths if os.path.isabs(path) and os.path.exists(path))


def _hide_all_but(paths: list[str], size: int) -> None:
    """Cover every folder of / but the system's with an empty one, and then mount these paths in their places again."""
    descriptors = {path: os.open(path, os.O_PATH) for path in paths}
    for entry in os.scandir("/"):
        if entry.is_dir(follow_symlinks=False) and entry.name not in _SYSTEM_FOLDERS and entry.path not in paths:
            _cover(entry.path, size)
    for path, descriptor in descriptors.items():
        _bind(f"/proc/self/fd/{descriptor}", os.path.realpath(path))
        os.close(descriptor)


def _bind(source: str, target: str) -> None:
    if os.path.isdir(source):
        os.makedirs(target, exist_ok=True)
    elif not os.path.exists(target):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        open(target, "x").close()
    _check(_LIBC.mount(os.fsencode(source), os.fsencode(target), None, _MS_BIND | _MS_REC, None), f"mounting {target}")


def isolate(size: int) -> None:
    """Hide the user's files and sockets, make all but the program's folder read-only, and limit the memory."""
    folder = os.getcwd()
    _hide_all_but([*_DEVICES, *_python_paths()], size)
    writable_folders = ["/dev/shm", folder]
    for each in writable_folders:
        os.makedirs(each, exist_ok=True)
    _make_all_read_only()
    for each in writable_folders:
        _cover(each, size)
    os.chdir(folder)
    _check(_LIBC.unshare(_CLONE_NEWUSER), "unshare")  # This gives up the right to undo the steps above.
    resource.setrlimit(resource.RLIMIT_DATA, (size, size))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


if __name__ == "__main__":
    program = sys.stdin.buffer.read()
    report = os.dup(1)
    own = os.getpid()
    isolate(int(sys.argv.pop()))
    os.write(report, b"ready\n")
    for stream in 0, 1, 2:
        os.dup2(os.open("/dev/null", os.O_RDWR), stream)
    exec(compile(program, "program", "exec", dont_inherit=True), {"__name__": "program"})
    if os.getpid() == own:
        os.write(report, b"passed\n")
    os._exit(0)
