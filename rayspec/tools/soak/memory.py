"""Follows the resident memory of a soak's processes."""

import contextlib
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass

import psutil

_ALLOWED_GROWTH = 1.1
_ALL = "all processes"
# Ray's own processes are small beside the models, so their growth would not show in the total.
_RAYS_OWN = {"gcs_server": "Ray's store", "raylet": "Ray's raylet"}


@dataclass(slots=True, frozen=True)
class Growth:
    """The median resident bytes of some processes, in the middle third of a soak and in its last third."""

    name: str
    middle: float
    last: float

    @property
    def is_flat(self) -> bool:
        return self.last <= _ALLOWED_GROWTH * self.middle


class MemoryLog:
    def __init__(self) -> None:
        self._samples: defaultdict[str, list[int]] = defaultdict(list)

    def sample(self) -> None:
        resident = Counter[str]()
        for process in psutil.Process(), *psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):  # The process has ended meanwhile.
                size = process.memory_info().rss
                resident[_ALL] += size
                if name := _name_in_ray(process):
                    resident[name] += size
        for name, size in resident.items():
            self._samples[name].append(size)

    def growths(self) -> list[Growth]:
        growths = []
        for name, samples in self._samples.items():
            third = max(1, len(samples) // 3)
            middle = samples[third : 2 * third] or samples
            growths.append(Growth(name, statistics.median(middle), statistics.median(samples[-third:])))
        return growths


def _name_in_ray(process: psutil.Process) -> str | None:
    """Name a process if it is Ray's own, and not an actor's."""
    if process.name() in _RAYS_OWN:
        return _RAYS_OWN[process.name()]
    if "agent" in " ".join(process.cmdline()[:3]).lower():
        return "Ray's agents"
    return None
