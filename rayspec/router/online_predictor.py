"""The router's default length predictor, which learns from the prompts and answers of finished requests."""

import math
from collections import OrderedDict

from rayspec.protocol import EngineRequest

_NUM_FEATURES = 1 << 16
_TOKENS_AT_EACH_END = 128  # Only this many tokens at the start and at the end of a prompt are read.
_SIZE_CLASSES_PER_DOUBLING = 3
_MAX_WEIGHTS = 4 * _NUM_FEATURES  # This limit is for all callers together.

_PRIOR_LENGTH = 128
_MAX_LOG_LENGTH = 14.0
_MEAN_MEMORY = 1000  # The mean log length is an average over about this many answers.
_LEARNING_RATE = 0.2
_INITIAL_SQUARED_GRADIENT = 0.1


class OnlinePredictor:
    """Keeps a regression for each caller, since a shared regression would reveal the tokens of other callers' prompts.

    When the regressions have too many weights, the regressions that learnt longest ago are forgotten.
    """

    def __init__(self) -> None:
        self._regressions: OrderedDict[str, _Regression] = OrderedDict()
        self.num_weights = 0

    def predict(self, request: EngineRequest) -> float:
        regression = self._regressions.get(request.caller)
        if regression is None:
            regression = _Regression()

        log_length = regression.estimate(_features(request.prompt))
        return math.exp(min(_MAX_LOG_LENGTH, log_length))

    def observe(self, request: EngineRequest, cut: bool) -> None:
        regression = self._regressions.pop(request.caller, None)
        if regression is None:
            regression = _Regression()

        num_weights_before = len(regression.weights)
        log_length = math.log(max(1, len(request.output)))
        regression.learn(_features(request.prompt), log_length, cut)
        self.num_weights += len(regression.weights) - num_weights_before
        if regression.weights:
            self._regressions[request.caller] = regression

        while self.num_weights > _MAX_WEIGHTS:
            _, oldest = self._regressions.popitem(last=False)
            self.num_weights -= len(oldest.weights)


class _Regression:
    """Linear regression of the log length on which tokens a prompt has, by AdaGrad. It starts as a running mean."""

    def __init__(self) -> None:
        self.weights: dict[int, float] = {}
        self._squared_gradients: dict[int, float] = {}
        self._mean = math.log(_PRIOR_LENGTH)
        self._num_answers = 1

    def estimate(self, features: set[int]) -> float:
        """Return the expected log length of the answer to a prompt with these features."""
        total = sum(self.weights.get(feature, 0.0) for feature in features)
        return self._mean + total / math.sqrt(len(features))

    def learn(self, features: set[int], log_length: float, cut: bool) -> None:
        error = log_length - self.estimate(features)
        if cut and error < 0:
            return  # A truncated answer cannot show that the estimate was too long.

        self._num_answers = min(self._num_answers + 1, _MEAN_MEMORY)
        self._mean += error / self._num_answers

        gradient = error / math.sqrt(len(features))
        for feature in features:
            squared_gradients = self._squared_gradients.get(feature, _INITIAL_SQUARED_GRADIENT) + gradient**2
            self._squared_gradients[feature] = squared_gradients
            change = _LEARNING_RATE * gradient / math.sqrt(squared_gradients)
            self.weights[feature] = self.weights.get(feature, 0.0) + change


def _features(prompt: list[int]) -> set[int]:
    """Return the indices of a prompt's features: the tokens at its two ends, and a made-up token for its size."""
    size_class = int(_SIZE_CLASSES_PER_DOUBLING * math.log2(len(prompt)))
    size_token = -1 - size_class
    tokens = (*prompt[:_TOKENS_AT_EACH_END], *prompt[-_TOKENS_AT_EACH_END:], size_token)
    return {token % _NUM_FEATURES for token in tokens}
