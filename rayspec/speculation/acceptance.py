"""The rules by which draft tokens are accepted.

The target samples after every token of a draft as it would have sampled alone. Under the exact rule, a draft token is
accepted if it equals the sample after its parent, and its parent was accepted. So the answer is the target's own.
"""

import math
import statistics

import numpy as np

from rayspec.protocol import Array, Logprob, StepToJudge


def accept(reached: Array, places: Array) -> Array:
    """Return the rows whose samples are the target's next tokens, request by request and in order.

    `reached` is the mask from `reached_rows`. `places` has the same number for all the rows of one request and depth.
    Several rows of one place are reached if a proposer has given a parent the same child twice, so only the first
    reached row of each place is returned.
    """
    rows = reached.nonzero()[0]
    _, first_of_each_place = np.unique(places[rows], return_index=True)
    return rows[first_of_each_place]


def is_likely_enough(step: StepToJudge, logprobs: list[Logprob]) -> bool:
    """Apply the lossy rule of reward-guided decoding, when the reward is the target's geometric mean probability."""
    mean_logprob = statistics.fmean(token.logprob for token in logprobs)
    return math.exp(mean_logprob) >= step.threshold
