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
        self._kernels = kernels
        self._function = function
        self._graphs: dict[int, _Graph] = {}

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        num_rows = len(inputs[0])
        padded_rows = self._kernels.padded(num_rows)
        if padded_rows not in self._kernels.graph_rows or not self._kernels.captures:
            return self._function(*inputs)

        if padded_rows not in self._graphs:
            graph_inputs = [tensor.new_zeros(padded_rows, *tensor.shape[1:]) for tensor in inputs]
            self._graphs[padded_rows] = self._capture(graph_inputs)
        graph = self._graphs[padded_rows]

        for graph_input, given in zip(graph.inputs, inputs, strict=True):
            graph_input[:num_rows] = given
            if num_rows < padded_rows:
                graph_input[num_rows:].zero_()
        graph.replay()
        return [output[:num_rows].clone() for output in graph.outputs]

    def _capture(self, inputs: list[Tensor]) -> _Graph:
        # The outputs are made outside the capture, or another graph's temporaries could lie in their memory.
        outputs = [output.clone() for output in self._function(*inputs)]

        def steps() -> None:
            for output, result in zip(outputs, self._function(*inputs), strict=True):
                output.copy_(result)

        return _Graph(inputs, outputs, self._kernels.stream.capture(steps))
