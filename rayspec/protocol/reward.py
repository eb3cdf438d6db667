"""The records of reward-guided decoding.

In this file, a step is a reasoning step: a piece of an answer that ends at a delimiter.
"""

from dataclasses import dataclass


@dataclass(slots=True, frozen=True)
class Guidance:
    """The settings that make a request reward-guided, and so lossy."""

    threshold: float  # A step of the draft model is kept if its reward is at least this.
    delimiter: str  # This text ends a step.
    longest_step: int  # A step ends after this many tokens, even without the delimiter.
    problem: str = ""  # The prompt without its chat template, which is what a reward model reads.


@dataclass(slots=True)
class StepToJudge:
    """A step of the draft model that the target judges. The step is kept whole if the target finds it likely enough."""

    tokens: list[int]  # The step's tokens, which follow the request's own tokens.
    threshold: float  # The least geometric mean of the tokens' probabilities at which the step is kept.


@dataclass(slots=True)
class RewardItem:
    """A step of the draft model that a reward model or a reward function scores."""

    sequence: str  # The id of the request that the step belongs to.
    problem: str  # The request's `Guidance.problem`.
    steps: list[str]  # The answer's steps so far, without their delimiters. The last step is the one to score.


@dataclass(slots=True)
class Score:
    """The result of scoring one `RewardItem`."""

    reward: float = 0.0  # The number to compare with `Guidance.threshold`.
    error: str | None = None  # Why the step could not be scored. An error ends the request.
