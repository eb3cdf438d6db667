"""Where draft tokens are accepted.

The target samples after every token of a draft as it would have alone. Under the exact rule, a draft token is
accepted if it equals the sample after its parent, and its parent was accepted. So the answer is the target's own.
"""

import math
import statistics

import numpy as np

from rayspec.protocol import Array, Logprob, StepToJudge


def accept(reached: Array, places: Array) -> Array:
    """Return the rows whose samples are the target's next tokens, request by request and in order.

    `reached` is from `reached_rows`. `places` gives the rows of one request and depth the same number. Only the first
    of those is returned, since several are reached if a proposer has given a parent the same child twice.
    """
    rows = reached.nonzero()[0]
    return rows[np.unique(places[rows], return_index=True)[1]]


def is_likely_enough(step: StepToJudge, logprobs: list[Logprob]) -> bool:
    """The lossy rule of reward-guided decoding, when the reward is the target's geometric mean probability."""
    return math.exp(statistics.fmean(each.logprob for each in logprobs)) >= step.threshold
