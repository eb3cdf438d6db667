"""Predicts answers' lengths from the target's hidden states."""

import numpy as np
import torch
from torch import Tensor

from rayspec.kernels.stream import Stream
from rayspec.models.heads.length import LengthHead
from rayspec.protocol import Array, PersistentBatch
from rayspec.workers.online_probe import CallerProbes, OnlineProbe
from rayspec.workers.target import Advance, TargetPass


class LengthReadout:
    def __init__(self, stream: Stream, predictor: LengthHead | OnlineProbe) -> None:
        self._stream = stream
        self._predictor = CallerProbes(predictor) if isinstance(predictor, OnlineProbe) else predictor
        self._ahead: tuple[Array, Array] | None = None  # each request's first sample row, and what was read for it

    def read_ahead(self, batch: PersistentBatch, work: TargetPass, hidden: Tensor, reached: Tensor) -> None:
        """Start to read each request's last accepted row, so that `predict` need not wait for the device again."""
        upload, is_root = self._stream.upload, work.parents == np.arange(len(work.parents))
        indices = torch.arange(len(reached), device=reached.device) * reached
        last = indices.new_zeros(int(is_root.sum())).scatter_reduce_(0, upload(is_root.cumsum() - 1), indices, "amax")
        generated = work.rows.positions + 1 - batch.prompt_length[work.rows.slots]
        rows, generated = upload(np.stack([work.sample_at, generated]))[:, last]
        self._ahead = work.sample_at[is_root], self._start_reading(hidden[rows], generated)

    def predict(self, batch: PersistentBatch, advance: Advance, hidden: Tensor) -> Array | None:
        """Predict each request's tokens to come, from the last pass's `hidden` states. See `Target.predict_lengths`."""

        def read(rows: Array, generated: Array) -> Array:
            if self._ahead:
                return self._ahead[1][self._ahead[0].searchsorted(rows, "right") - 1]
            values = self._start_reading(hidden[self._stream.upload(rows)], self._stream.upload(generated))
            self._stream.wait()
            return values

        if isinstance(self._predictor, CallerProbes):
            return self._predictor.step(batch, advance, lambda rows: read(rows, advance.generated))
        return read(advance.rows, advance.generated)

    def _start_reading(self, states: Tensor, generated: Tensor) -> Array:
        """Start to fetch a length head's predictions, or for the probe, which runs on the host, the states."""
        predictor = self._predictor
        wanted = states if isinstance(predictor, CallerProbes) else predictor.remaining(states, generated)
        return self._stream.fetch(wanted)
