"""Predicts how many tokens are still to come from the target's hidden state, and learns to do that while it serves."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from rayspec.protocol import Array, NewRequest, PersistentBatch
from rayspec.workers.target import Advance

# Given some rows of the last pass, this returns their hidden states [rows, hidden].
StateReader = Callable[[Array], Array]

# A request gets a prediction with its first token, and then each time that it passes a multiple of this many tokens.
STRIDE = 16

# A hidden state that is wider than this is folded to this width.
_MAX_WIDTH = 512
# Besides the hidden state, the features are a constant, the log of the answer's length, and whether that length is 1.
_NUM_EXTRA_FEATURES = 3

# The regression's target is log(1 + tokens to come), less this prior. A prediction of that log is capped.
_PRIOR = 4.5
_MAX_LOG_REMAINING = 14
# The strength of the regression's L2 penalty.
_RIDGE = 0.1
# The weight of an answer's first state in the regression. Each later state has the weight 1.
_FIRST_STATE_WEIGHT = 12.0
# The regression is solved again each time that it has learned from this many more answers.
_ANSWERS_PER_FIT = 8
# An answer's weight in the regression decays over about this many later answers.
_MEMORY_ANSWERS = 2000
# A probe predicts nothing until it has learned from this many answers that reached a stop token.
_MIN_WHOLE_ANSWERS = 16

# A probe collects states from at most this many answers at a time, which bounds its time and its memory.
_MAX_TRACKED_ANSWERS = 32
# After n tokens of an answer, the states that are collected lie at least n // this number of tokens apart.
_SPACING_DIVISOR = 16

# At most this many callers have a probe, since a probe takes up to 1 MB. The least recently used is dropped first.
_MAX_CALLERS = 64


@dataclass(slots=True)
class _TrackedAnswer:
    """The states of an unfinished answer. The probe learns from them once the answer's length is known."""

    request: NewRequest  # A slot is reused, so this tells whether the slot still has the same request.
    features: list[Array] = field(default_factory=list)  # The features of each collected state.
    num_generated: list[int] = field(default_factory=list)  # The answer's length at each collected state.


