"""Computes the logprobs of many rows at once, on their device."""

import math
from collections.abc import Callable

import numpy as np
from torch import Tensor

from rayspec.kernels.interface import Kernels
from rayspec.protocol import Array, Logprob


def start_logprobs(kernels: Kernels, logits: Tensor, tokens: Tensor, tops: Array) -> Callable[[], list[Logprob]]:
    """Start to compute each token's logprob and its row's `tops` likeliest tokens, of those that are possible.

    The result gives them after the stream's next `wait`.
    """
    stream = kernels.stream
    kernels.summarise_into(logits, on_device := logits.new_empty(len(logits), 3))
    summaries, ids, own = map(stream.fetch, (on_device, tokens, logits.gather(1, tokens.clamp_min(0)[:, None])))
    likeliest = []
    for top in np.unique(tops[tops > 0]).tolist():  # apart, so that no row's ties fall by what its neighbours ask for
        rows = (tops == top).nonzero()[0]
        best = (logits if len(rows) == len(logits) else logits[stream.upload(rows)]).topk(min(top, logits.shape[1]))
        likeliest.append((rows, stream.fetch(best.indices), stream.fetch(best.values)))

    def read() -> list[Logprob]:
        def normalised(values: Array, rows: Array | slice) -> list[list[float]]:
            return (values.astype(float) - summaries[rows, :1] - summaries[rows, 1:2]).tolist()

        results = [
            Logprob(token, value, {})
            for token, (value,) in zip(ids.tolist(), normalised(own, slice(None)), strict=True)
        ]
        for rows, indices, values in likeliest:
            for row, some, logprobs in zip(rows.tolist(), indices.tolist(), normalised(values, rows), strict=True):
                results[row].top.update(each for each in zip(some, logprobs, strict=True) if each[1] != -math.inf)
        return results

    return read
