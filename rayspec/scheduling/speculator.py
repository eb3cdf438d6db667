"""Decides what is guessed and what is verified, from what it has measured. The scheduler carries that out."""

from collections.abc import Sequence
from dataclasses import dataclass

from rayspec.protocol import DraftJob, DraftRule, Job, Reply, VerifyJob, VerifyReply
from rayspec.scheduling import tetris
from rayspec.scheduling.acceptance import Acceptance, match_bin
from rayspec.scheduling.costs import CostLearner, PassCost, read_cost, shapes_of
from rayspec.scheduling.feedback import Feedback
from rayspec.scheduling.policies import POLICIES
from rayspec.scheduling.policies.policy import Speculation
from rayspec.scheduling.request import Proposal, Request
from rayspec.scheduling.rounds import Forecast, Rounds

_REPLAN_JOBS = 4
_STAYING = 0.07  # a change of mode empties the pipeline, or lets the drafter fall behind
_PRICING_GAIN = 0.15  # of guessing only where it pays, over a constant length; found with the simulator
_STRONG_MATCH = 0.8  # under a fixed policy, the acceptance at which a match is used before the draft model


@dataclass(slots=True, frozen=True)
class Plan:
    rounds: Rounds
    forecast: Forecast
    rule: DraftRule


def possible_overlaps(dedicated: bool, drafter: str = "model") -> list[str]:
    """Drafting ahead forks the drafter's blocks, which needs them to follow the tokens alone."""
    return ["none", *["batches"] * dedicated, *["ahead"] * (dedicated and drafter == "model")]


