"""The seam between the router and length prediction.

A `Predictor` guesses an answer's length when its request arrives, and `online_predictor.py` has the default predictor.
Once the request runs, its replica sends better guesses. The rest of the router sees only `remaining_tokens`, which
weighs a request, and `queue_delay`, which orders the queue.
"""

import math
from typing import Protocol

from rayspec.protocol import EngineRequest
from rayspec.router.settings import Routing
from rayspec.scheduler.policy import OVERRUN, length_delay


class Predictor(Protocol):
    """Predicts the length of an answer from its request alone."""

    def predict(self, request: EngineRequest) -> float:
        """Predict the length of the answer, in tokens."""

    def observe(self, request: EngineRequest, cut: bool) -> None:
        """Learn from a finished request. If `cut`, its answer was truncated and would have been longer."""


def remaining_tokens(request: EngineRequest, predicted_length: float) -> float:
    """Return how many more tokens a request is expected to generate.

    An answer that nears or outruns its prediction is expected to go on for a share of its length so far.
    """
    num_generated = len(request.output)
    expected = max(predicted_length - num_generated, OVERRUN * num_generated, 1)
    return min(request.max_tokens - num_generated, expected)


def queue_delay(remaining: float, has_head_start: bool, routing: Routing) -> float:
    """Return the seconds by which a request moves back in the queue for having this many tokens to come."""
    if not routing.orders_by_length:
        return 0.0

    max_seconds = math.inf
    if has_head_start:
        max_seconds = routing.max_pause
    return length_delay(remaining, routing.ageing, max_seconds)
