"""The order of work between the host and a device: copies in both directions, waiting, timing and graphs."""

import functools
import time
from collections.abc import Callable

import torch
from torch import Tensor

from rayspec.protocol import Array


class Stream:
    """The CPU's stream, on which all work is done when its call returns."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def upload(self, values: Array | Tensor) -> Tensor:
        """Put host data on the device, without waiting for it. On the CPU the result shares their memory."""
        return torch.as_tensor(values).to(self.device, non_blocking=True)

    def fetch(self, tensor: Tensor) -> Array:
        """Start to copy a tensor to the host. The result may be read only after the next `wait`."""
        return tensor.to("cpu", non_blocking=True).numpy()

    def wait(self) -> None:
        """Wait until the device has finished all the work that it was given."""

    def mark(self) -> Callable[[], float]:
        """Note this point in the device's work. After a `wait`, the result gives the seconds since it was reached."""
        reached = time.perf_counter()
        return lambda: time.perf_counter() - reached

    def capture(self, steps: Callable[[], None]) -> Callable[[], None]:
        """Return a function that repeats the device's part of `steps`, which must have run once before."""
        return steps

    def take_peak_bytes(self) -> int:
        """The most memory that tensors have taken since the last call, beyond what they take now. Only for a GPU."""
        raise NotImplementedError

    def free_bytes(self) -> int:
        """The device's memory that neither tensors nor graphs take. Only for a GPU."""
        raise NotImplementedError


class CudaStream(Stream):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._pool = torch.cuda.graph_pool_handle()  # for temporaries alone, so that graphs can run in any order
        self._anchor: torch.cuda.CUDAGraph | None = None
        self._waited: tuple[torch.cuda.Event, float]  # the end of the last wait, on the device and on the host

    def upload(self, values: Array | Tensor) -> Tensor:
        # torch does not use pinned memory again until the copies from it have ended.
        return super().upload(torch.as_tensor(values).contiguous().pin_memory())

    def wait(self) -> None:
        (end := self._event()).synchronize()
        self._waited = end, time.perf_counter()

    def mark(self) -> Callable[[], float]:
        start = self._event()
        return lambda: start.elapsed_time(self._waited[0]) / 1000 + time.perf_counter() - self._waited[1]

    def capture(self, steps: Callable[[], None]) -> Callable[[], None]:
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self.device)
        try:
            with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
                steps()
        finally:
            torch.cuda.set_stream(current)  # torch stays on the capture's stream if ending the capture fails
        self._anchor = self._anchor or graph  # torch cannot reuse a memory pool once all its graphs are gone
        return graph.replay

    def take_peak_bytes(self) -> int:
        peak = torch.cuda.max_memory_allocated(self.device) - torch.cuda.memory_allocated(self.device)
        torch.cuda.reset_peak_memory_stats(self.device)
        return peak

    def free_bytes(self) -> int:
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.device)[0]

    def _event(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.device))
        return event


@functools.cache
def stream_of(device: torch.device) -> Stream:
    """A device's stream, which all the models on it share."""
    return CudaStream(device) if device.type == "cuda" else Stream(device)
