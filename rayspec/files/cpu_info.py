"""Reads this machine's CPU features from Linux."""

from pathlib import Path


def cpu_features() -> list[str]:
    """Return the CPU's features under Linux's names, such as avx2. The list is empty on any other system."""
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return []

    for line in lines:
        if line.startswith(("flags", "Features")):
            return line.partition(":")[2].split()
    return []
