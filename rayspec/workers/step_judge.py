"""The worker's part in reward-guided decoding, when the reward is the target's own probability of a reasoning step.

A reasoning step from the draft model is run like a chain of draft tokens. If the target finds the step likely enough,
the step's tokens replace the target's samples, so the usual acceptance takes the whole step. Otherwise the target's
samples stay, and the step is verified exactly, as any draft is.
"""

import itertools

from rayspec.protocol import Array, Logprob, PersistentBatch, Step
from rayspec.speculation.acceptance import is_likely_enough
from rayspec.workers.scheduled_tokens import ScheduledTokens
from rayspec.workers.target import LogprobQuery


class StepJudge:
    """Judges the reasoning steps in one pass of the target. If the pass has none, every method does nothing."""

    def __init__(self, step: Step, scheduled: ScheduledTokens) -> None:
        self._scheduled = scheduled
        # A request's reasoning step has to wait while the request's own tokens are still being prefilled.
        self._steps = {index: judged for index, judged in step.to_judge.items() if scheduled.is_sampling[index]}

    def write_steps(self, batch: PersistentBatch, num_verified: Array) -> Array:
        """Put each reasoning step behind its request's tokens, in place of a draft.

        Returns the number of tokens that are now behind each request's own, given the `num_verified` draft tokens.
        """
        num_appended = num_verified.copy()
        for index, judged in self._steps.items():
            inputs = judged.tokens[:-1]  # The last token needs no row, since its logprob comes from the row before it.
            batch.tokens.write_row(self._scheduled.slots[index], self._scheduled.num_tokens[index], inputs)
            num_appended[index] = len(inputs)
        return num_appended

    def queries(self, root_pass_rows: Array) -> list[LogprobQuery]:
        """Ask for the logprob of every token of every step. `root_pass_rows` has each request's last token's row."""
        queries = []
        for index, judged in self._steps.items():
            for pass_row, token in enumerate(judged.tokens, start=int(root_pass_rows[index])):
                queries.append(LogprobQuery(pass_row, token, num_top=0))
        return queries

    def keep_likely_steps(self, logprobs: list[Logprob], samples: Array, roots: Array) -> list[int]:
        """Write each step that is likely enough over the target's `samples`. Returns those steps' requests.

        `logprobs` has the results of `queries`. `roots` has each request's first row in `samples`.
        """
        kept = []
        unread_logprobs = iter(logprobs)
        for index, judged in self._steps.items():
            num_tokens = len(judged.tokens)
            step_logprobs = list(itertools.islice(unread_logprobs, num_tokens))
            if is_likely_enough(judged, step_logprobs):
                samples[roots[index] : roots[index] + num_tokens] = judged.tokens
                kept.append(index)
        return kept
