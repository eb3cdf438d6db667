"""Reward-guided speculative decoding (RSD, arXiv 2501.19324), as an acceptance rule. The method is lossy.

The draft model writes a whole reasoning step. If the step's reward reaches the threshold, the step is kept. Otherwise
the target writes that step, by exact speculation. Only whole steps are reported, so a request that moves to another
replica goes on from the start of a step. Requests without guidance are decoded exactly, in the same batches.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rayspec.protocol import Array, DraftBudget, DraftOutput, Score, Step, StepOutput, StepToJudge
from rayspec.reward.answer import GuidedAnswer
from rayspec.reward.steps import Decode
from rayspec.scheduler.executors.executor import AcceptanceRule, Executor, PendingStep, Routine
from rayspec.scheduler.request import Request
from rayspec.scheduler.scheduler import Batch

# The draft model writes this many tokens in one draft step. It sees no text, so it can overrun a reasoning step's end.
# The overrun then starts the next reasoning step.
_TOKENS_PER_DRAFT_STEP = 8


class _EndedStep(NamedTuple):
    """A reasoning step that a forward pass of the target has ended."""

    answer: GuidedAnswer
    length: int
    has_overrun: bool  # The target gave tokens beyond the step's end.


class RewardGuided(AcceptanceRule):
    """The acceptance rule of reward-guided decoding. It batches the work that each `GuidedAnswer` is waiting for.

    A request is deferred while the draft model writes its step, and while a reward actor scores that step.
    """

    allows_overlap = False

    def __init__(self, decode: Decode, target_scores: bool) -> None:
        """With `target_scores`, the target scores the steps. Otherwise a reward actor does."""
        self._decode = decode
        self._target_scores = target_scores
        self._is_drafting = False  # One of this rule's draft steps is in flight.

    def admit(self, executor: Executor, request: Request) -> None:
        guidance = request.source.guidance
        if guidance is None:
            return
        answer = GuidedAnswer(request, guidance, executor.scheduler, self._decode, self._target_scores)
        request.rule_state = answer
        answer.begin_step()

    def start_steps(self, executor: Executor) -> None:
        table = executor.table
        deferred_slots = table.used_slots[table.is_deferred[table.used_slots]]
        answers = [_answer_in(executor, slot) for slot in deferred_slots.tolist()]

        to_draft = [answer for answer in answers if answer.drafted_step_length == 0]
        if to_draft and not self._is_drafting:
            executor.start(self._draft(executor, to_draft))

        to_score = [answer for answer in answers if answer.drafted_step_length > 0]
        if to_score and not self._target_scores and not executor.in_flight["reward"]:
            executor.start(self._score(executor, to_score))

    def annotate(self, executor: Executor, step: Step) -> None:
        """Have the target score the draft model's finished steps, as many as fit in the prefill budget."""
        table = executor.table
        token_budget = executor.scheduler.limits.prompt_chunk
        for row in table.num_rule_tokens[step.slots].nonzero()[0].tolist():
            slot = step.slots[row]
            answer = _answer_in(executor, slot)
            if token_budget > 0:
                step.to_judge[row] = StepToJudge(answer.drafted_step, answer.guidance.threshold)
                token_budget -= answer.drafted_step_length
            elif table.num_pending[slot] > 0:
                # The reasoning step must wait, so the request stops short of its last token and samples nothing.
                step.chunks[row] -= 1

    def commit(self, executor: Executor, batch: Batch, output: StepOutput) -> None:
        """Commit the target's output, with each guided request's new tokens cut at the end of its reasoning step."""
        scheduler = executor.scheduler
        ended_steps = _cut_at_step_ends(executor, batch, output)
        scheduler.update(batch, output, unsampled_rows=output.kept)

        for answer, length, has_overrun in ended_steps:
            slot = answer.request.slot
            if has_overrun and slot is not None:
                # The worker still has the overrun. Sending the last kept token again ends the worker's row there.
                scheduler.target_mirror.num_tokens[slot] -= 1
            answer.end_step(length)
            answer.check_draft()

    def _draft(self, executor: Executor, answers: list[GuidedAnswer]) -> Routine[DraftOutput | None]:
        """Have the draft model write the next few tokens of each answer's reasoning step."""
        num_tokens_left = np.array([answer.max_step_length - len(answer.open_tokens) for answer in answers])
        budget = DraftBudget(
            typical_length=_TOKENS_PER_DRAFT_STEP, max_prefill=executor.controller.max_prefill, may_defer=False
        )
        pending = executor.make_draft_step(
            slots=_slots_of(answers),
            num_draft=np.minimum(num_tokens_left, _TOKENS_PER_DRAFT_STEP),
            budget=budget,
            assumed=[list(answer.open_tokens) for answer in answers],
        )

        self._is_drafting = True
        output = yield pending
        self._is_drafting = False

        if output is None:
            return  # The draft step failed, and its requests will be in the next draft step.
        executor.observe_draft_step(pending, output)
        executor.controller.observe_other_work()

        for row, answer in _still_running(executor, pending, answers):
            num_drafted = output.drafts.counts[row]
            has_caught_up = output.report.num_computed[row] >= answer.step_start + len(answer.open_tokens)
            answer.open_tokens += output.drafts.tokens[row, :num_drafted].tolist()
            if has_caught_up and num_drafted == 0:
                # The request's sampling settings allow the draft model no token.
                answer.reject_step()
            answer.check_draft()

    def _score(self, executor: Executor, answers: list[GuidedAnswer]) -> Routine[list[Score]]:
        """Have the reward actor score the draft model's finished steps, and keep or reject each step."""
        slots = _slots_of(answers)
        items = [answer.reward_item() for answer in answers]
        pending = PendingStep(role="reward", message=items, slots=slots, serials=executor.table.serial[slots])
        scores = yield pending

        executor.controller.observe_other_work()
        for row, answer in _still_running(executor, pending, answers):
            score = scores[row]
            if score.error:
                executor.scheduler.abort(answer.request.id, score.error)
            elif score.reward >= answer.guidance.threshold:
                answer.keep_step()
                answer.check_draft()
            else:
                answer.reject_step()


