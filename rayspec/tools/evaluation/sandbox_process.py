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
_SYS_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE, _MOUNT_ATTR_RDONLY = 442, -100, 0x8000, 1
_CLONE_NEWUSER = 0x10000000
_DEVICES = ("null", "zero", "random", "urandom")


def _check(result: int, doing: str) -> None:
    if result:
        raise OSError(ctypes.get_errno(), f"{doing}: {os.strerror(ctypes.get_errno())}")


def _cover(folder: str, size: int) -> None:
    _check(_LIBC.mount(b"tmpfs", os.fsencode(folder), b"tmpfs", 0, b"size=%d" % size), f"mounting {folder}")


def isolate(size: int) -> None:
    """Make all but the program's folder read-only, hide the disks and the sockets in /run, and limit the memory."""
    folder = os.getcwd()
    attributes = struct.pack("4Q", _MOUNT_ATTR_RDONLY, 0, 0, 0)
    numbers = map(ctypes.c_long, (_SYS_MOUNT_SETATTR, _AT_FDCWD))
    _check(_LIBC.syscall(*numbers, b"/", _AT_RECURSIVE, attributes, ctypes.c_long(len(attributes))), "mount_setattr")
    devices = {name: os.open(f"/dev/{name}", os.O_PATH) for name in _DEVICES}
    for each in filter(os.path.isdir, ("/dev", "/run")):
        _cover(each, size)
    os.mkdir("/dev/shm")
    for name, descriptor in devices.items():
        open(f"/dev/{name}", "x").close()
        _check(_LIBC.mount(b"/proc/self/fd/%d" % descriptor, f"/dev/{name}".encode(), None, _MS_BIND, None), name)
        os.close(descriptor)
    os.makedirs(folder, exist_ok=True)
    _cover(folder, size)
    os.chdir(folder)
    _check(_LIBC.unshare(_CLONE_NEWUSER), "unshare")  # gives up the right to undo any of this
    resource.setrlimit(resource.RLIMIT_DATA, (size, size))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


if __name__ == "__main__":
    program, report, own = sys.stdin.buffer.read(), os.dup(1), os.getpid()
    isolate(int(sys.argv.pop()))
    os.write(report, b"ready\n")
    for stream in 0, 1, 2:
        os.dup2(os.open("/dev/null", os.O_RDWR), stream)
    exec(compile(program, "program", "exec", dont_inherit=True), {"__name__": "program"})
    if os.getpid() == own:
        os.write(report, b"passed\n")
    os._exit(0)
