"""Reads what Linux says about this machine's CPU."""

import re
from pathlib import Path


def cpu_field(key: str) -> str:
    """Return the first core's value for a key such as "model name". It is empty if the system has no such value."""
    try:
        info = Path("/proc/cpuinfo").read_text()
    except OSError:
        return ""

    match = re.search(rf"^{key}\s*: (.*)", info, re.MULTILINE)
    if match is None:
        return ""
    return match[1]


def cpu_features() -> list[str]:
    """Return the CPU's features under Linux's names, such as avx2. The list is empty on any other system."""
    features = cpu_field("flags") or cpu_field("Features")  # Arm has the second key.
    return features.split()