def _cut_at_step_ends(executor: Executor, batch: Batch, output: StepOutput) -> list[_EndedStep]:
    """Give the target's new tokens to their answers, and remove from `output` the tokens beyond a step's end."""
    table = executor.table
    is_live = table.has_same_request(batch.slots, batch.serials)
    has_guided_tokens = is_live & table.is_rule_driven[batch.slots] & (output.counts > 0)
    token_ends = output.counts.cumsum()
    is_token_kept = np.ones(len(output.token_ids), bool)
    num_kept = output.counts.copy()

    ended_steps = []
    for row in has_guided_tokens.nonzero()[0].tolist():
        answer = _answer_in(executor, batch.slots[row])
        if row in output.kept:
            ended_steps.append(_EndedStep(answer, answer.drafted_step_length, has_overrun=False))
            continue
        if answer.is_by_drafter:
            # The forward pass that rejected the draft model's step also verified it, so the target's step has begun.
            answer.reject_step()

        end = token_ends[row]
        answer.open_tokens += output.token_ids[end - output.counts[row] : end].tolist()
        length = answer.find_step_end()
        if length == 0:
            continue

        num_overrun = len(answer.open_tokens) - length
        ended_steps.append(_EndedStep(answer, length, has_overrun=num_overrun > 0))
        if num_overrun > 0:
            # A stop token or an error in the overrun does not end the request.
            del answer.open_tokens[length:]
            is_token_kept[end - num_overrun : end] = False
            num_kept[row] -= num_overrun
            output.stopped[row] = False
            output.errors.pop(row, None)

    output.token_ids = output.token_ids[is_token_kept]
    output.counts = num_kept
    return ended_steps


def _answer_in(executor: Executor, slot: int) -> GuidedAnswer:
    answer = executor.table.requests[slot].rule_state
    assert isinstance(answer, GuidedAnswer)
    return answer


def _slots_of(answers: list[GuidedAnswer]) -> Array:
    return np.array([answer.request.slot for answer in answers])


def _still_running(
    executor: Executor, pending: PendingStep, answers: list[GuidedAnswer]
) -> Iterator[tuple[int, GuidedAnswer]]:
    """Yield each row of a step that is back, with its answer. A request that was preempted meanwhile is asked again."""
    for row in executor.is_running(pending).nonzero()[0].tolist():
        yield row, answers[row]
