"""Computes the logprobs of many rows at once, on the rows' device."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rayspec.kernels.interface import Kernels
from rayspec.protocol import Array, Logprob


@dataclass(slots=True)
class _TopTokens:
    """The likeliest tokens of the rows that ask for the same number of them."""

    rows: Array  # [rows]
    token_ids: Array  # [rows, number asked for] The likeliest token is first.
    logits: Array  # [rows, number asked for]


class PendingLogprobs:
    """Logprobs that the device has been asked for. They can be read after the stream's next `wait`.

    As in vLLM, the rank of a token that is among the reported likeliest tokens is its place in that list. Any other
    token's rank is the number of tokens that are at least as likely.
    """

    def __init__(self, kernels: Kernels, logits: Tensor, tokens: Tensor, num_top: Array) -> None:
        """Start on the logprob and the rank of one token for each row, and on the row's `num_top` likeliest tokens.

        `logits` is [rows, vocabulary]. `tokens` and `num_top` are [rows].
        """
        stream = kernels.stream
        summaries = logits.new_empty(len(logits), 3)
        kernels.summarise_into(logits, summaries)
        token_logits = logits.gather(1, tokens.clamp_min(0)[:, None])  # A row that has no token has the id -1.

        self._summaries = stream.fetch(summaries)  # [rows, 3] See `Kernels.summarise_into`.
        self._token_ids = stream.fetch(tokens)
        self._token_logits = stream.fetch(token_logits)  # [rows, 1]
        self._ranks = stream.fetch((logits >= token_logits).sum(dim=1, dtype=torch.int32))

        # How `topk` breaks ties depends on k. Each k gets a call of its own, so that no row depends on its neighbours.
        self._top_tokens: list[_TopTokens] = []
        for k in np.unique(num_top[num_top > 0]).tolist():
            rows = (num_top == k).nonzero()[0]
            row_logits = logits
            if len(rows) < len(logits):
                row_logits = logits[stream.upload(rows)]
            top = row_logits.topk(min(k, logits.shape[1]))
            self._top_tokens.append(_TopTokens(rows, stream.fetch(top.indices), stream.fetch(top.values)))

    def read(self) -> list[Logprob]:
        """Return each row's result. A row's likeliest tokens leave out the tokens that are impossible."""
        token_ids = self._token_ids.tolist()
        logprobs = _log_softmax(self._token_logits, self._summaries)[:, 0].tolist()
        ranks = self._ranks.tolist()
        results = []
        for token_id, logprob, rank in zip(token_ids, logprobs, ranks, strict=True):
            results.append(Logprob(token_id, logprob, {}, rank))

        for top in self._top_tokens:
            top_ids = top.token_ids.tolist()
            top_logprobs = _log_softmax(top.logits, self._summaries[top.rows]).tolist()
            for index, row in enumerate(top.rows.tolist()):
                _add_top_tokens(results[row], top_ids[index], top_logprobs[index])
        return results


def _log_softmax(logits: Array, summaries: Array) -> Array:
    """Turn some logits of each row into logprobs, in float64, given the summaries of the whole rows."""
    peaks = summaries[:, 0:1]
    log_totals = summaries[:, 1:2]
    return logits.astype(float) - peaks - log_totals


def _add_top_tokens(result: Logprob, token_ids: list[int], logprobs: list[float]) -> None:
    for token_id, logprob in zip(token_ids, logprobs, strict=True):
        if logprob != -math.inf:
            result.top[token_id] = logprob
    if result.token_id in result.top:
        result.rank = token_ids.index(result.token_id) + 1
