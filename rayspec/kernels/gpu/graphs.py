"""Replays a function of tensors as a graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from rayspec.kernels.interface import Kernels


@dataclass(slots=True)
class _Graph:
    inputs: list[Tensor]
    outputs: list[Tensor]
    replay: Callable[[], None]


class Replayed:
    """Keeps a graph for each padded number of rows. See `Kernels.replayed`."""

    def __init__(self, kernels: Kernels, function: Callable[..., Sequence[Tensor]]) -> None:
        self._kernels, self._function = kernels, function
        self._graphs: dict[int, _Graph] = {}

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        rows = len(inputs[0])
        if (size := self._kernels.padded(rows)) not in self._kernels.graph_rows or not self._kernels.captures:
            return self._function(*inputs)
        if size not in self._graphs:
            self._graphs[size] = self._capture([each.new_zeros(size, *each.shape[1:]) for each in inputs])
        graph = self._graphs[size]
        for fixed, given in zip(graph.inputs, inputs, strict=True):
            fixed[:rows] = given
            if rows < size:
                fixed[rows:].zero_()
        graph.replay()
        return [each[:rows].clone() for each in graph.outputs]

    def _capture(self, inputs: list[Tensor]) -> _Graph:
        # The outputs are made outside the capture, or another graph's temporaries could lie in their memory.
        outputs = [each.clone() for each in self._function(*inputs)]

        def steps() -> None:
            for output, result in zip(outputs, self._function(*inputs), strict=True):
                output.copy_(result)

        return _Graph(inputs, outputs, self._kernels.stream.capture(steps))
