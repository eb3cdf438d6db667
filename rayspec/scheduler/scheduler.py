"""Chooses the requests and tokens of each forward pass of the target, and commits what it gives."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rayspec.errors import RequestError
from rayspec.kv_cache.connector import KVConnector, NullConnector
from rayspec.protocol import BLOCK_SIZE, Array, EngineRequest, Snapshots, Spans, Stats, StepOutput
from rayspec.scheduler.admission import Admission
from rayspec.scheduler.kv_cache_manager import KVCacheManager
from rayspec.scheduler.limits import Limits
from rayspec.scheduler.mirror import Mirror
from rayspec.scheduler.outputs import Outputs
from rayspec.scheduler.policy import SchedulingPolicy
from rayspec.scheduler.request import Request
from rayspec.scheduler.table import RequestTable
from rayspec.scheduler.totals import Totals


@dataclass(slots=True)
class Batch:
    """The requests of one step. Those that decode come first."""

    slots: Array
    serials: Array
    chunks: Array  # see `Step`
    max_new: Array  # the most tokens that each can get: its draft tokens and one more, or none in mid-prefill
    num_decoding: int
    snapshots: Snapshots | None


class Scheduler:
    """One replica's requests, from their arrival to their last output.

    For each step of the target, an executor calls `ready` and `schedule`, and then `update` with the step's output.
    """

    def __init__(self, limits: Limits, clock: Callable[[], float], connector: KVConnector | None = None) -> None:
        self.limits = limits
        self.clock = clock
        self.totals = Totals()
        self.requests: dict[str, Request] = {}  # the unfinished ones
        self.table = RequestTable(limits.num_slots)
        self.outputs = Outputs(self.table)
        self.policy = SchedulingPolicy(limits, self.table, clock)
        self.kv = KVCacheManager(
            limits, self.table, self.outputs, self.totals, connector or NullConnector(), self._requeue
        )
        self.admission = Admission(limits, self.table, self.kv, self.policy, self.totals, clock)
        self.target_mirror = self.add_mirror()
        self.num_in_flight = 0  # batches

    @property
    def has_news(self) -> bool:
        """Whether the router should hear of the last step at once.

        It need not if every request runs, and the step only added tokens that no caller is waiting for.
        """
        all_run = not (self.admission.waiting or self.kv.num_swapped) and len(self.requests) <= self.limits.max_running
        return not all_run or self.outputs.are_awaited

    def add_mirror(self) -> Mirror:
        """Start to track one more worker's copy of the table."""
        self.kv.mirrors.append(Mirror(self.table, self.kv.cache))
        return self.kv.mirrors[-1]

    def add(self, source: EngineRequest) -> Request:
        """Queue a request. Raises RequestError if it could never fit, or if its id is in use."""
        capacity = min(self.limits.max_positions, self.limits.blocks * BLOCK_SIZE)
        prompt, length = len(source.prompt), len(source.prompt) + len(source.output)
        if not prompt or prompt + source.max_tokens > capacity:
            raise RequestError(
                f"A prompt of {prompt} tokens and {source.max_tokens} new ones must be non-empty and fit in "
                f"{capacity}. Shorten the prompt or lower max_tokens."
            )
        if source.id in self.requests:
            raise RequestError(f"The request id {source.id} is in use. Give each request its own.")
        now, max_length = self.clock(), prompt + source.max_tokens
        if source.prefill_only:  # a length head that reads the draft model predicts only in a round that drafts
            max_length = min(max_length, length + (3 if self.limits.predictor == "draft" else 1))
        stats = Stats(prompt_tokens=prompt, generated_tokens=len(source.output))
        last_token = now - source.silence if source.output else math.inf
        request = Request(source, stats, now - source.age, last_token, max_length, length)
        if source.sampling.prompt_logprobs is not None and not source.output:
            request.prompt_logprobs = []
        if not self.requests:
            self.policy.note_start()
        self.requests[source.id] = request
        self.admission.enqueue(request)
        return request

    def abort(self, request_id: str, error: str | None = None) -> None:
        """End a request at once. The outputs of its steps in flight are dropped."""
        if request := self.requests.get(request_id):
            self._finish(request, "error" if error else "abort", error)

    def give_back(self, request_ids: list[str]) -> None:
        """End those of these requests that do not run, so that the router can start them on another replica."""
        if not request_ids:
            return
        table, paused = self.table, self.admission.paused(self.policy.order())
        for request in filter(None, map(self.requests.get, request_ids)):
            slot = request.slot
            if request.by_drafter is not None and (slot is not None or len(request.tokens) > request.num_reported):
                continue  # it is reported in whole reasoning steps, and may be in the middle of one
            if slot is None:
                self._finish(request, "transfer" if request.source.kv_source else "returned")
            elif slot in paused:
                self._finish(request, "transfer" if table.is_decoding(np.array([slot]))[0] else "returned")

    def clear_prefix_cache(self) -> None:
        """Stop later requests from reusing any KV that has been computed so far."""
        self.kv.cache.clear_prefix_cache()
        for request in self.requests.values():
            request.shares_prefix &= request.slot is None and not request.source.kv_source

    def ready(self) -> Array | None:
        """Return the requests that can be in the next step, in order, and allocate their blocks.

        None if blocks are short. Then no step can be made until those in flight are back.
        """
        table, may_preempt = self.table, not self.num_in_flight
        if not self.admission.admit_by_pausing(may_preempt):
            return None
        runnable = self.kv.make_room(self.policy.order(), may_preempt)
        if runnable is None:
            return None
        ending = (table.num_pending[runnable] > 0) & (table.num_tokens[runnable] + 1 >= table.max_length[runnable])
        return runnable[~(ending | table.is_blocked(runnable))]

    def schedule(self, decoding: Array, lookahead: Array, prefilling: Array) -> Batch | None:
        """Make a batch of these decoding requests, with room for `lookahead` draft tokens each if there is any.

        It also prefills as much as the budget allows, of `prefilling` and then of waiting requests.
        """
        table, slots, chunks = self.table, decoding, np.ones_like(decoding)
        prefills = self._schedule_prefills(prefilling)
        max_new = self.kv.reserve_lookahead(decoding, lookahead) + 1
        if prefills:
            columns = zip((slots, chunks, max_new), zip(*prefills, strict=True), strict=True)
            slots, chunks, max_new = (np.append(*pair) for pair in columns)
        if not len(slots):
            return None
        table.num_pending[slots] += max_new
        cache, prefilled = self.kv.cache, slots[len(decoding) :]
        if self.limits.hybrid_blocks:
            ends = np.minimum(table.needed_length(decoding), cache.capacity(decoding))
            cache.prepare(decoding, table.num_computed[decoding], ends)
        snapshots = cache.end_step(prefilled, table.num_computed[prefilled])
        self.admission.note_step()
        self.num_in_flight += 1
        return Batch(slots, table.serial[slots], chunks, max_new, len(decoding), snapshots)

    def update(self, batch: Batch, output: StepOutput) -> None:
        """Commit a step's tokens, and finish the requests that they end."""
        table, alive = self.table, self.table.serial[batch.slots] == batch.serials
        slots, counts, sampled = batch.slots[alive], output.counts[alive], batch.max_new[alive] > 0
        lengths, tokens = table.num_tokens[slots], output.token_ids[alive.repeat(output.counts)]
        table.tokens.write(Spans(slots, lengths, counts, tokens))
        table.num_tokens[slots] += counts
        self.target_mirror.num_tokens[slots] += counts  # the worker has committed them itself
        table.num_computed[slots] += counts
        table.num_pending[slots] -= batch.max_new[alive]
        table.remaining[slots] = np.maximum(table.remaining[slots] - counts, 0)
        table.last_token[slots[counts > 0]] = self.clock()
        self.num_in_flight -= 1
        self.policy.note_step()

        self.totals.generated_tokens += len(tokens)
        wrote = output.counts > 0
        wrote[output.kept] = False  # the target only scored those tokens
        table.stats["rounds"][slots] += wrote[alive] & (lengths > table.prompt_length[slots])
        table.stats["target_seconds"][slots] += output.timing.seconds
        if output.acceptance_stats:
            table.stats["drafted_tokens"][slots] += (drafted := output.num_drafted[alive])
            table.stats["accepted_tokens"][slots] += (accepted := output.num_accepted[alive])
            self.totals.count_drafts(drafted, accepted)
        if output.remaining is not None:
            table.predict(slots, output.remaining[alive])
        self._keep_logprobs(batch, alive, output)

        ended = output.stopped[alive] | (sampled & (lengths + counts >= table.max_length[slots]))
        for index in alive.nonzero()[0][ended]:
            self._finish(table.requests[batch.slots[index]], "stop" if output.stopped[index] else "length")
        for index, error in output.errors.items():
            if table.serial[batch.slots[index]] == batch.serials[index]:
                self._finish(table.requests[batch.slots[index]], "error", error.message, error.bad_request)

    def commit(self, request: Request, tokens: list[int]) -> None:
        """Append tokens that did not come from the target to a running request with no step in flight."""
        table, slot = self.table, request.slot
        assert slot is not None
        table.tokens.write_row(slot, table.num_tokens[slot], tokens)
        table.num_tokens[slot] += len(tokens)
        table.last_token[slot] = self.clock()
        self.totals.generated_tokens += len(tokens)
        if tokens[-1] in request.source.sampling.stop_token_ids:
            self._finish(request, "stop")
        elif table.num_tokens[slot] >= request.max_length:
            self._finish(request, "length")

    def hold(self, request: Request, held: bool, *, prefills: bool = False, reserved: int = 0) -> None:
        """Keep the target from decoding a request, or let it go on.

        With `prefills`, the target still prefills a held request. `reserved` is the number of further tokens that its
        blocks must hold, for a reasoning step that the target is to score.
        """
        request.held, request.prefills, request.reserved = held, prefills, reserved
        if (slot := request.slot) is not None:
            self.table.held[slot], self.table.prefills[slot], self.table.reserved[slot] = held, prefills, reserved

    def _schedule_prefills(self, running: Array) -> list[tuple[int, int, int]]:
        """Spend the prefill budget, and return each chunk's slot, its length, and whether it ends the prefill."""
        table, budget, chunks = self.table, self.limits.prompt_chunk, []
        slots = itertools.chain(running.tolist(), iter(self.admission.admit, None))
        while budget and (slot := next(slots, None)) is not None:
            if not table.is_blocked(slot):
                start, length = int(table.num_computed[slot]), int(table.num_tokens[slot])
                end = self.kv.cache.chunk_end(slot, start, min(length - int(table.held[slot]), start + budget))
                self.kv.cache.prepare(*np.array([[slot], [start], [end]]))
                chunks.append((slot, end - start, int(end == length)))
                budget -= end - start
                table.num_computed[slot] = min(end, length - 1)  # the last token may be deferred, and run again
                # A pass writes all its KV before it reads any, so the next request can share these in the same step.
                # But the last token before a reasoning step waits for a later pass if that step has to.
                self.kv.publish(slot, min(end, length - 1) if table.reserved[slot] else end)
        return chunks

    def _keep_logprobs(self, batch: Batch, alive: Array, output: StepOutput) -> None:
        for index, logprobs in output.logprobs.items():
            if alive[index]:
                self.table.requests[batch.slots[index]].logprobs += logprobs
        for index, logprobs in output.prompt_logprobs.items():
            if alive[index] and (known := self.table.requests[batch.slots[index]].prompt_logprobs) is not None:
                known += logprobs

    def _requeue(self, request: Request) -> None:
        self.admission.enqueue(request)

    def _finish(self, request: Request, reason: str, error: str | None = None, bad_request: bool = False) -> None:
        source = request.source
        if request.slot is None:
            self.admission.waiting.remove(request)
        if reason == "length" and request.max_length < len(source.prompt) + source.max_tokens:
            reason = "transfer"
        if reason == "transfer":
            self.kv.send(request)
        self.kv.release(request)
        request.finished = True
        del self.requests[request.id]
        self.outputs.finish(request, reason, error, bad_request)