class Speculator:
    def __init__(
        self, settings: Speculation, target: PassCost, draft: PassCost | None, overlaps: Sequence[str]
    ) -> None:
        """The costs are first guesses. `overlaps` are the modes that this drafter, placed as it is, allows."""
        self.acceptance = Acceptance()
        self.drafter_up = draft is not None
        self._target = CostLearner(target)
        self._draft = CostLearner(draft) if draft else None
        self._overlaps = overlaps
        self.tune(settings)

    def tune(self, settings: Speculation) -> None:
        self.settings = settings
        self.policy = POLICIES[settings.policy](settings)
        self._plan: Plan | None = None
        self._feedback = Feedback()
        self._jobs_since_plan = 0

    def plan(self, decoding: list[Request]) -> Plan:
        count, plan = max(1, len(decoding)), self._plan
        draft = self._draft.cost if self._draft and self.drafter_up else None
        if (
            plan
            and plan.rounds.requests == count
            and plan.rounds.draft is draft
            and self._jobs_since_plan < _REPLAN_JOBS
        ):
            return plan
        context = sum(len(each.tokens) for each in decoding) / count
        rounds = Rounds(self._target.cost, draft, self.acceptance, count, context, _PRICING_GAIN * self.policy.priced)
        modes = [self.settings.overlap] if self.settings.overlap != "auto" else self._overlaps
        forecasts = [
            rounds.forecast(mode if length and mode in self._overlaps else "none", length)
            for mode in modes
            for length in (self.policy.lengths() if draft else [0])
        ]
        current = plan and plan.forecast.mode
        # Seconds a token. Only the lag that grew while drafting was off counts: a new prompt is read in any case.
        lag = (
            sum(min(each.draft_lag, each.stats.generated_tokens) for each in decoding)
            if current and not current[1]
            else 0
        )
        catching_up = lag * draft.row / max(1, sum(each.horizon for each in decoding)) if draft and lag else 0.0

        def merit(forecast: Forecast) -> float:
            staying = _STAYING * rounds.guessed_share(forecast.length) if forecast.mode == current else 0.0
            return (1 + staying) / (1 / self._feedback.corrected(forecast) + catching_up * (forecast.length > 0))

        best = max(forecasts, key=merit)
        self._plan, self._jobs_since_plan = Plan(rounds, best, self.policy.rule(rounds, best)), 0
        return self._plan

    def look_up(self, requests: list[Request], plan: Plan) -> list[Proposal | None]:
        """For each request, a proposal from its own tokens, if that is better than asking the draft model."""
        rounds, forecast, acceptance = plan.rounds, plan.forecast, self.acceptance
        price = self._row_price(plan, forecast.batch * (1 + forecast.length)) if self.policy.priced else 0.0
        if not self.settings.lookup or price > acceptance.chances[-1]:
            return [None] * len(requests)
        model = sum(acceptance.mean**position - price for position in range(1, forecast.length + 1))
        model -= (
            forecast.rate * forecast.draft_weight * rounds.drafting(forecast.batch, forecast.length) / forecast.batch
        )
        proposals: list[Proposal | None] = []
        for request in requests:
            tokens, matched = request.ngrams.propose(
                request.tokens, min(self.policy.limit(request), request.output_left - 1)
            )
            if not tokens:
                proposals.append(None)
                continue
            bins = [match_bin(matched + position) for position in range(len(tokens))]
            chances = [chance for chance in acceptance.survivals(bins) if chance > price]
            if self.policy.priced:
                better = sum(chances) - price * len(chances) > max(0.0, model)
            else:
                better = bool(chances) and (not rounds.draft or chances[0] >= _STRONG_MATCH)
            proposals.append(Proposal(tokens[: len(chances)], bins[: len(chances)]) if better else None)
        return proposals

    def trim(self, requests: list[Request], other_rows: int, plan: Plan) -> None:
        """Cut these requests' proposals down to the guesses that are worth a row of the next verification."""
        proposals = [each.proposal for each in requests if each.proposal.tokens]
        probing = not plan.forecast.length and any(each.from_model for each in proposals)
        priced = self.policy.priced and not probing
        if proposals and (priced or self.settings.token_budget is not None):
            rows = other_rows + len(requests)
            survivals = [self.acceptance.survivals(each.bins[: len(each.tokens)]) for each in proposals]
            price = (lambda taken: self._row_price(plan, rows + taken)) if priced else None
            for proposal, kept in zip(
                proposals, tetris.select(survivals, self.settings.token_budget, price), strict=True
            ):
                del proposal.tokens[kept:]

    def expected_seconds(self, job: Job) -> float:
        """At most, about."""
        learner = self._draft if isinstance(job, DraftJob) and self._draft else self._target
        rows = sum(len(item.segment.tokens) for item in job.items)
        context = sum(read_cost(item.segment.start, len(item.segment.tokens)) for item in job.items)
        steps = max(item.guesses for item in job.items) if isinstance(job, DraftJob) else 0
        return learner.cost.seconds(rows, context) + steps * learner.cost.seconds(len(job.items), context)

    def observe_verdict(self, request: Request, tokens: list[int]) -> None:
        proposal, accepted = request.proposal, len(tokens) - 1
        self.acceptance.observe(proposal.bins, len(proposal.tokens), accepted)
        if proposal.tokens:
            self.policy.observe(request, accepted)
        if accepted < min(len(proposal.tokens), len(proposal.runners_up)):
            self.acceptance.observe_runner_up(proposal.runners_up[accepted] == tokens[-1])

    def observe_job(self, job: Job, reply: Reply, sent: float | None, now: float) -> None:
        """`sent` is None if the job was queued behind another."""
        self._jobs_since_plan += 1
        if self._plan and isinstance(job, VerifyJob) and isinstance(reply, VerifyReply):
            last = job.items[-1]  # prompts and steps come last
            decoding = last.picks == len(last.segment.tokens) and not last.labels
            tokens = sum(len(verdict.tokens) for verdict in reply.verdicts) if decoding else None
            self._feedback.observe(self._plan.forecast, tokens, now)
        if learner := self._draft if isinstance(job, DraftJob) else self._target:
            learner.observe(shapes_of(job, reply), reply.seconds)
            if sent is not None:
                learner.observe_overhead(now - sent - reply.seconds)

    def observe_other_work(self) -> None:
        """This round's time includes a job that no forecast covers."""
        self._feedback.skip_round()

    def _row_price(self, plan: Plan, rows: float) -> float:
        return plan.forecast.rate * plan.forecast.verify_weight * self._target.cost.row_slope(rows)
