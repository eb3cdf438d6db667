"""Reward-guided speculative decoding (RSD, arXiv 2501.19324), as an acceptance rule. It is lossy.

The draft model writes a whole reasoning step. If its reward reaches the threshold it is kept, and otherwise the target
writes that step, by exact speculation. Only whole steps are reported, so a request that moves goes on from the start
of one. Requests without guidance are decoded exactly, in the same batches.
"""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from rayspec.protocol import DraftBudget, DraftOutput, Guidance, RewardItem, Score, Step, StepOutput, StepToJudge
from rayspec.reward.steps import Decode, split_steps, step_length
from rayspec.scheduler.executors.executor import AcceptanceRule, Executor, PendingStep
from rayspec.scheduler.request import Request
from rayspec.scheduler.scheduler import Batch

_TOKENS_AT_ONCE = 8  # the draft model sees no text, so it overruns a step's end; that part starts the next step


@dataclass(slots=True)
class _Answer:
    """A guided answer so far."""

    guidance: Guidance
    tokens: list[int]  # of its finished steps
    writing: list[int] = field(default_factory=list)  # what has been written since
    longest: int = 0  # the most tokens of the present step
    whole: int = 0  # that step's length, once the draft model has finished it


class RewardGuided(AcceptanceRule):
    """The acceptance rule of reward-guided decoding.

    A request is held back from the target while the draft model writes, and while a reward actor scores.
    """

    overlaps = False

    def __init__(self, decode: Decode, target_scores: bool) -> None:
        self._decode = decode
        self._target_scores = target_scores
        self._answers: weakref.WeakKeyDictionary[Request, _Answer] = weakref.WeakKeyDictionary()
        self._drafting = False  # one of its draft steps is in flight

    def admit(self, executor: Executor, request: Request) -> None:
        if guidance := request.source.guidance:
            self._answers[request] = _Answer(guidance, list(request.source.output))
            self._begin_step(executor, request)

    def own_steps(self, executor: Executor) -> list[PendingStep]:
        held = [executor.table.requests[slot] for slot in executor.table.running.tolist() if executor.table.held[slot]]
        writing = [each for each in held if not self._answers[each].whole]
        written = [each for each in held if self._answers[each].whole]
        steps = [self._draft(executor, writing)] if writing and not self._drafting else []
        if written and not self._target_scores and not executor.in_flight["reward"]:
            slots = np.array([each.slot for each in written])
            items, on_scores = [*map(self._reward_item, written)], partial(self._take_scores, executor)
            pending = PendingStep("reward", items, slots, executor.table.serial[slots], 0.0, on_scores)
            steps.append(executor.send(pending))
        return steps

    def annotate(self, executor: Executor, step: Step) -> None:
        """Have the target score finished reasoning steps, as many as fit in the prefill budget."""
        budget = executor.scheduler.limits.prompt_chunk
        for index in executor.table.reserved[step.slots].nonzero()[0].tolist():
            answer = self._answers[executor.table.requests[step.slots[index]]]
            if budget > 0:
                step.to_judge[index] = StepToJudge(answer.writing[: answer.whole], answer.guidance.threshold)
                budget -= answer.whole
            else:
                step.chunks[index] -= bool(executor.table.num_pending[step.slots[index]])  # it stops short of sampling

    def commit(self, executor: Executor, batch: Batch, output: StepOutput) -> None:
        """Commit the target's output, with each request's new tokens cut at the end of its reasoning step."""
        table, counts, ended = executor.table, output.counts.copy(), []
        firsts = output.counts.cumsum() - counts
        for index in ((table.serial[batch.slots] == batch.serials) & (counts > 0)).nonzero()[0].tolist():
            request = table.requests[batch.slots[index]]
            if (answer := self._answers.get(request)) is None:
                continue
            if index in output.kept:
                ended.append((request, answer.whole, False))
                continue
            if request.by_drafter:  # the same pass has verified the step, so the target's own has begun
                self._refuse_step(executor, request)
            known = len(answer.writing)
            answer.writing += output.token_ids[firsts[index] : firsts[index] + counts[index]].tolist()
            if length := step_length(answer.writing, answer.longest, request.source, self._decode):
                overran = length < len(answer.writing)
                ended.append((request, length, overran))
                del answer.writing[length:]
                if overran:
                    counts[index], output.stopped[index] = length - known, False
                    output.errors.pop(index, None)
        offsets = np.arange(len(output.token_ids)) - firsts.repeat(output.counts)
        output.token_ids, output.counts = output.token_ids[offsets < counts.repeat(output.counts)], counts
        executor.scheduler.update(batch, output)
        for request, length, overran in ended:
            if overran and request.slot is not None:
                # The worker still holds the overrun. Sending the last kept token again ends its row there.
                executor.scheduler.target_mirror.num_tokens[request.slot] -= 1
            self._end_step(executor, request, length)
            self._check_draft(executor, request)

    def _begin_step(self, executor: Executor, request: Request) -> None:
        answer, source = self._answers[request], request.source
        answer.longest, answer.whole = min(answer.guidance.longest_step, source.max_tokens - len(answer.tokens)), 0
        request.by_drafter = True
        executor.scheduler.hold(request, True, prefills=self._target_scores and answer.guidance.threshold > 0)
        last_position = len(source.prompt) + len(answer.tokens) + answer.longest - 1
        if not answer.longest or last_position > executor.scheduler.limits.draft_positions:
            self._refuse_step(executor, request)

    def _draft(self, executor: Executor, requests: list[Request]) -> PendingStep:
        answers, self._drafting = [self._answers[each] for each in requests], True
        lengths = np.array([min(_TOKENS_AT_ONCE, each.longest - len(each.writing)) for each in answers])
        budget = DraftBudget(
            typical_length=_TOKENS_AT_ONCE, max_prefill=executor.controller.max_prefill, may_defer=False
        )
        slots, assumed = np.array([each.slot for each in requests]), [list(each.writing) for each in answers]
        return executor.draft_step(slots, lengths, budget, partial(self._take_drafts, executor), assumed)

    def _take_drafts(self, executor: Executor, pending: PendingStep, output: DraftOutput | None) -> None:
        self._drafting = False
        if output is None:  # the draft step failed, and its requests are asked again
            return
        for index, request in self._still_running(executor, pending):
            answer, count = self._answers[request], output.drafts.counts[index]
            length = len(request.source.prompt) + len(answer.tokens) + len(answer.writing)
            answer.writing += output.drafts.tokens[index, :count].tolist()
            if not count and output.report.num_computed[index] >= length:  # the settings allow it no token
                self._refuse_step(executor, request)
            self._check_draft(executor, request)

    def _check_draft(self, executor: Executor, request: Request) -> None:
        """Find the end of the draft model's step. At a threshold of zero, no reward is needed to keep it."""
        answer = self._answers[request]
        while request.by_drafter and not (request.finished or answer.whole):
            answer.whole = step_length(answer.writing, answer.longest, request.source, self._decode)
            if not answer.whole:
                return
            if answer.guidance.threshold <= 0:
                self._keep_step(executor, request)
            elif self._target_scores:
                executor.scheduler.hold(request, False, reserved=answer.whole)

    def _take_scores(self, executor: Executor, pending: PendingStep, scores: list[Score]) -> None:
        for index, request in self._still_running(executor, pending):
            if scores[index].error:
                executor.scheduler.abort(request.id, scores[index].error)
            elif scores[index].reward >= self._answers[request].guidance.threshold:
                self._keep_step(executor, request)
                self._check_draft(executor, request)
            else:
                self._refuse_step(executor, request)

    def _keep_step(self, executor: Executor, request: Request) -> None:
        answer = self._answers[request]
        executor.scheduler.commit(request, answer.writing[: answer.whole])
        self._end_step(executor, request, answer.whole)

    def _refuse_step(self, executor: Executor, request: Request) -> None:
        """Drop what the draft model has written, and have the target write this step."""
        request.by_drafter, self._answers[request].writing = False, []
        executor.scheduler.hold(request, False)

    def _end_step(self, executor: Executor, request: Request, length: int) -> None:
        """Report a step whose tokens have been committed, and begin the next."""
        if not request.finished:
            answer = self._answers[request]
            answer.tokens, answer.writing = answer.tokens + answer.writing[:length], answer.writing[length:]
            executor.scheduler.outputs.flush(np.array([request.slot]))
            self._begin_step(executor, request)

    def _still_running(self, executor: Executor, pending: PendingStep) -> Iterator[tuple[int, Request]]:
        """Yield the requests of a returned step that still run. One that was preempted meanwhile is asked again."""
        executor.controller.observe_other_work()
        for index in executor.is_running(pending).nonzero()[0].tolist():
            yield index, executor.table.requests[pending.slots[index]]

    def _reward_item(self, request: Request) -> RewardItem:
        answer, stop_tokens = self._answers[request], request.source.sampling.stop_token_ids
        text = self._decode(
            [each for each in answer.tokens + answer.writing[: answer.whole] if each not in stop_tokens]
        )
        return RewardItem(request.id, answer.guidance.problem, split_steps(text, answer.guidance.delimiter))
