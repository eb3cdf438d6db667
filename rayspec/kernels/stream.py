"""The order of work between the host and a device: copies in both directions, waiting, timing and graphs."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from rayspec.protocol import Array


class Stream:
    """The CPU's stream, on which all work is finished when its call returns."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def upload(self, values: Array | Tensor) -> Tensor:
        """Put host data on the device, without waiting for the copy. On the CPU, the result shares its memory."""
        return torch.as_tensor(values).to(self.device, non_blocking=True)

    def fetch(self, tensor: Tensor) -> Array:
        """Start to copy a tensor to the host. The result may be read only after the next `wait`."""
        return tensor.to("cpu", non_blocking=True).numpy()

    def wait(self) -> None:
        """Wait until the device has finished all the work that it was given."""

    def mark(self) -> Callable[[], float]:
        """Note this point in the device's work, and return a timer.

        After a `wait`, the timer gives the seconds since the device reached this point.
        """
        start = time.perf_counter()
        return lambda: time.perf_counter() - start

    def capture(self, steps: Callable[[], None]) -> Callable[[], None]:
        """Return a function that repeats the device's part of `steps`. `steps` must have run once before."""
        return steps

    def take_peak_bytes(self) -> int:
        """Return the most memory that a GPU's tensors have taken since the last call, less what they take now."""
        raise NotImplementedError

    def free_bytes(self) -> int:
        """Return the memory of a GPU that neither tensors nor graphs take."""
        raise NotImplementedError


@dataclass(slots=True)
class _SyncPoint:
    """The end of a wait, on the device's clock and on the host's clock."""

    event: torch.cuda.Event
    host_seconds: float


class CudaStream(Stream):
    """A GPU's current CUDA stream."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        # The graphs share this memory pool. It holds only their temporaries, so the graphs can run in any order.
        self._graph_pool = torch.cuda.graph_pool_handle()
        # The first graph is kept alive, because torch cannot reuse a memory pool once all of its graphs are gone.
        self._first_graph: torch.cuda.CUDAGraph | None = None
        self._last_wait: _SyncPoint | None = None

    def upload(self, values: Array | Tensor) -> Tensor:
        # The pinned copy can be dropped at once. torch does not reuse pinned memory until its copies have ended.
        pinned = torch.as_tensor(values).contiguous().pin_memory()
        return super().upload(pinned)

    def wait(self) -> None:
        event = self._record_event()
        event.synchronize()
        self._last_wait = _SyncPoint(event, time.perf_counter())

    def mark(self) -> Callable[[], float]:
        start = self._record_event()

        def seconds_since_start() -> float:
            assert self._last_wait is not None, "a timer can be read only after a wait"
            seconds_until_wait: float = start.elapsed_time(self._last_wait.event) / 1000
            seconds_since_wait = time.perf_counter() - self._last_wait.host_seconds
            return seconds_until_wait + seconds_since_wait

        return seconds_since_start

    def capture(self, steps: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        serving_stream = torch.cuda.current_stream(self.device)
        try:
            with torch.cuda.graph(graph, pool=self._graph_pool, capture_error_mode="thread_local"):
                steps()
        finally:
            # If ending the capture fails, torch stays on the capture's own stream.
            torch.cuda.set_stream(serving_stream)

        if self._first_graph is None:
            self._first_graph = graph
        return graph.replay

    def take_peak_bytes(self) -> int:
        peak_bytes = torch.cuda.max_memory_allocated(self.device) - torch.cuda.memory_allocated(self.device)
        torch.cuda.reset_peak_memory_stats(self.device)
        return peak_bytes

    def free_bytes(self) -> int:
        torch.cuda.empty_cache()
        free_bytes, _ = torch.cuda.mem_get_info(self.device)
        return free_bytes

    def _record_event(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.device))
        return event


@functools.cache
def stream_of(device: torch.device) -> Stream:
    """Return a device's stream, which all the models on that device share."""
    if device.type == "cuda":
        return CudaStream(device)
    return Stream(device)
