"""Turns logits into tokens, in the same way for the drafter and the target."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rayspec.errors import RequestError
from rayspec.kernels.interface import Kernels
from rayspec.kernels.noise import noise_key
from rayspec.protocol import Array, PersistentBatch, SampleRows, Sampling, Vocabulary
from rayspec.sampling.grammar import Grammar
from rayspec.sampling.penalties import penalise
from rayspec.sampling.rules import CompiledRules, RuleCache

_MASK_SECONDS = 0.25  # of CPU time, for all the grammars' masks of one step; a usual mask takes under a millisecond


@dataclass(slots=True)
class HostRow:
    """A position whose sampling needs work on the host: a bias, a penalty or a mask."""

    sampling: Sampling
    position: int
    history: list[int]  # every earlier token, draft tokens included, if the sampling needs them
    rules: CompiledRules | None
    problem: str | None = None  # why its grammar allowed no token
    deferred: bool = False  # there was no time for its grammar's mask, so it must be sampled in a later step


class Sampler:
    def __init__(self, kernels: Kernels, vocabulary: Vocabulary) -> None:
        self.kernels = kernels
        self.rules = RuleCache(vocabulary)

    def sample(self, logits: Tensor, draws: Tensor) -> Tensor:
        """Sample each row's token, or -1 where none is allowed. The logits are overwritten with the noisy scores."""
        self.kernels.sample_into(logits, draws, tokens := draws.new_empty(len(logits)))
        return tokens

    def adjust(
        self, logits: Tensor, batch: PersistentBatch, rows: SampleRows, first: int = 0, unread: Tensor | None = None
    ) -> dict[int, HostRow]:
        """Apply bias, penalties and masks to the logits of `rows` from `first` on, and return the rows that have any.

        `unread` [len(logits), any] has further draft tokens before each row, or -1, that only the device knows.

        With `may_defer`, the masks have a time budget, and the quickest grammars go first. Rows that are left over
        allow no token. So a slow grammar slows its own requests, and changes no answer.
        """
        on_host = {}
        for index in (batch.needs_host[rows.slots[first : first + len(logits)]].nonzero()[0] + first).tolist():
            sampling = batch.rows[slot := rows.slots[index]].sampling
            history = batch.history(slot) + rows.drafted(index) if sampling.needs_history else []
            rules = self.rules.get(sampling.rules) if sampling.rules else None
            on_host[index] = HostRow(sampling, int(rows.positions[index]), history, rules)
            if rules and len(rules.biased):
                _add_bias(logits[index - first], rules)
        if penalised := [index for index, row in on_host.items() if row.sampling.penalised]:
            stream, indices = self.kernels.stream, np.array(penalised)
            drafted = stream.upload(_padded([rows.drafted(index) for index in penalised]))
            if unread is not None:
                drafted = torch.cat([drafted, unread[stream.upload(indices - first)]], 1)
            penalise(stream, logits, indices - first, batch, rows.slots[indices], drafted)
        spent = 0.0
        for index, row in sorted(on_host.items(), key=lambda each: _mask_seconds(each[1])):
            values, rules = logits[index - first], row.rules
            if rows.may_defer and rules and rules.grammar and spent > _MASK_SECONDS:
                row.deferred = True
                values.fill_(-math.inf)
                continue
            began = time.thread_time()
            for _, forbid in _masks(rules, row) if rules else ():
                forbid(values)
            if rules and rules.grammar:
                rules.grammar.note_seconds(seconds := time.thread_time() - began)
                spent += seconds
        return on_host

    def dead_end(self, place: HostRow, width: int) -> str | None:
        """Why the request's settings allow no token at this position. None if they allow one."""
        if place.problem or not place.rules:
            return place.problem
        row, applied = torch.zeros(width), []
        for name, forbid in _masks(place.rules, place):
            before = int(row.isfinite().sum())
            forbid(row)
            applied += [name] * (int(row.isfinite().sum()) < before)
            if not row.isfinite().any():
                generated = place.position - place.sampling.prompt_length
                left = f" that is left by {' and '.join(applied[:-1])}" if applied[:-1] else ""
                return f"{name}: after {generated} tokens of the answer, it forbids every token{left}. Loosen it."
        return None


def draws_at(batch: PersistentBatch, slots: Array, positions: Array) -> Array:
    """Pack the `Draw` of each of these requests' positions, as `Kernels.sample_into` takes them."""
    draws = np.zeros((len(slots), 5))
    draws[:, :4] = batch.truncation[slots]
    if draws[:, 0].any():
        draws.view(np.uint64)[:, 4] = noise_key(batch.seeds[slots], positions.astype(np.uint64))
    return draws.view(np.int64)


def _padded(runs: list[list[int]]) -> Array:
    longest = max(map(len, runs))
    return np.array([run + [-1] * (longest - len(run)) for run in runs], np.int64)


def _mask_seconds(row: HostRow) -> float:
    return row.rules.grammar.mean_seconds if row.rules and row.rules.grammar else 0.0


def _masks(rules: CompiledRules, place: HostRow) -> Iterator[tuple[str, Callable[[Tensor], object]]]:
    """Yield each setting that forbids tokens here, by name, with a function that applies it to a row of logits."""
    sampling = place.sampling
    if len(rules.allowed):
        yield "allowed_token_ids", lambda row: _keep_only(row, rules.allowed)
    if grammar := rules.grammar:
        yield "structured_outputs", lambda row: _follow(row, grammar, place)
    if endings := rules.bad_endings(place.history[sampling.prompt_length :]):
        yield "bad_words", lambda row: _forbid(row, torch.tensor(endings))
    if place.position - sampling.prompt_length < sampling.min_tokens:
        yield "min_tokens", lambda row: _hold_back(row, rules)


def _follow(row: Tensor, grammar: Grammar, place: HostRow) -> None:
    try:
        row.masked_fill_(_beside(row, grammar.forbidden(place.sampling, place.history, len(row))), -math.inf)
    except RequestError as error:
        place.problem = str(error)
        row.fill_(-math.inf)


def _hold_back(row: Tensor, rules: CompiledRules) -> None:
    """Forbid the stop tokens, unless a grammar has left nothing else: a complete structure outranks `min_tokens`."""
    rest = _forbid(row.clone(), rules.held_back)
    row.copy_(torch.where(rest.max() > -math.inf, rest, row) if rules.grammar else rest)


# A draft model's vocabulary can be the smaller one, so these pass over ids beyond the row.


def _add_bias(row: Tensor, rules: CompiledRules) -> None:
    known = rules.biased < len(row)
    row[_beside(row, rules.biased[known])] += _beside(row, rules.biases[known])


def _forbid(row: Tensor, tokens: Tensor) -> Tensor:
    return row.index_fill_(0, _beside(row, tokens[tokens < len(row)]), -math.inf)


def _keep_only(row: Tensor, allowed: Tensor) -> None:
    tokens = _beside(row, allowed[allowed < len(row)])
    kept = row[tokens]
    row.fill_(-math.inf)[tokens] = kept


def _beside(row: Tensor, values: Tensor) -> Tensor:
    return values.to(row.device, non_blocking=True)
