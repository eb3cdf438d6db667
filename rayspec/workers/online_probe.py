"""Predicts how many tokens are still to come from the target's hidden state, and learns that while it serves."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import fields

import numpy as np

from rayspec.protocol import Array, NewRequest, PersistentBatch
from rayspec.workers.target import Advance

STRIDE = 16  # tokens between two predictions for one request

_WIDTH = 512  # a wider state is folded to this
_RIDGE = 0.1
_FIRST_WEIGHT = 12.0  # of an answer's first state, against 1 for each later one
_SPARSENESS = 16  # after n tokens of an answer, the states that are kept lie at least n over this apart
_FOLLOWED = 32  # answers at a time, which bounds the time and the memory for learning
_ANSWERS_A_FIT = 8  # learnt from between two solutions of the regression
_LEAST_ANSWERS = 16  # whole answers, before it predicts
_MEMORY = 2000  # answers
_PRIOR = 4.5  # log(1 + tokens to come)
_MAX_CALLERS = 64  # A probe takes up to 1 MB. The least recently used is dropped first.


class OnlineProbe:
    """Ridge regression of the log of the tokens to come, on the hidden state and the tokens so far."""

    def __init__(self, hidden_size: int) -> None:
        self.hidden_size = hidden_size
        self._width = min(hidden_size, _WIDTH)
        self._signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), hidden_size)
        size = self._width + 3
        self._gram, self._moments = np.zeros((size, size), np.float32), np.zeros(size, np.float32)
        self._weights = np.zeros(size, np.float32)
        self._answers = self._whole_answers = 0
        self._followed: dict[
            int, tuple[NewRequest, list[tuple[Array, int]]]
        ] = {}  # by slot: features and tokens so far

    def step(self, batch: PersistentBatch, advance: Advance, states: Callable[[Array], Array]) -> Array | None:
        """Learn from the answers that have ended, and predict for those that are due. The others get NaN.

        `states` gives the hidden states of some rows of the last pass.
        """
        generated = advance.generated
        remaining = None
        if len(due := _is_due(advance).nonzero()[0]):
            features = self.features(states(advance.rows[due]), generated[due])
            for index, row in zip(due.tolist(), features, strict=True):
                self._follow(batch, int(advance.slots[index]), row, int(generated[index]))
            if self._whole_answers >= _LEAST_ANSWERS:
                remaining = np.full(len(generated), np.nan)
                remaining[due] = self.predict(features)
        for index in advance.ended.nonzero()[0].tolist():
            owner, seen = self._followed.pop(slot := int(advance.slots[index]), (None, []))
            if owner is batch.rows[slot]:
                rows, counts = (np.array(each) for each in zip(*seen, strict=True))
                self.learn(rows, counts, int(generated[index]), cut=not advance.stopped[index])
        return remaining

    def features(self, states: Array, generated: Array) -> Array:
        signed = np.where(np.isfinite(states), states, 0) * self._signs
        folded = signed[:, : self._width]
        for first in range(self._width, signed.shape[1], self._width):
            part = signed[:, first : first + self._width]
            folded[:, : part.shape[1]] += part
        folded /= np.linalg.norm(folded, axis=1, keepdims=True) + 1e-6
        progress = np.ones(len(states)), np.log1p(generated) - 3, generated == 1
        return np.column_stack([folded, *progress]).astype(np.float32)

    def predict(self, features: Array) -> Array:
        return np.expm1(np.clip(features @ self._weights + _PRIOR, 0, 14))

    def learn(self, features: Array, generated: Array, length: int, cut: bool) -> None:
        """Learn from some states of one answer. If it was `cut` off, its length is only a lower bound."""
        wanted, predicted = np.log1p(length - generated) - _PRIOR, features @ self._weights
        if cut and (wanted <= predicted).all():
            return
        wanted = np.maximum(wanted, predicted) if cut else wanted
        weighted = features.T * np.where(generated == 1, _FIRST_WEIGHT, 1).astype(np.float32)
        self._gram += weighted @ features
        self._moments += weighted @ wanted
        self._answers, self._whole_answers = self._answers + 1, self._whole_answers + (not cut)
        if self._answers % _ANSWERS_A_FIT == 0:
            ridge = _RIDGE * np.eye(len(self._gram), dtype=np.float32)
            self._weights = np.linalg.solve(self._gram + ridge, self._moments)
            for sums in self._gram, self._moments:
                sums *= 1 - _ANSWERS_A_FIT / _MEMORY

    def _follow(self, batch: PersistentBatch, slot: int, features: Array, generated: int) -> None:
        """Keep a state to learn from. Answers are chosen as they begin, so that their length has no part in that."""
        owner, seen = self._followed.get(slot, (None, []))
        if owner is not batch.rows[slot]:
            if generated >= 2 * STRIDE:
                return
            self._followed = {each: kept for each, kept in self._followed.items() if batch.rows.get(each) is kept[0]}
            if len(self._followed) >= _FOLLOWED:
                return
            self._followed[slot] = batch.rows[slot], (seen := [])
        if not seen or generated - seen[-1][1] >= generated // _SPARSENESS:
            seen.append((features.copy(), generated))


class CallerProbes:
    """Keeps a probe for each caller, so that no caller's text shapes the predictions for another."""

    def __init__(self, owners_probe: OnlineProbe) -> None:
        self._hidden_size = owners_probe.hidden_size
        self._probes = OrderedDict({"": owners_probe})

    def step(self, batch: PersistentBatch, advance: Advance, states: Callable[[Array], Array]) -> Array | None:
        """Do `OnlineProbe.step` for each caller's requests."""
        by_caller = defaultdict(list)
        for index in (_is_due(advance) | advance.ended).nonzero()[0].tolist():
            by_caller[batch.rows[int(advance.slots[index])].caller].append(index)
        remaining = None
        for caller, indices in by_caller.items():
            own = Advance(*(getattr(advance, column.name)[indices] for column in fields(Advance)))
            predicted = self._probe_of(caller).step(batch, own, states)
            if predicted is not None:
                if remaining is None:
                    remaining = np.full(len(advance.slots), np.nan)
                remaining[indices] = predicted
        return remaining

    def _probe_of(self, caller: str) -> OnlineProbe:
        if caller not in self._probes:
            self._probes[caller] = OnlineProbe(self._hidden_size)
        self._probes.move_to_end(caller)
        if len(self._probes) > _MAX_CALLERS:
            self._probes.popitem(last=False)
        return self._probes[caller]


def _is_due(advance: Advance) -> Array:
    """Whether each request has its first token in this step, or has passed a multiple of `STRIDE` tokens."""
    before = advance.generated - advance.new
    return (before == 0) | (advance.generated // STRIDE > before // STRIDE)
