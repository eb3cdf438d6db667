"""Gets the logprobs of the prompt tokens that a pass runs, for the requests that ask for `prompt_logprobs`."""

from rayspec.protocol import Array, Logprob, PersistentBatch
from rayspec.workers.scheduled_tokens import ScheduledTokens
from rayspec.workers.target import LogprobQuery


class PromptLogprobs:
    """One pass's queries for prompt logprobs, and the requests that the queries belong to."""

    def __init__(self, batch: PersistentBatch, scheduled: ScheduledTokens, first_pass_rows: Array) -> None:
        """`first_pass_rows` [requests] has the row of the pass at which each request's chunk begins."""
        self.queries: list[LogprobQuery] = []
        self._queries_by_request: dict[int, slice] = {}

        for index in batch.scores_prompt[scheduled.slots].nonzero()[0].tolist():
            slot = scheduled.slots[index]

            # The logits of a row give the logprob of the token after that row.
            start = scheduled.num_computed[index] + 1
            end = min(start + scheduled.chunk_sizes[index], batch.prompt_length[slot])
            tokens = batch.tokens.data[slot, start:end].tolist()
            if not tokens:
                continue

            first_query = len(self.queries)
            num_top = batch.rows[slot].sampling.prompt_logprobs or 0
            for pass_row, token in enumerate(tokens, start=int(first_pass_rows[index])):
                self.queries.append(LogprobQuery(pass_row, token, num_top))
            self._queries_by_request[index] = slice(first_query, len(self.queries))

    def by_request(self, logprobs: list[Logprob]) -> dict[int, list[Logprob]]:
        """Group the results of `queries` by the index of their request."""
        return {index: logprobs[queries] for index, queries in self._queries_by_request.items()}
