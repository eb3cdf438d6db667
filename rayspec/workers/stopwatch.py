"""Times a model's work in a step."""

from collections.abc import Callable

from rayspec.protocol import DraftReport, Shape, Timing

# A clock returns the wall time, and the time that the process has spent inside the native kernels so far.
Clock = Callable[[], tuple[float, float]]


class Stopwatch:
    """Measures the time from its own creation."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._start_time, self._start_kernel_seconds = clock()

    def read(self, shapes: list[Shape], excluding: DraftReport | None = None) -> Timing:
        """Return the time so far, in which passes of these shapes ran.

        `excluding` is a draft model's work within that time. The result is taken to begin where that work ended.
        """
        now, total_kernel_seconds = self._clock()
        began = self._start_time
        kernel_seconds = total_kernel_seconds - self._start_kernel_seconds
        if excluding is not None:
            began += excluding.timing.seconds
            kernel_seconds -= excluding.timing.kernel_seconds
        return Timing(began, now - began, kernel_seconds, shapes)
