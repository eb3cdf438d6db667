"""Profiles: what each model's passes cost on one machine, and how the draft tokens fare."""

import dataclasses
import statistics
from pathlib import Path
from random import Random
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat, ValidationError

from rayspec.config.validation import Strict, explain
from rayspec.errors import ConfigError
from rayspec.files.access import open_text
from rayspec.models.specs.plan import ModelPlan
from rayspec.planning.roofline import first_estimate
from rayspec.protocol import CONFIDENCE_BINS, Array, PassCost, confidence_bins
from rayspec.scheduler.timeline import Interval
from rayspec.speculation.control.costs import CostLearner

PROFILE_FORMAT = "rayspec-profile"

_FIT_STEPS = 40_000
_Share = Annotated[float, Field(ge=0, le=1)]
_ByBin = Annotated[list[_Share], Field(min_length=len(CONFIDENCE_BINS), max_length=len(CONFIDENCE_BINS))]


class Costs(Strict):
    """A `PassCost` as a profile file stores it."""

    floor: PositiveFloat
    row: PositiveFloat
    context_token: NonNegativeFloat
    head_share: _Share
    overhead: NonNegativeFloat

    @classmethod
    def of(cls, cost: PassCost) -> "Costs":
        return cls(**dataclasses.asdict(cost))

    def pass_cost(self) -> PassCost:
        return PassCost(**self.model_dump())


class DraftRates(Strict):
    """By confidence bin, the share of the draft tokens and how often they are accepted."""

    shares: _ByBin
    acceptance: _ByBin

    @classmethod
    def of(cls, trials: Array, accepted: Array) -> "DraftRates":
        return cls(shares=(trials / trials.sum()).tolist(), acceptance=(accepted / np.maximum(1, trials)).tolist())

    @classmethod
    def assumed(cls, acceptance: float) -> "DraftRates":
        """Make the rates of a calibrated drafter whose confidence follows a beta distribution with this mean."""
        random = np.random.default_rng(0)
        confidences = random.beta(2 * acceptance, 2 * (1 - acceptance), 50_000)
        bins = confidence_bins(confidences)
        accepted = random.random(len(confidences)) < confidences
        return cls.of(*(np.bincount(some, minlength=len(CONFIDENCE_BINS)) for some in (bins, bins[accepted])))


class Profile(Strict):
    format: Literal["rayspec-profile"] = "rayspec-profile"
    version: Literal[1] = 1
    source: str  # This says what was measured or assumed.
    on_cpu: bool
    ranks: Annotated[int, Field(ge=1)]
    dedicated: bool
    target: Costs
    draft: Costs | None
    guesses: DraftRates | None


def fit_profile(
    timeline: list[Interval], target: ModelPlan, draft: ModelPlan | None, dedicated: bool, machine: str
) -> Profile:
    counts = [(each.trials, each.accepted) for each in timeline if any(each.trials)]
    drafting = [each for each in timeline if each.actor == "drafter"]
    return Profile(
        source=f"{' with '.join(plan.spec.source for plan in (target, draft) if plan)}, measured on {machine}",
        on_cpu=target.device == "cpu",
        ranks=target.ranks,
        dedicated=dedicated,
        target=_fit([each for each in timeline if each.actor == "target"], target),
        draft=_fit(drafting, draft) if draft and counts else None,
        guesses=DraftRates.of(*np.sum(counts, axis=0)) if counts else None,
    )


def read_profile(path: Path) -> Profile:
    advice = "Write one with `rayspec bench --profile`."
    try:
        with path.open("rb") as file:
            return Profile.model_validate_json(open_text(file).read())
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"Cannot read the profile {path}: {error}. {advice}") from None
    except ValidationError as error:
        raise ConfigError(
            f"{path} is not a profile that this rayspec reads. {explain(error, Profile)} {advice}"
        ) from None


def _fit(steps: list[Interval], plan: ModelPlan) -> Costs:
    """Fit a model's costs to its steps.

    Steps are drawn in proportion to their time, so that a few long prompts count as much as they cost.
    """
    learner = CostLearner(first_estimate(plan), memory=200)
    for step in Random(0).choices(steps, [step.seconds for step in steps], k=_FIT_STEPS):
        learner.observe(step.shapes, step.seconds)
    learner.cost.overhead = statistics.mean([step.overhead for step in steps if step.overhead is not None] or [0])
    return Costs.of(learner.cost)
