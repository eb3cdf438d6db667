"""Decides what is guessed and what is verified, from what it has measured. The scheduler carries that out."""

from collections.abc import Sequence
from dataclasses import dataclass

from rayspec.protocol import DraftJob, DraftRule, Job, Reply, VerifyJob, VerifyReply
from rayspec.scheduling import tetris
from rayspec.scheduling.acceptance import Acceptance, match_bin
from rayspec.scheduling.costs import CostLearner, PassCost, read_cost, shapes_of
from rayspec.scheduling.feedback import Feedback
from rayspec.scheduling.lookup_probes import PROBE_GUESSES, LookupProbes
from rayspec.scheduling.policies import POLICIES
from rayspec.scheduling.policies.policy import MAX_LENGTH, Speculation
from rayspec.scheduling.request import Proposal, Request
from rayspec.scheduling.rounds import Forecast, Rounds

OFF_REASONS = ("disabled", "drafter_down", "cost", "acceptance", "no_match")

_REPLAN_JOBS = 4
_FAIR_ACCEPTANCE = 0.5  # if guesses this good are not worth making, their cost is the reason
_SURPRISE = 0.8  # of its predicted time, a probe that takes less is followed by another soon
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
        self._probes = LookupProbes()
        self._probing = False  # the verification in flight holds a probe, and no prompt
        self._lookup_off: str | None = None  # why lookup gave nothing in the last round

    @property
    def off_reason(self) -> str | None:
        """Why nothing is being drafted, as one of `OFF_REASONS`. None if something is."""
        if not (self.policy.longest and (self._draft or self.settings.lookup)):
            return "disabled"
        if self._draft and not self.drafter_up:
            return "drafter_down"
        if self._plan is None or self._plan.forecast.length or (self.settings.lookup and not self._lookup_off):
            return None
        if self._draft:
            return "cost" if self.acceptance.mean >= _FAIR_ACCEPTANCE else "acceptance"
        return self._lookup_off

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
        if not (self.settings.lookup and requests):
            return [None] * len(requests)
        proposals = self._worthwhile_matches(requests, plan)
        self._probes.note_round(drafted=any(proposals) or plan.forecast.length > 0)
        for index, request in enumerate(requests) if self._probes.due else ():
            if probe := self._match(request, PROBE_GUESSES):
                probe.probe, proposals[index] = True, probe
                self._probes.note_probe()
                self.acceptance.doubt_matches()
                break
        return proposals

    def _match(self, request: Request, guesses: int) -> Proposal | None:
        most = min(guesses, self.policy.limit(request), request.output_left - 1)
        tokens, matched = request.ngrams.propose(request.tokens, most)
        return Proposal(tokens, [match_bin(matched + position) for position in range(len(tokens))]) if tokens else None

    def _worthwhile_matches(self, requests: list[Request], plan: Plan) -> list[Proposal | None]:
        rounds, forecast, acceptance = plan.rounds, plan.forecast, self.acceptance
        price = self._row_price(plan, forecast.batch * (1 + forecast.length)) if self.policy.priced else 0.0
        refusal = "cost" if price >= _FAIR_ACCEPTANCE else "acceptance"
        if price > acceptance.chances[-1]:
            self._lookup_off = refusal
            return [None] * len(requests)
        self._lookup_off = "no_match"
        model = sum(acceptance.mean**position - price for position in range(1, forecast.length + 1))
        model -= (
            forecast.rate * forecast.draft_weight * rounds.drafting(forecast.batch, forecast.length) / forecast.batch
        )
        proposals: list[Proposal | None] = []
        for request in requests:
            if not (match := self._match(request, MAX_LENGTH)):
                proposals.append(None)
                continue
            tokens, bins, self._lookup_off = match.tokens, match.bins, refusal
            chances = [chance for chance in acceptance.survivals(bins) if chance > price]
            if self.policy.priced:
                better = sum(chances) - price * len(chances) > max(0.0, model)
            else:
                better = bool(chances) and (not rounds.draft or chances[0] >= _STRONG_MATCH)
            proposals.append(Proposal(tokens[: len(chances)], bins[: len(chances)]) if better else None)
        if any(proposals):
            self._lookup_off = None
        return proposals

    def trim(self, requests: list[Request], other_rows: int, plan: Plan) -> None:
        """Cut these requests' proposals down to the guesses that are worth a row of the next verification."""
        proposals = [each.proposal for each in requests if each.proposal.tokens]
        probing = not plan.forecast.length and any(each.from_model or each.probe for each in proposals)
        priced = self.policy.priced and not probing
        self._probing = probing and not other_rows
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
        if (
            proposal.probe
            and accepted == len(proposal.tokens)
            and self.acceptance.chances[proposal.bins[0]] < _FAIR_ACCEPTANCE
        ):
            self._probes.note_surprise()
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
            if self._probing and decoding:
                self._observe_probe(job, reply)
        if learner := self._draft if isinstance(job, DraftJob) else self._target:
            learner.observe(shapes_of(job, reply), reply.seconds)
            if sent is not None:
                learner.observe_overhead(now - sent - reply.seconds)

    def observe_other_work(self) -> None:
        """This round's time includes a job that no forecast covers."""
        self._feedback.skip_round()

    def _observe_probe(self, job: VerifyJob, reply: VerifyReply) -> None:
        (shape,), self._probing = shapes_of(job, reply), False
        if reply.seconds < _SURPRISE * self._target.cost.job_seconds([shape]):
            self._probes.note_surprise()
            self._target.observe_probe(shape, sum(item.picks - 1 for item in job.items), reply.seconds)

    def _row_price(self, plan: Plan, rows: float) -> float:
        return plan.forecast.rate * plan.forecast.verify_weight * self._target.cost.row_slope(rows)
