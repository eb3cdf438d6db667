"""Times a job."""

import time

from rayspec.kernels.interface import Kernels


class Stopwatch:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._began, self._clock, self._in_kernels = time.time(), time.perf_counter(), kernels.seconds

    def read(self) -> tuple[float, float, float]:
        """A reply's `seconds`, `began` and `kernel_seconds`."""
        return time.perf_counter() - self._clock, self._began, self._kernels.seconds - self._in_kernels
