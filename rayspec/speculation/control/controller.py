"""Plans each round's speculation from what it has measured. The executor carries the plan out."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rayspec.protocol import FIRST_LOOKUP, AcceptanceStats, Array, DraftBudget, PassCost, StepOutput, Timing
from rayspec.speculation.control.costs import CostLearner
from rayspec.speculation.control.draft_pool import SharedDraftCost
from rayspec.speculation.control.feedback import Feedback
from rayspec.speculation.control.forecast import Forecast, Rounds
from rayspec.speculation.control.lookup_probes import LookupProbes
from rayspec.speculation.control.policies import POLICIES
from rayspec.speculation.control.policies.policy import Progress, Speculation
from rayspec.speculation.control.pricing import set_verifying_prices
from rayspec.speculation.control.rates import AcceptanceRates

OFF_REASONS = ("disabled", "drafter_down", "cost", "acceptance", "no_match")

# A plan lasts for this many steps, unless the number of requests changes by more than one in `_LOAD_TOLERANCE`.
_PLAN_STEPS = 4
_LOAD_TOLERANCE = 32

# If tokens with this acceptance rate are not worth drafting, then their cost is the reason.
_FAIR_ACCEPTANCE = 0.5
# A probe that takes less than this share of its predicted time is soon followed by another probe.
_SURPRISING_TIME_SHARE = 0.8
# The current mode gets a bonus of this share of its accepted draft tokens, because a change of mode empties the
# pipeline or lets the draft model fall behind.
_CURRENT_MODE_BONUS = 0.07
# Drafting only where it pays gives this share more accepted tokens than a constant length, in the simulator.
_PRICING_GAIN = 0.15
# Under a policy without prices, a lookup replaces the draft model if its first token has this chance of acceptance.
_STRONG_MATCH_CHANCE = 0.8


@dataclass(slots=True, frozen=True)
class Plan:
    """How to run the next few rounds."""

    rounds: Rounds  # This holds the costs and the load that the plan was made for.
    forecast: Forecast  # This is the chosen overlap mode and typical draft.
    budget: DraftBudget
    lookups_may_pay: bool  # Some lookup's best matches are accepted often enough to cover the price of verifying.


class SpeculationController:
    """Learns the models' costs and the acceptance rates from each step, and turns them into a `Plan`.

    In each round, the executor calls `plan`, then `draft_lengths` and `lookups`, and then the `observe` methods.
    """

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
        """Start from first estimates of the models' costs.

        `overlaps` are the modes that the executor offers, and `max_prefill` is the most tokens that the draft model
        catches up on in one step. `tries_trees` lets the setting `tree: auto` choose trees. `block` is the draft
        model's `Rounds.block_tokens`.
        """
        self.rates = AcceptanceRates()
        self.max_prefill = max_prefill
        self.drafter_up = draft is not None
        self.drafter_late = False  # A step of the draft pool is overdue, and rounds go on without drafts meanwhile.

        self._target_learner = CostLearner(target)
        self._draft_learner: SharedDraftCost | None = None
        if draft is not None:
            self._draft_learner = SharedDraftCost(draft)

        self._overlaps = overlaps
        self._tries_trees = tries_trees
        self._block_tokens = block
        self._keeps_callers_apart = False
        self.tune(settings)

    def tune(self, settings: Speculation) -> None:
        """Switch to these settings. The learnt costs and acceptance rates are kept."""
        self.settings = settings
        self.policy = POLICIES[settings.policy](settings)
        self._plan: Plan | None = None
        self._steps_since_plan = 0
        self._feedback = Feedback()
        self._lookup_probes = LookupProbes()
        self._last_lookup_outcome: str | None = None  # This is a value of `StepOutput.lookup`.

    def keep_callers_apart(self) -> None:
        """From now on, let a policy without prices choose among drafts by the prior acceptance rates.

        The learnt rates come from all callers' text. With the priors, a request's counts depend on no other caller.
        """
        if not self._keeps_callers_apart:
            self._keeps_callers_apart = True
            self._plan = None

    @property
    def can_draft(self) -> bool:
        return self.drafter_up and not self.drafter_late

    @property
    def off_reason(self) -> str | None:
        """Why nothing is being drafted, as one of `OFF_REASONS`. It is None while something is being drafted."""
        has_draft_model = self._draft_learner is not None
        if self.policy.max_length == 0 or not (has_draft_model or self.settings.lookups):
            return "disabled"
        if has_draft_model and not self.drafter_up:
            return "drafter_down"
        if self._plan is None or self._plan.forecast.length > 0 or self._last_lookup_outcome == "used":
            return None

        if has_draft_model:
            is_too_costly = self.rates.mean >= _FAIR_ACCEPTANCE
        elif self._last_lookup_outcome == "no_match":
            return "no_match"
        else:
            is_too_costly = self._plan.budget.row_price >= _FAIR_ACCEPTANCE
        return "cost" if is_too_costly else "acceptance"

    def plan(self, decoding: Progress) -> Plan:
        """Choose the overlap mode and the typical draft length that give the most tokens a second."""
        num_requests = max(1, len(decoding.num_tokens))
        draft_cost = None
        if self._draft_learner is not None and self.can_draft:
            draft_cost = self._draft_learner.cost
        if self._plan is not None and self._still_holds(self._plan, num_requests, draft_cost):
            return self._plan

        rounds = Rounds(
            target=self._target_learner.cost,
            draft=draft_cost,
            rates=self.rates,
            requests=num_requests,
            context=int(decoding.num_tokens.sum()) / num_requests,
            draft_context=int(decoding.draft_context.sum()) / num_requests,
            is_drafter_known=self._draft_learner is None or self._draft_learner.is_known,
            pricing_gain=_PRICING_GAIN if self.policy.priced else 0.0,
            max_tree_size=self.policy.max_tree_size,
            block_tokens=self._block_tokens,
        )
        forecast = self._best_forecast(rounds, decoding)
        budget = self._make_budget(rounds, forecast)
        lookup_chances = self.rates.chances[FIRST_LOOKUP : FIRST_LOOKUP + len(budget.lookups)]
        lookups_may_pay = bool((lookup_chances >= budget.row_price).any())

        self._plan = Plan(rounds, forecast, budget, lookups_may_pay)
        self._steps_since_plan = 0
        return self._plan

    def draft_lengths(self, requests: Progress, plan: Plan) -> Array:
        """Return the most tokens that the draft model is to draft for each request in this round."""
        if plan.rounds.draft is None or len(requests.num_tokens) == 0:
            return np.zeros_like(requests.num_tokens)
        return self.policy.draft_lengths(requests, plan.rounds, plan.forecast)

    def lookups(self, requests: Progress, plan: Plan) -> tuple[Array, DraftBudget]:
        """Return the most tokens that a lookup may draft for each request in this round, and the round's budget."""
        budget = plan.budget
        if requests.has_prediction.any():
            budget = dataclasses.replace(budget, lookups=[*budget.lookups, "prediction"])
        if budget.lookups and self._lookup_probes.take():
            budget = dataclasses.replace(budget, probe=True)

        max_tokens = self.policy.limits(requests)
        if not (plan.lookups_may_pay or budget.probe):
            max_tokens = np.where(requests.has_prediction, max_tokens, 0)
        return max_tokens, budget

    def observe_draft(self, timing: Timing, overhead: float | None, share: float = 1.0) -> None:
        """Learn the draft model's cost from one of its steps.

        `overhead` is the seconds of the round trip beyond the work itself, or None if the step was queued. `share` is
        the share of the step's rows that count as this replica's.
        """
        if self._draft_learner is not None and timing.shapes:
            self._draft_learner.observe(timing, overhead, share)

    def observe_step(self, plan: Plan, output: StepOutput, only_decoding: bool, overhead: float, now: float) -> None:
        """Learn from a step of the target. `overhead` is the seconds for which the step left the worker idle."""
        self._steps_since_plan += 1
        num_decoded = len(output.token_ids) if only_decoding else None
        self._feedback.observe(plan.forecast, num_decoded, now)

        was_drafting = plan.forecast.length > 0 or output.lookup == "used"
        if output.lookup or (plan.budget.lookups and only_decoding):
            self._last_lookup_outcome = output.lookup
            self._lookup_probes.note_round(drafted=was_drafting)

        if output.acceptance_stats is not None:
            if output.lookup == "probed":
                self._observe_lookup_probe(output.acceptance_stats)
            self.rates.observe(output.acceptance_stats)
            if only_decoding and not was_drafting:
                self._observe_probe_time(output)

        self._target_learner.observe(output.timing.shapes, output.timing.seconds)
        self._target_learner.observe_overhead(overhead)

    def observe_other_work(self) -> None:
        """Note that this round's time includes a step that no forecast covers."""
        self._feedback.skip_round()

    def _still_holds(self, plan: Plan, num_requests: int, draft_cost: PassCost | None) -> bool:
        """Return whether a plan is recent, and was made for the same drafter and about the same load."""
        if self._steps_since_plan >= _PLAN_STEPS or plan.rounds.draft is not draft_cost:
            return False
        return abs(plan.rounds.requests - num_requests) <= num_requests // _LOAD_TOLERANCE

    def _best_forecast(self, rounds: Rounds, decoding: Progress) -> Forecast:
        """Return the forecast with the most tokens a second, counting what a change of mode would cost."""
        current_mode = None
        if self._plan is not None:
            current_mode = self._plan.forecast.mode
        catch_up_seconds = self._catch_up_seconds_per_token(rounds, decoding)

        def effective_rate(forecast: Forecast) -> float:
            seconds_per_token = 1 / self._feedback.corrected_rate(forecast)
            if forecast.length > 0:
                seconds_per_token += catch_up_seconds

            bonus = 0.0
            if forecast.mode == current_mode:
                draft_token_share = 1 - 1 / rounds.tokens(forecast.length, forecast.is_tree)
                bonus = _CURRENT_MODE_BONUS * draft_token_share
            return (1 + bonus) / seconds_per_token

        return max(self._candidate_forecasts(rounds), key=effective_rate)

    def _candidate_forecasts(self, rounds: Rounds) -> list[Forecast]:
        """Forecast every overlap mode, draft length and draft shape that the settings allow."""
        overlaps = self._overlaps
        if self.settings.overlap != "auto":
            overlaps = [self.settings.overlap]
        lengths: Sequence[int] = [0]
        if rounds.draft is not None:
            lengths = self.policy.candidate_lengths()

        forecasts = []
        for overlap in overlaps:
            offered_overlap = overlap if overlap in self._overlaps else "none"
            tree_options = self._tree_options(overlap)
            for length in lengths:
                if length == 0:
                    forecasts.append(rounds.forecast("none", 0))
                else:
                    forecasts += [rounds.forecast(offered_overlap, length, is_tree) for is_tree in tree_options]

        may_draft_ahead = "ahead" in overlaps and "ahead" in self._overlaps and bool(self._tree_options("ahead"))
        if may_draft_ahead and self.policy.priced:
            forecasts += [rounds.without_waiting(length) for length in lengths if length > 0]
        return forecasts

    def _tree_options(self, overlap: str) -> list[bool]:
        """Return the values of `Forecast.is_tree` that are allowed in this overlap mode."""
        if self.settings.tree == "auto":
            if self._tries_trees and self.policy.priced and overlap == "none":
                return [False, True]
            return [False]

        if self.settings.tree and overlap == "ahead":  # Only chains can be drafted ahead.
            return []
        return [bool(self.settings.tree)]

    def _catch_up_seconds_per_token(self, rounds: Rounds, decoding: Progress) -> float:
        """Return the seconds that turning drafting back on would cost, spread over the tokens still to come."""
        drafting_is_off = self._plan is not None and self._plan.forecast.length == 0
        if rounds.draft is None or not drafting_is_off:
            return 0.0

        # Only the lag that grew while drafting was off counts, because a new prompt is prefilled in any case.
        num_missing_tokens = int(np.minimum(decoding.draft_lag, decoding.num_generated).sum())
        num_tokens_to_come = max(1, int(decoding.horizon.sum()))
        return num_missing_tokens * rounds.draft.row / num_tokens_to_come

    def _make_budget(self, rounds: Rounds, forecast: Forecast) -> DraftBudget:
        """Complete the policy's budget with the forecast's choices, the acceptance rates and the verifying prices."""
        budget = self.policy.budget(rounds, forecast)
        budget.typical_length = forecast.length
        budget.tree = forecast.is_tree
        budget.runners_up = forecast.overlap == "ahead"
        budget.max_prefill = self.max_prefill
        budget.max_verified = self.settings.token_budget
        budget.lookups = list(self.settings.lookups)
        budget.chances = self.rates.chances

        if self.policy.priced:
            set_verifying_prices(budget, rounds, forecast)
            return budget

        if self._keeps_callers_apart:
            budget.chances = self.rates.priors
        if rounds.draft is not None:
            budget.min_chance = _STRONG_MATCH_CHANCE
        return budget

    def _observe_lookup_probe(self, acceptance_stats: AcceptanceStats) -> None:
        """Schedule the next probe of the lookups, and let this probe's trials count for more."""
        self._lookup_probes.note_probe()

        trials = acceptance_stats.trials[FIRST_LOOKUP:]
        were_all_accepted = (trials == acceptance_stats.accepted[FIRST_LOOKUP:]).all()
        expected_chances = self.rates.chances[FIRST_LOOKUP:][trials > 0]
        if were_all_accepted and (expected_chances < _FAIR_ACCEPTANCE).any():
            self._lookup_probes.note_surprise()

        self.rates.doubt_lookups()

    def _observe_probe_time(self, output: StepOutput) -> None:
        """Learn from the time of a forward pass that verified a few draft tokens while drafting is off."""
        (shape,) = output.timing.shapes
        predicted_seconds = self._target_learner.cost.total_seconds([shape])
        if output.timing.seconds < _SURPRISING_TIME_SHARE * predicted_seconds:
            self._lookup_probes.note_surprise()
            self._target_learner.observe_probe(shape, int(output.num_drafted.sum()), output.timing.seconds)
