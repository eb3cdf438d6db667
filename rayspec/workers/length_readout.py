"""Feeds the target's hidden states to a length predictor, without a further wait for the device."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rayspec.kernels.interface import Kernels
from rayspec.kernels.stream import Stream
from rayspec.models.heads.length import LengthHead
from rayspec.models.loading.build import load_length_head
from rayspec.models.specs.plan import ModelPlan
from rayspec.protocol import Array, PersistentBatch
from rayspec.workers.online_probe import CallerProbes, OnlineProbe
from rayspec.workers.target import Advance, TargetPass

# A length head is trained beforehand, and runs on the device. A probe learns while it serves, and runs on the host.
LengthPredictor = LengthHead | OnlineProbe


def load_length_predictor(plan: ModelPlan, kernels: Kernels) -> LengthPredictor | None:
    """Make the predictor that the target's plan asks for, if it asks for one."""
    if plan.learns_lengths:
        return OnlineProbe(plan.spec.hidden_size)
    return load_length_head(plan, kernels)


@dataclass(slots=True)
class _Prefetched:
    """What was read from a pass before the host knew which rows were accepted."""

    root_pass_rows: Array  # [requests] The row of each request's last token in the pass, in ascending order.
    values: Array  # [requests, ...] What was read at each request's last accepted row.


class LengthReadout(ABC):
    """Reads what a predictor needs from the hidden state that gave each request its last token."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._prefetched: _Prefetched | None = None

    @abstractmethod
    def predict(self, batch: PersistentBatch, advance: Advance, hidden: Tensor) -> Array | None:
        """Do `Target.predict_lengths`, given the last pass's final hidden states [rows, hidden]."""

    @abstractmethod
    def _values_on_device(self, states: Tensor, num_generated: Tensor) -> Tensor:
        """Compute what the host needs from some hidden states, given the answers' lengths at those states."""

    def prefetch(self, batch: PersistentBatch, work: TargetPass, hidden: Tensor, reached: Tensor) -> None:
        """Queue the reading of each request's last accepted row, so that `predict` need not wait for the device again.

        `reached` [sample rows] marks the accepted rows. Only the device knows them yet, so the device picks the rows.
        """
        upload = self._stream.upload
        is_root = work.parents == np.arange(len(work.parents))
        request_of_row = upload(is_root.cumsum() - 1)

        sample_rows = torch.arange(len(reached), device=reached.device)
        accepted_rows = sample_rows.masked_fill(~reached, 0)
        last_accepted = accepted_rows.new_zeros(int(is_root.sum()))
        last_accepted.scatter_reduce_(0, request_of_row, accepted_rows, "amax")

        num_generated_by_row = work.rows.positions + 1 - batch.prompt_length[work.rows.slots]
        columns = upload(np.stack([work.sample_at, num_generated_by_row]))
        pass_rows, num_generated = columns[:, last_accepted]
        values = self._stream.fetch(self._values_on_device(hidden[pass_rows], num_generated))
        self._prefetched = _Prefetched(work.sample_at[is_root], values)

    def _read(self, hidden: Tensor, pass_rows: Array, num_generated: Array) -> Array:
        """Return `_values_on_device` for these rows of the last pass."""
        if self._prefetched is not None:
            requests = self._prefetched.root_pass_rows.searchsorted(pass_rows, "right") - 1
            return self._prefetched.values[requests]

        stream = self._stream
        states = hidden[stream.upload(pass_rows)]
        values = stream.fetch(self._values_on_device(states, stream.upload(num_generated)))
        stream.wait()
        return values


class _HeadReadout(LengthReadout):
    """Runs a length head on the device, and fetches the head's predictions."""

    def __init__(self, stream: Stream, head: LengthHead) -> None:
        super().__init__(stream)
        self._head = head

    def predict(self, batch: PersistentBatch, advance: Advance, hidden: Tensor) -> Array | None:
        return self._read(hidden, advance.pass_rows, advance.num_generated)

    def _values_on_device(self, states: Tensor, num_generated: Tensor) -> Tensor:
        return self._head.remaining(states, num_generated)


class _ProbeReadout(LengthReadout):
    """Fetches the hidden states themselves, for the probes on the host."""

    def __init__(self, stream: Stream, probe: OnlineProbe) -> None:
        super().__init__(stream)
        self._probes = CallerProbes(probe)

    def predict(self, batch: PersistentBatch, advance: Advance, hidden: Tensor) -> Array | None:
        def read_states(pass_rows: Array) -> Array:
            return self._read(hidden, pass_rows, advance.num_generated)

        return self._probes.step(batch, advance, read_states)

    def _values_on_device(self, states: Tensor, num_generated: Tensor) -> Tensor:
        return states


def readout_for(predictor: LengthPredictor, stream: Stream) -> LengthReadout:
    if isinstance(predictor, OnlineProbe):
        return _ProbeReadout(stream, predictor)
    return _HeadReadout(stream, predictor)
