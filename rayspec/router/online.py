"""A length predictor that learns from finished requests."""

import math
from collections import OrderedDict

from rayspec.protocol import EngineRequest

_BUCKETS = 1 << 16
_ENDS = 128  # tokens read at each end of a prompt
_RATE = 0.2
_FIRST_SQUARE = 0.1
_MAX_WEIGHTS = 4 * _BUCKETS  # of all callers together


class OnlinePredictor:
    """Keeps a regression for each caller, since a prediction would show which tokens the others' prompts had.

    When the regressions have too many weights, those that learnt longest ago are forgotten.
    """

    def __init__(self) -> None:
        self._regressions: OrderedDict[str, _Regression] = OrderedDict()
        self.num_weights = 0

    def predict(self, request: EngineRequest) -> float:
        regression = self._regressions.get(request.caller) or _Regression()
        return math.exp(min(14.0, regression.estimate(_features(request.prompt))))

    def observe(self, request: EngineRequest, cut: bool) -> None:
        regression = self._regressions.pop(request.caller, None) or _Regression()
        self.num_weights -= len(regression.weights)
        regression.learn(_features(request.prompt), math.log(max(1, len(request.output))), cut)
        self.num_weights += len(regression.weights)
        if regression.weights:
            self._regressions[request.caller] = regression
        while self.num_weights > _MAX_WEIGHTS:
            _, oldest = self._regressions.popitem(last=False)
            self.num_weights -= len(oldest.weights)


class _Regression:
    """Linear regression of the log length on which tokens a prompt has, by AdaGrad. It starts as a running mean."""

    def __init__(self) -> None:
        self.weights: dict[int, float] = {}
        self._squares: dict[int, float] = {}
        self._mean = math.log(128)
        self._count = 1

    def estimate(self, features: set[int]) -> float:
        total = sum(self.weights.get(each, 0.0) for each in features)
        return self._mean + total / math.sqrt(len(features))

    def learn(self, features: set[int], log_length: float, cut: bool) -> None:
        error = log_length - self.estimate(features)
        if cut and error < 0:
            return
        self._count = min(self._count + 1, 1000)
        self._mean += error / self._count
        gradient = error / math.sqrt(len(features))
        for each in features:
            square = self._squares.get(each, _FIRST_SQUARE) + gradient**2
            self._squares[each] = square
            self.weights[each] = self.weights.get(each, 0.0) + _RATE * gradient / math.sqrt(square)


def _features(prompt: list[int]) -> set[int]:
    size = -1 - int(3 * math.log2(len(prompt)))
    return {token % _BUCKETS for token in (*prompt[:_ENDS], *prompt[-_ENDS:], size)}
