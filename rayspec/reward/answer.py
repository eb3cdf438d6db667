"""One reward-guided answer, as it grows by whole reasoning steps."""

import numpy as np

from rayspec.protocol import EngineOutput, Guidance, RewardItem
from rayspec.reward.steps import Decode, split_steps, step_length
from rayspec.scheduler.request import Request
from rayspec.scheduler.rule_hooks import UNCONSTRAINED, RuleConstraints
from rayspec.scheduler.scheduler import Scheduler


class GuidedAnswer:
    """Takes each reasoning step of one request through these stages. It is the request's `RuleState`.

    1. `begin_step` defers the request, and the draft model writes.
    2. `check_draft` finds the end of the draft model's step, which is then scored.
    3. Either `keep_step` commits that step, or `reject_step` has the target write the step instead.
    4. `end_step` reports the step, and begins the next step.
    """

    def __init__(
        self, request: Request, guidance: Guidance, scheduler: Scheduler, decode: Decode, target_scores: bool
    ) -> None:
        self.request = request
        self.guidance = guidance
        self._scheduler = scheduler
        self._decode = decode
        self._target_scores = target_scores

        self.finished_tokens = list(request.source.output)  # The tokens of the finished steps.
        self.open_tokens: list[int] = []  # The tokens that have been written since the last finished step.
        self.is_by_drafter = True  # The draft model is writing the present step, or has written it.
        self.max_step_length = 0  # The most tokens that the present step may have.
        self.drafted_step_length = 0  # It is zero until the draft model has finished the present step.

    @property
    def drafted_step(self) -> list[int]:
        """The tokens of the step that the draft model has finished."""
        return self.open_tokens[: self.drafted_step_length]

    @property
    def step_start(self) -> int:
        """The position of the present step's first token."""
        return len(self.request.source.prompt) + len(self.finished_tokens)

    def begin_step(self) -> None:
        """Have the draft model write the next step, if that step fits in the draft model's context."""
        num_tokens_left = self.request.source.max_tokens - len(self.finished_tokens)
        self.max_step_length = min(self.guidance.longest_step, num_tokens_left)
        self.drafted_step_length = 0
        self.is_by_drafter = True

        # A target that is to score the step needs the KV of the tokens before the step.
        target_will_score = self._target_scores and self.guidance.threshold > 0
        constraints = RuleConstraints(is_deferred=True, prefills_while_deferred=target_will_score)
        self._scheduler.constrain(self.request, constraints)

        last_position = self.step_start + self.max_step_length - 1
        if self.max_step_length == 0 or last_position > self._scheduler.limits.draft_positions:
            self.reject_step()

    def find_step_end(self) -> int:
        """Return how many of the open tokens make a whole step, or zero if the step goes on."""
        return step_length(self.open_tokens, self.max_step_length, self.request.source, self._decode)

    def check_draft(self) -> None:
        """Find the end of the draft model's step. At a threshold of zero, the step is kept without a reward."""
        while self.is_by_drafter and not self.request.is_finished and self.drafted_step_length == 0:
            self.drafted_step_length = self.find_step_end()
            if self.drafted_step_length == 0:
                return

            if self.guidance.threshold <= 0:
                self.keep_step()
            elif self._target_scores:
                self._scheduler.constrain(self.request, RuleConstraints(num_rule_tokens=self.drafted_step_length))

    def keep_step(self) -> None:
        """Commit the draft model's step, which the target has not run."""
        self._scheduler.append_tokens(self.request, self.drafted_step)
        self.end_step(self.drafted_step_length)

    def reject_step(self) -> None:
        """Drop what the draft model has written, and have the target write the present step."""
        self.is_by_drafter = False
        self.open_tokens = []
        self._scheduler.constrain(self.request, UNCONSTRAINED)

    def end_step(self, length: int) -> None:
        """Report a step whose `length` tokens have been committed, and begin the next step."""
        if self.request.is_finished:
            return
        self.finished_tokens += self.open_tokens[:length]
        self.open_tokens = self.open_tokens[length:]
        self._scheduler.outputs.flush(np.array([self.request.slot]))
        self.begin_step()

    def reward_item(self) -> RewardItem:
        """Describe the answer, up to the end of the draft model's step, for a reward to score."""
        stop_token_ids = self.request.source.sampling.stop_token_ids
        token_ids = [token for token in self.finished_tokens + self.drafted_step if token not in stop_token_ids]
        steps = split_steps(self._decode(token_ids), self.guidance.delimiter)
        return RewardItem(self.request.id, self.guidance.problem, steps)

    def annotate_output(self, output: EngineOutput) -> None:
        output.drafter_tokens = len(output.token_ids) if self.is_by_drafter else 0
