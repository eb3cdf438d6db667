"""Plans each round's speculation from what it has measured. The executor carries the plan out."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rayspec.protocol import FIRST_LOOKUP, Array, DraftBudget, PassCost, StepOutput, Timing
from rayspec.speculation.control.costs import CostLearner
from rayspec.speculation.control.feedback import Feedback
from rayspec.speculation.control.forecast import Forecast, Rounds
from rayspec.speculation.control.lookup_probes import LookupProbes
from rayspec.speculation.control.policies import POLICIES
from rayspec.speculation.control.policies.policy import Progress, Speculation
from rayspec.speculation.control.rates import AcceptanceRates

OFF_REASONS = ("disabled", "drafter_down", "cost", "acceptance", "no_match")

_REPLAN_STEPS = 4
_SHARING_MEMORY = 16  # draft steps
_FAIR_ACCEPTANCE = 0.5  # if tokens this good are not worth drafting, their cost is the reason
_SURPRISE = 0.8  # a probe that takes under this share of its predicted time is followed by another soon
_STAYING = 0.07  # the current mode's bonus: a change empties the pipeline, or lets the draft model fall behind
_PRICING_GAIN = 0.15  # what drafting only where it pays gains over a constant length; found with the simulator
_STRONG_MATCH = 0.8  # under a fixed policy, the acceptance at which a lookup is used before the draft model


@dataclass(slots=True, frozen=True)
class Plan:
    rounds: Rounds
    forecast: Forecast
    budget: DraftBudget
    looks_up: bool  # a lookup could be worth its price


class SpeculationController:
    """Learns the models' costs and the acceptance rates from each step, and turns them into a `Plan`."""

    def __init__(
        self,
        settings: Speculation,
        target: PassCost,
        draft: PassCost | None,
        overlaps: Sequence[str],
        max_prefill: int,
        tries_trees: bool = False,
        block: int = 0,
    ) -> None:
        """Start from first estimates of the models' costs. `overlaps` are the modes that the executor offers."""
        self._tries_trees, self._block = tries_trees, block  # see `Rounds.block`
        self.rates = AcceptanceRates()
        self.drafter_up = draft is not None
        self.drafter_late = False  # rounds go on without it until its step is back
        self.max_prefill = max_prefill
        self._target = CostLearner(target)
        self._draft = CostLearner(draft) if draft else None
        self._draft_cost = draft and dataclasses.replace(draft)  # with other replicas' rows in its passes
        self._sharing = 1.0  # the rows of a draft pass for each of this replica's
        self._overlaps = overlaps
        self._has_callers = False
        self.tune(settings)

    def tune(self, settings: Speculation) -> None:
        self.settings = settings
        self.policy = POLICIES[settings.policy](settings)
        self._plan: Plan | None = None
        self._feedback = Feedback()
        self._steps_since_plan = 0
        self._probes = LookupProbes()
        self._lookup: str | None = None  # see `StepOutput.lookup`

    def keep_callers_apart(self) -> None:
        """From now on, let a policy that does not price its drafts choose among them by the prior acceptance rates.

        The learnt rates come from all callers' text. Under such a policy, a request's counts depend on no other caller.
        """
        if not self._has_callers:
            self._has_callers = True
            self._plan = None

    @property
    def can_draft(self) -> bool:
        return self.drafter_up and not self.drafter_late

    @property
    def off_reason(self) -> str | None:
        """Why nothing is being drafted, as one of `OFF_REASONS`. None if something is."""
        if not (self.policy.longest and (self._draft or self.settings.lookups)):
            return "disabled"
        if self._draft and not self.drafter_up:
            return "drafter_down"
        if self._plan is None or self._plan.forecast.length or self._lookup == "used":
            return None
        if self._draft:
            return "cost" if self.rates.mean >= _FAIR_ACCEPTANCE else "acceptance"
        if self._lookup == "no_match":
            return "no_match"
        return "cost" if self._plan.budget.row_price >= _FAIR_ACCEPTANCE else "acceptance"

    def plan(self, decoding: Progress) -> Plan:
        """Choose the overlap mode and the typical draft length with the most tokens a second."""
        count, plan = max(1, len(decoding.num_tokens)), self._plan
        draft = self._draft_cost if self.can_draft else None
        fresh = self._steps_since_plan < _REPLAN_STEPS
        if plan and fresh and plan.rounds.draft is draft and abs(plan.rounds.requests - count) <= count // 32:
            return plan
        context = int(decoding.num_tokens.sum()) / count
        rounds = Rounds(
            self._target.cost,
            draft,
            self.rates,
            count,
            context,
            _PRICING_GAIN * self.policy.priced,
            self.policy.largest_tree,
            self._block,
        )
        best = self._best_forecast(rounds, decoding)
        budget = self._budget(rounds, best)
        looks_up = bool((budget.row_price <= self.rates.chances[FIRST_LOOKUP:][: len(budget.lookups)]).any())
        self._plan, self._steps_since_plan = Plan(rounds, best, budget, looks_up), 0
        return self._plan

    def draft_lengths(self, requests: Progress, plan: Plan) -> Array:
        """The most tokens that the draft model is to draft for each request in this round."""
        if plan.rounds.draft is None or not len(requests.num_tokens):
            return np.zeros_like(requests.num_tokens)
        return self.policy.draft_lengths(requests, plan.rounds, plan.forecast)

    def lookups(self, requests: Progress, plan: Plan) -> tuple[Array, DraftBudget]:
        """The most tokens that a lookup may give each request in this round, and the round's budget."""
        budget = plan.budget
        if requests.has_prediction.any():
            budget = dataclasses.replace(budget, lookups=[*budget.lookups, "prediction"])
        probe = bool(budget.lookups) and self._probes.take()
        lengths = self.policy.limits(requests) * (requests.has_prediction | (plan.looks_up or probe))
        return lengths, dataclasses.replace(budget, probe=True) if probe else budget

    def observe_draft(self, timing: Timing, overhead: float | None, share: float = 1.0) -> None:
        """Learn the draft model's cost from one of its steps.

        `overhead` is the round trip's time beyond the work itself, or None if the step was queued. `share` is the
        part of the rows that counts as this replica's. Others are taken to draft as it does, so their rows grow with
        its own.
        """
        if self._draft and self._draft_cost and timing.shapes:
            self._draft.observe(timing.shapes, timing.seconds)
            if overhead is not None:
                self._draft.observe_overhead(overhead)
            self._sharing += (1 / share - self._sharing) / _SHARING_MEMORY
            alone, cost = self._draft.cost, self._draft_cost
            cost.floor, cost.overhead = alone.floor, alone.overhead
            cost.row, cost.context_token = self._sharing * alone.row, self._sharing * alone.context_token

    def observe_step(self, plan: Plan, output: StepOutput, only_decoding: bool, overhead: float, now: float) -> None:
        """Learn from a step of the target. `overhead` is the time for which it left the worker idle."""
        self._steps_since_plan += 1
        self._feedback.observe(plan.forecast, len(output.token_ids) if only_decoding else None, now)
        if output.lookup or (plan.budget.lookups and only_decoding):
            self._observe_lookup(plan, output)
        if output.acceptance_stats:
            self.rates.observe(output.acceptance_stats)
            if only_decoding and not plan.forecast.length and output.lookup != "used":
                self._observe_probe(output)
        self._target.observe(output.timing.shapes, output.timing.seconds)
        self._target.observe_overhead(overhead)

    def observe_other_work(self) -> None:
        """Note that this round's time includes a step that no forecast covers."""
        self._feedback.skip_round()

    def _best_forecast(self, rounds: Rounds, decoding: Progress) -> Forecast:
        modes = [self.settings.overlap] if self.settings.overlap != "auto" else self._overlaps
        forecasts = [
            rounds.forecast(mode if length and mode in self._overlaps else "none", length, tree)
            for mode in modes
            for length in (self.policy.lengths() if rounds.draft else [0])
            for tree in (self._tree_options(mode) if length else [False])
        ]
        may_draft_ahead = "ahead" in modes and "ahead" in self._overlaps and False in self._tree_options("ahead")
        if rounds.draft and self.policy.priced and may_draft_ahead:
            forecasts += [rounds.without_waiting(length) for length in self.policy.lengths() if length]
        current = self._plan.forecast if self._plan else None
        catching_up = 0.0  # the draft model's, in seconds for each token to come
        if rounds.draft and current and not current.length:
            # Only the lag that grew while drafting was off counts: a new prompt is prefilled in any case.
            lag = int(np.minimum(decoding.draft_lag, decoding.num_generated).sum())
            catching_up = lag * rounds.draft.row / max(1, int(decoding.horizon.sum()))

        def merit(forecast: Forecast) -> float:
            staying = 0.0
            if current and forecast.mode == current.mode:
                staying = _STAYING * (1 - 1 / rounds.tokens(forecast.length, forecast.tree))
            return (1 + staying) / (1 / self._feedback.corrected(forecast) + catching_up * (forecast.length > 0))

        return max(forecasts, key=merit)

    def _tree_options(self, overlap: str) -> list[bool]:
        """Whether drafts may be chains (False), trees (True) or either, in this overlap mode."""
        if self.settings.tree == "auto":
            return [False, True] if self._tries_trees and self.policy.priced and overlap == "none" else [False]
        return [] if self.settings.tree and overlap == "ahead" else [bool(self.settings.tree)]

    def _budget(self, rounds: Rounds, forecast: Forecast) -> DraftBudget:
        """Complete the policy's budget with the acceptance rates, and with the prices of verifying."""
        budget, batch, length = self.policy.budget(rounds, forecast), forecast.batch, forecast.length
        budget.chances, budget.typical_length, budget.max_prefill = self.rates.chances, length, self.max_prefill
        budget.runners_up, budget.max_verified = forecast.overlap == "ahead", self.settings.token_budget
        budget.lookups, budget.tree = list(self.settings.lookups), forecast.tree
        if self._has_callers and not self.policy.priced:
            budget.chances = self.rates.priors
        if self.policy.priced:
            budget.time_price, budget.target_cost = forecast.rate * forecast.verify_weight, rounds.target
            budget.attention_seconds = rounds.target.attention_slope(rounds.context)
            rows = batch * (1 + forecast.drafted * forecast.size)
            row_seconds = rounds.target.row_slope(rows) + budget.attention_seconds
            budget.row_price, chance = budget.time_price * row_seconds, rounds.level_chance(forecast.tree)
            if forecast.overlap == "none":
                slopes = rounds.target.row_slope(batch * np.arange(1, len(budget.discounts) + 1))
                budget.discounts = budget.time_price * np.maximum(rounds.target.row_slope(rows) - slopes, 0)
            verifying = forecast.size * budget.row_price - float(budget.discounts[: forecast.size].sum())
            accepted = sum(chance**level for level in range(1, length + 1)) - verifying
            drafting = forecast.rate * forecast.draft_weight * rounds.drafting(batch, length) / batch
            budget.model_gain = max(0.0, accepted - drafting)
        elif rounds.draft:
            budget.min_chance = _STRONG_MATCH
        return budget

    def _observe_lookup(self, plan: Plan, output: StepOutput) -> None:
        self._lookup = output.lookup
        self._probes.note_round(drafted=output.lookup == "used" or plan.forecast.length > 0)
        if output.lookup == "probed" and output.acceptance_stats:
            trials, accepted = (
                output.acceptance_stats.trials[FIRST_LOOKUP:],
                output.acceptance_stats.accepted[FIRST_LOOKUP:],
            )
            self._probes.note_probe()
            if (trials == accepted).all() and (self.rates.chances[FIRST_LOOKUP:][trials > 0] < _FAIR_ACCEPTANCE).any():
                self._probes.note_surprise()
            self.rates.doubt_lookups()

    def _observe_probe(self, output: StepOutput) -> None:
        """Learn from a forward pass that verified a few draft tokens while drafting is off."""
        (shape,), seconds = output.timing.shapes, output.timing.seconds
        if seconds < _SURPRISE * self._target.cost.total_seconds([shape]):
            self._probes.note_surprise()
            self._target.observe_probe(shape, int(output.num_drafted.sum()), seconds)
