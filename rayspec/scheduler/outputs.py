"""Gathers the tokens that callers have not been sent yet."""

import dataclasses
import math

from rayspec.protocol import Array, EngineOutput
from rayspec.scheduler.length_prediction import LengthPredictions
from rayspec.scheduler.request import Request
from rayspec.scheduler.table import RequestTable


class Outputs:
    """Makes the requests' outputs.

    New tokens wait in the table until they are taken, so a round makes no object for each request.
    """

    def __init__(self, table: RequestTable, predictions: LengthPredictions) -> None:
        self._table = table
        self._predictions = predictions
        self._outputs: list[EngineOutput] = []

    @property
    def have_start_or_end(self) -> bool:
        """Whether the next outputs have an answer's first tokens or its end."""
        if self._outputs:
            return True
        all_have_had_a_round = self._table.stats["rounds"][self._table.used_slots].all()
        return not all_have_had_a_round

    @property
    def are_streamed(self) -> bool:
        """Whether a caller reads its tokens as they come, to show them or to find a stop string."""
        return bool(self._table.is_streamed[self._table.used_slots].any())

    def take(self) -> list[EngineOutput]:
        """Return the outputs with each request's tokens since the last call."""
        self.collect(self._table.used_slots)
        outputs = self._outputs
        self._outputs = []
        return outputs

    def collect(self, slots: Array) -> None:
        """Flush those of these requests that have new tokens, except the requests that the acceptance rule flushes."""
        table = self._table
        has_new_tokens = table.num_tokens[slots] > table.num_reported[slots]
        self.flush(slots[has_new_tokens & ~table.is_rule_driven[slots]])

    def flush(self, slots: Array) -> None:
        """Make an output of each of these requests' new tokens."""
        if len(slots) == 0:
            return
        table = self._table
        starts = table.num_reported[slots]
        ends = table.num_tokens[slots]
        table.num_reported[slots] = ends

        new_tokens = table.tokens.read(slots, starts, ends - starts).lists()
        predictions = self._predictions.remaining[slots].tolist()
        for slot, token_ids, predicted_remaining in zip(slots.tolist(), new_tokens, predictions, strict=True):
            self._add(table.requests[slot], token_ids, predicted_remaining)

    def finish(self, request: Request, reason: str, error: str | None = None, bad_request: bool = False) -> None:
        """Make the last output of a request that has no slot."""
        token_ids = []
        if request.saved_tokens is not None:
            token_ids = request.saved_tokens[request.num_reported :].tolist()

        output = self._add(request, token_ids, request.predicted_remaining)
        output.finish_reason = reason
        output.error = error
        output.bad_request = bad_request
        output.stats = request.stats

    def _add(self, request: Request, token_ids: list[int], predicted_remaining: float) -> EngineOutput:
        output = EngineOutput(request.id, token_ids)
        if not math.isnan(predicted_remaining):
            output.remaining = predicted_remaining

        output.prompt_logprobs = request.unreported_prompt_logprobs
        request.unreported_prompt_logprobs = None
        if request.source.sampling.logprobs is not None:
            output.logprobs = request.unreported_logprobs
            request.unreported_logprobs = []

        if request.rule_state is not None:
            request.rule_state.annotate_output(output)

        # The front end may find a stop string in any output, and that output is then the last, which needs the stats.
        if request.source.stop and request.slot is not None:
            self._table.collect_stats(request.slot)
            output.stats = dataclasses.replace(request.stats)

        self._outputs.append(output)
        return output