class OnlineProbe:
    """A ridge regression of the log of the tokens to come, on the hidden state and on the answer's length so far."""

    def __init__(self, hidden_size: int) -> None:
        self.hidden_size = hidden_size
        self._width = min(hidden_size, _MAX_WIDTH)
        self._signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), hidden_size)

        # The normal equations are (gram + ridge) @ weights = moments.
        num_features = self._width + _NUM_EXTRA_FEATURES
        self._gram = np.zeros((num_features, num_features), np.float32)
        self._moments = np.zeros(num_features, np.float32)
        self._weights = np.zeros(num_features, np.float32)

        self._num_answers = 0
        self._num_whole_answers = 0
        self._tracked: dict[int, _TrackedAnswer] = {}  # The keys are slots.

    def step(self, batch: PersistentBatch, advance: Advance, read_states: StateReader) -> Array | None:
        """Predict for the requests that are due, and learn from the answers that have ended.

        The other requests get NaN. The result is None if no request gets a prediction.
        """
        remaining = None
        due = _is_due(advance).nonzero()[0]
        if len(due):
            features = self.features(read_states(advance.pass_rows[due]), advance.num_generated[due])
            for index, state_features in zip(due.tolist(), features, strict=True):
                self._collect(batch, int(advance.slots[index]), state_features, int(advance.num_generated[index]))
            if self._num_whole_answers >= _MIN_WHOLE_ANSWERS:
                remaining = np.full(len(advance.slots), np.nan)
                remaining[due] = self.predict(features)

        for index in advance.ended.nonzero()[0].tolist():
            slot = int(advance.slots[index])
            answer = self._tracked.pop(slot, None)
            if answer is not None and answer.request is batch.rows[slot]:
                self.learn(
                    features=np.array(answer.features),
                    generated=np.array(answer.num_generated),
                    length=int(advance.num_generated[index]),
                    cut=not advance.stopped[index],
                )
        return remaining

    def features(self, states: Array, generated: Array) -> Array:
        """Make the features of hidden states [rows, hidden], at which the answers had `generated` [rows] tokens."""
        finite_states = np.where(np.isfinite(states), states, 0)

        # Fold a wide state by adding up its pieces. With random signs, that is a random projection.
        signed = finite_states * self._signs
        folded = signed[:, : self._width]
        for start in range(self._width, signed.shape[1], self._width):
            piece = signed[:, start : start + self._width]
            folded[:, : piece.shape[1]] += piece
        folded /= np.linalg.norm(folded, axis=1, keepdims=True) + 1e-6

        constant = np.ones(len(states))
        log_length = np.log1p(generated) - 3
        is_first_token = generated == 1
        return np.column_stack([folded, constant, log_length, is_first_token]).astype(np.float32)

    def predict(self, features: Array) -> Array:
        """Predict the number of tokens to come after each row of `features`."""
        log_remaining = features @ self._weights + _PRIOR
        return np.expm1(np.clip(log_remaining, 0, _MAX_LOG_REMAINING))

    def learn(self, features: Array, generated: Array, length: int, cut: bool) -> None:
        """Learn from some states of one answer. If the answer was `cut` off, its `length` is only a lower bound."""
        targets = np.log1p(length - generated) - _PRIOR
        if cut:
            # A lower bound corrects only the predictions that fall short of it.
            predictions = features @ self._weights
            if (targets <= predictions).all():
                return
            targets = np.maximum(targets, predictions)

        state_weights = np.where(generated == 1, _FIRST_STATE_WEIGHT, 1).astype(np.float32)
        weighted_features = features.T * state_weights
        self._gram += weighted_features @ features
        self._moments += weighted_features @ targets

        self._num_answers += 1
        if not cut:
            self._num_whole_answers += 1
        if self._num_answers % _ANSWERS_PER_FIT == 0:
            self._fit()

    def _fit(self) -> None:
        """Solve the regression, and then let the answers so far count a little less."""
        ridge = _RIDGE * np.eye(len(self._gram), dtype=np.float32)
        self._weights = np.linalg.solve(self._gram + ridge, self._moments)

        decay = 1 - _ANSWERS_PER_FIT / _MEMORY_ANSWERS
        self._gram *= decay
        self._moments *= decay

    def _collect(self, batch: PersistentBatch, slot: int, features: Array, num_generated: int) -> None:
        """Keep a state to learn from, if its answer is tracked and the previous state is far enough back."""
        answer = self._tracked.get(slot)
        if answer is None or answer.request is not batch.rows[slot]:
            answer = self._start_tracking(batch, slot, num_generated)
        if answer is None:
            return

        min_spacing = num_generated // _SPACING_DIVISOR
        if answer.num_generated and num_generated - answer.num_generated[-1] < min_spacing:
            return
        answer.features.append(features.copy())
        answer.num_generated.append(num_generated)

    def _start_tracking(self, batch: PersistentBatch, slot: int, num_generated: int) -> _TrackedAnswer | None:
        """Track the slot's answer if there is room. Only a new answer is taken, or long answers would be favoured."""
        if num_generated >= 2 * STRIDE:
            return None

        for tracked_slot, answer in list(self._tracked.items()):
            has_left_batch = batch.rows.get(tracked_slot) is not answer.request
            if has_left_batch:
                del self._tracked[tracked_slot]
        if len(self._tracked) >= _MAX_TRACKED_ANSWERS:
            return None

        self._tracked[slot] = _TrackedAnswer(batch.rows[slot])
        return self._tracked[slot]


class CallerProbes:
    """Keeps a probe for each caller, so that no caller's text shapes the predictions for another caller."""

    def __init__(self, owners_probe: OnlineProbe) -> None:
        """The engine's owner, which is the caller with the empty name, gets `owners_probe`."""
        self._hidden_size = owners_probe.hidden_size
        self._probes = OrderedDict({"": owners_probe})  # The least recently used probe is first.

    def step(self, batch: PersistentBatch, advance: Advance, read_states: StateReader) -> Array | None:
        """Do `OnlineProbe.step` for each caller's requests, with that caller's probe."""
        indices_by_caller = defaultdict(list)
        needs_probe = _is_due(advance) | advance.ended
        for index in needs_probe.nonzero()[0].tolist():
            request = batch.rows[int(advance.slots[index])]
            indices_by_caller[request.caller].append(index)

        remaining = None
        for caller, indices in indices_by_caller.items():
            predictions = self._probe_of(caller).step(batch, advance.take(indices), read_states)
            if predictions is None:
                continue
            if remaining is None:
                remaining = np.full(len(advance.slots), np.nan)
            remaining[indices] = predictions
        return remaining

    def _probe_of(self, caller: str) -> OnlineProbe:
        if caller not in self._probes:
            self._probes[caller] = OnlineProbe(self._hidden_size)
        self._probes.move_to_end(caller)
        if len(self._probes) > _MAX_CALLERS:
            self._probes.popitem(last=False)
        return self._probes[caller]


def _is_due(advance: Advance) -> Array:
    """Return whether each request got its first token in this round, or passed a multiple of `STRIDE` tokens."""
    num_before = advance.num_generated - advance.num_new
    passed_a_stride = advance.num_generated // STRIDE > num_before // STRIDE
    return (num_before == 0) | passed_a_stride
