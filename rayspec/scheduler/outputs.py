"""Gathers the tokens that callers have not been sent yet."""

import dataclasses
import math

from rayspec.protocol import Array, EngineOutput
from rayspec.scheduler.request import Request
from rayspec.scheduler.table import RequestTable


class Outputs:
    """Makes the requests' outputs.

    Tokens wait in the table until taken, so a round makes no object for each request.
    """

    def __init__(self, table: RequestTable) -> None:
        self._table = table
        self._ready: list[EngineOutput] = []

    @property
    def are_awaited(self) -> bool:
        """Whether a caller waits for the next outputs: a stream's tokens, an answer's first token, or its end."""
        table, slots = self._table, self._table.running
        return bool(self._ready or table.awaited[slots].any() or not table.stats["rounds"][slots].all())

    def take(self) -> list[EngineOutput]:
        """Return the outputs with each request's tokens since the last call."""
        self.collect(self._table.running)
        ready, self._ready = self._ready, []
        return ready

    def collect(self, slots: Array) -> None:
        """Flush those of these requests that have new tokens. A guided one is flushed only as each step ends."""
        table = self._table
        self.flush(slots[(table.num_tokens[slots] > table.num_reported[slots]) & ~table.guided[slots]])

    def flush(self, slots: Array) -> None:
        """Make an output of each of these requests' new tokens now."""
        if len(slots):
            table, starts = self._table, self._table.num_reported[slots]
            runs = table.tokens.read(slots, starts, table.num_tokens[slots] - starts).lists()
            table.num_reported[slots] = table.num_tokens[slots]
            for slot, tokens, remaining in zip(slots.tolist(), runs, table.remaining[slots].tolist(), strict=True):
                self._add(table.requests[slot], tokens, remaining)

    def finish(self, request: Request, reason: str, error: str | None = None, bad_request: bool = False) -> None:
        """Make the last output of a request that does not run."""
        tokens = [] if request.saved_tokens is None else request.saved_tokens[request.num_reported :].tolist()
        output = self._add(request, tokens, request.remaining)
        output.finish_reason, output.error, output.bad_request, output.stats = reason, error, bad_request, request.stats

    def _add(self, request: Request, tokens: list[int], remaining: float) -> EngineOutput:
        output = EngineOutput(request.id, tokens, remaining=None if math.isnan(remaining) else remaining)
        output.prompt_logprobs, request.prompt_logprobs = request.prompt_logprobs, None
        if request.source.sampling.logprobs is not None:
            output.logprobs, request.logprobs = request.logprobs, []
        if request.by_drafter is not None:
            output.drafter_tokens = len(tokens) * request.by_drafter
        if request.source.stop and request.slot is not None:
            self._table.collect_stats(request.slot)
            output.stats = dataclasses.replace(request.stats)
        self._ready.append(output)
        return output
