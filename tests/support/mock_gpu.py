"""The C kernels, made to behave as a GPU's: padding, graphs, and results that arrive only after a wait.

They keep their bits, so the whole GPU path of the host can be compared with plain decoding on the CPU.
"""

import dataclasses

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from rayspec.actors.worker.actor import WorkerActor
from rayspec.kernels.cpu.native import NativeKernels
from rayspec.kernels.gpu.graphs import Replayed
from rayspec.kernels.interface import Kernels
from rayspec.kernels.stream import Stream


class Graph(TorchDispatchMode):
    """Like a CUDA graph, it repeats the operations that it saw on the same tensors, and none of the Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, _, arguments=(), options=None):
        assert function is not torch.ops.aten._local_scalar_dense.default, "a graph cannot read a tensor"
        result = function(*arguments, **(options or {}))

        def again():
            for old, new in zip(tree_leaves(result), tree_leaves(function(*arguments, **(options or {}))), strict=True):
                if not isinstance(new, torch.Tensor):  # a collective's handle
                    new.wait()
                elif old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        self.calls.append(again)
        return result

    def replay(self):
        for call in self.calls:
            call()


class MockStream(Stream):
    def __init__(self):
        super().__init__(torch.device("cpu"))
        self.waits = 0
        self.captures = 0
        self.fetched_bytes = 0
        self.graph = None
        self._fetching = []

    def upload(self, values):
        assert not self.graph
        return super().upload(values).clone()

    def fetch(self, tensor):
        values = tensor.numpy().copy()
        self._fetching.append((poisoned := np.full_like(values, 99), values))
        self.fetched_bytes += values.nbytes
        return poisoned

    def wait(self):
        self.waits += 1
        while self._fetching:
            np.copyto(*self._fetching.pop())

    def capture(self, steps):
        self.captures += 1
        with Graph() as self.graph:
            steps()
        graph = self.graph
        self.graph = None
        return graph.replay

    def take_peak_bytes(self):
        return 1 << 20

    def free_bytes(self):
        return 3 << 20


def opaque(method):
    """Makes a method one operation of a graph, whatever it does inside."""

    def run(self, *arguments):
        if graph := self.stream.graph:
            graph.calls.append(lambda: method(self, *arguments))
        with _disable_current_modes():
            method(self, *arguments)

    return run


class MockGpuKernels(NativeKernels):
    asynchronous = True
    graph_rows = 2, 4, 8, 16, 32, 48
    max_tree_rows = 16

    def __init__(self, stream=None):
        super().__init__(1)
        self.stream = stream or MockStream()
        self._plain = NativeKernels(1)
        self._originals = {}

    def weight(self, matrix, bias=None, *, int8=False):
        weight = super().weight(matrix, bias, int8=int8)
        reference = dataclasses.replace(weight, data=matrix.clone(), scales=None, packing=None)
        self._originals[weight.data.data_ptr()] = reference
        return weight

    def as_reference(self, weight):
        return self._originals[weight.data.data_ptr()]

    def record(self, steps, rows):
        return self.stream.capture(steps) if self.captures and rows in self.graph_rows else steps

    def replayed(self, function):
        return Replayed(self, function)

    call = opaque(NativeKernels.call)
    accept_into = opaque(Kernels.accept_into)
    likeliest = Kernels.likeliest

    @opaque
    def add_and_norm(self, residual, update, *rest):
        if update is not None and update.dim() == 3:
            Kernels.add_parts(self, update, update := torch.empty_like(residual))
        self._plain.add_and_norm(residual, update, *rest)

    @opaque
    def rope_and_store(self, qkv, rotations, cache, layout):
        real, layout = without_padding(layout)
        self._plain.rope_and_store(rows := qkv[real], rotations, cache, layout)
        qkv[real] = rows

    @opaque
    def attention(self, qkv, cache, layout, reach, out):
        assert len(qkv) <= self.max_tree_rows or not layout.tree_masks.any()
        real, layout = without_padding(layout)
        self._plain.attention(qkv[real], cache, layout, reach, rows := out[real])
        out.fill_(torch.nan if self.captures else 0)[real] = rows  # an audit compares the padding too

    @opaque
    def delta_rule(self, qkv, gates, weights, state, layout, out):
        real, layout = without_padding(layout)
        self._plain.delta_rule(qkv[real], gates[real], weights, state, layout, rows := out[real])
        out[real] = rows


def without_padding(layout):
    real = layout.positions >= 0
    fields = {name: getattr(layout, name)[real] for name in ("positions", "tree_masks", "table_starts", "offsets")}
    return real, dataclasses.replace(layout, **fields)


class MockGpuActor(WorkerActor):
    def __init__(self):
        super().__init__()
        self.stream = MockStream()
        self.kernels_class = MockGpuKernels

    def _kernels(self, plan):
        return self.kernels_class(self.stream), []


class WrongActivation(MockGpuKernels):
    def activate(self, gate, up, activation, out):
        super().activate(gate, up, activation, out)
        out[:, -1] += 1
