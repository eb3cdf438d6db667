"""Chooses the requests and tokens of each forward pass of the target, and commits the tokens that the pass gives."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from rayspec.errors import RequestError
from rayspec.kv_cache.connector import KVConnector, NullConnector
from rayspec.protocol import BLOCK_SIZE, Array, EngineRequest, Snapshots, Spans, Stats, StepOutput
from rayspec.scheduler.admission import Admission
from rayspec.scheduler.kv_cache_manager import KVCacheManager
from rayspec.scheduler.length_prediction import LengthPredictions
from rayspec.scheduler.limits import Limits
from rayspec.scheduler.mirror import Mirror
from rayspec.scheduler.outputs import Outputs
from rayspec.scheduler.policy import SchedulingPolicy
from rayspec.scheduler.request import Request
from rayspec.scheduler.rule_hooks import RuleConstraints
from rayspec.scheduler.table import RequestTable
from rayspec.scheduler.totals import Totals
from rayspec.scheduler.waiting_queue import WaitingQueue


@dataclass(slots=True)
class ReadyRequests:
    """The slots of the requests that can be in the next step, in the policy's order."""

    decoding: Array
    prefilling: Array


@dataclass(slots=True)
class Batch:
    """The requests of one step. Each array has an entry for each request, and the decoding requests come first."""

    slots: Array
    serials: Array  # See `RequestTable.serial`.
    num_scheduled_tokens: Array  # The uncomputed tokens to run, without the draft tokens.
    max_new_tokens: Array  # A request can get its draft tokens and one more token, but nothing in mid-prefill.
    num_decoding: int
    snapshots: Snapshots | None

    @property
    def num_lookahead_tokens(self) -> Array:
        """The draft tokens for which each decoding request has room."""
        return self.max_new_tokens[: self.num_decoding] - 1


@dataclass(slots=True)
class _PrefillChunk:
    slot: int
    num_tokens: int
    max_new_tokens: int  # It is 1 for the chunk that ends the prefill, and 0 for the earlier chunks.


class Scheduler:
    """Keeps one replica's requests, from their arrival to their last output.

    For each step of the target, an executor calls `ready` and `schedule`, and then `update` with the step's output.
    """

    def __init__(self, limits: Limits, clock: Callable[[], float], connector: KVConnector | None = None) -> None:
        self.limits = limits
        self.clock = clock
        self.totals = Totals()
        self.requests: dict[str, Request] = {}  # The unfinished requests, by id.

        self.table = RequestTable(limits.num_slots, limits.draft_window)
        self.predictions = LengthPredictions(limits, self.table)
        self.outputs = Outputs(self.table, self.predictions)
        self.policy = SchedulingPolicy(limits, self.table, self.predictions, clock)
        self.waiting = WaitingQueue(limits, self.policy)
        self.kv = KVCacheManager(
            limits, self.table, self.waiting, self.outputs, self.totals, connector or NullConnector()
        )
        self.admission = Admission(limits, self.table, self.waiting, self.kv, self.policy, self.totals, clock)
        self.target_mirror = self.add_mirror()
        self._num_batches_in_flight = 0

    @property
    def has_news(self) -> bool:
        """Whether the router should hear of the last step at once.

        The router need not, if every request runs and the step only added tokens in the middle of their answers.
        """
        if self.waiting or self.kv.num_swapped or len(self.requests) > self.limits.max_running:
            return True
        return self.outputs.have_start_or_end

    def add_mirror(self) -> Mirror:
        """Start to track one more worker's copy of the table."""
        mirror = Mirror(self.table, self.kv.cache)
        self.kv.mirrors.append(mirror)
        return mirror

    # The router's commands

    def add(self, source: EngineRequest) -> Request:
        """Queue a request. Raises RequestError if the request could never fit, or if its id is in use."""
        self._validate(source)
        now = self.clock()
        num_tokens = len(source.prompt) + len(source.output)

        max_length = len(source.prompt) + source.max_tokens
        if source.prefill_only:
            max_length = min(max_length, num_tokens + self.predictions.num_tokens_before_transfer)

        request = Request(
            source=source,
            stats=Stats(prompt_tokens=len(source.prompt), generated_tokens=len(source.output)),
            arrival_time=now - source.age,
            max_length=max_length,
            last_token_time=math.inf,
            num_reported=num_tokens,
        )
        if source.output:
            request.last_token_time = now - source.silence
        elif source.sampling.prompt_logprobs is not None:
            request.unreported_prompt_logprobs = []

        if not self.requests:
            self.policy.note_start()
        self.requests[source.id] = request
        self.waiting.add(request)
        return request

    def abort(self, request_id: str, error: str | None = None) -> None:
        """End a request at once. The request's tokens from the steps in flight are dropped."""
        request = self.requests.get(request_id)
        if request is None:
            return
        if error:
            self._finish(request, "error", error)
        else:
            self._finish(request, "abort")

    def give_back(self, request_ids: list[str]) -> None:
        """End those of these requests that do not run, so that the router can start them on another replica.

        A request takes its KV along if its prefill is over.
        """
        if not request_ids:
            return
        paused_slots = self.admission.paused_slots(self.policy.order())
        for request_id in request_ids:
            request = self.requests.get(request_id)
            if request is None or not self._can_give_back(request, paused_slots):
                continue

            if request.slot is None:
                has_kv = bool(request.source.kv_source)
            else:
                has_kv = bool(self.table.is_decoding(np.array([request.slot]))[0])
            self._finish(request, "transfer" if has_kv else "returned")

    def clear_prefix_cache(self) -> None:
        """Stop later requests from reusing any KV that has been computed so far."""
        self.kv.cache.clear_prefix_cache()
        for request in self.requests.values():
            if request.slot is not None or request.source.kv_source:
                request.shares_prefix = False

    # One step of the target

    def ready(self) -> ReadyRequests | None:
        """Choose the requests that can be in the next step, and allocate the blocks for their next token.

        Returns None if blocks are short. Then no step can be scheduled until the steps in flight are back.
        """
        table = self.table
        may_preempt = self._num_batches_in_flight == 0
        if not self.admission.admit_by_pausing(may_preempt):
            return None
        slots = self.kv.allocate_running(self.policy.order(), may_preempt)
        if slots is None:
            return None

        is_in_flight = table.num_pending[slots] > 0
        needs_only_one_token = table.num_tokens[slots] + 1 >= table.max_length[slots]
        is_about_to_finish = is_in_flight & needs_only_one_token
        slots = slots[~(is_about_to_finish | table.is_blocked(slots))]

        is_decoding = table.is_decoding(slots)
        return ReadyRequests(decoding=slots[is_decoding], prefilling=slots[~is_decoding])

    def schedule(self, ready: ReadyRequests, num_lookahead_tokens: Array) -> Batch | None:
        """Make a batch, or return None if there is nothing to run.

        The batch has all the decoding requests, each with room for its `num_lookahead_tokens` draft tokens as far as
        blocks are free. The prefill budget goes to the prefilling requests first, and then to the waiting requests.
        """
        table = self.table
        cache = self.kv.cache
        decoding = ready.decoding
        chunks = self._schedule_prefills(ready.prefilling)

        slots = decoding
        num_scheduled_tokens = np.ones_like(decoding)
        max_new_tokens = self.kv.reserve_lookahead(decoding, num_lookahead_tokens) + 1
        if chunks:
            slots = np.append(slots, [chunk.slot for chunk in chunks])
            num_scheduled_tokens = np.append(num_scheduled_tokens, [chunk.num_tokens for chunk in chunks])
            max_new_tokens = np.append(max_new_tokens, [chunk.max_new_tokens for chunk in chunks])
        if len(slots) == 0:
            return None
        table.num_pending[slots] += max_new_tokens

        if self.limits.hybrid_blocks:
            ends = np.minimum(table.needed_length(decoding), cache.capacity(decoding))
            cache.prepare(decoding, starts=table.num_computed[decoding], ends=ends)
        prefill_slots = slots[len(decoding) :]
        snapshots = cache.end_step(prefill_slots, table.num_computed[prefill_slots])

        self.waiting.mark_passed_over()
        self._num_batches_in_flight += 1
        return Batch(
            slots=slots,
            serials=table.serial[slots],
            num_scheduled_tokens=num_scheduled_tokens,
            max_new_tokens=max_new_tokens,
            num_decoding=len(decoding),
            snapshots=snapshots,
        )

    def update(self, batch: Batch, output: StepOutput, unsampled_rows: Sequence[int] = ()) -> None:
        """Commit a step's tokens, and finish the requests that those tokens end.

        The acceptance rule names the batch's `unsampled_rows`, whose tokens the target only scored. For those
        requests the step does not count as a round.
        """
        table = self.table
        self._num_batches_in_flight -= 1
        self.policy.note_step()

        # A request may have ended while the step was in flight, and its slot may have gone to another request.
        is_live = table.has_same_request(batch.slots, batch.serials)
        slots = batch.slots[is_live]
        max_new_tokens = batch.max_new_tokens[is_live]
        num_new_tokens = output.counts[is_live]
        new_token_ids = output.token_ids[is_live.repeat(output.counts)]
        self._count_step(slots, is_live, output, unsampled_rows)

        table.tokens.write(Spans(slots, table.num_tokens[slots], num_new_tokens, new_token_ids))
        table.num_tokens[slots] += num_new_tokens
        table.num_computed[slots] += num_new_tokens
        table.num_pending[slots] -= max_new_tokens
        table.last_token_time[slots[num_new_tokens > 0]] = self.clock()
        self.target_mirror.num_tokens[slots] += num_new_tokens  # The worker has committed the tokens itself.
        self.totals.generated_tokens += len(new_token_ids)

        self.predictions.count_down(slots, num_new_tokens)
        if output.remaining is not None:
            self.predictions.revise(slots, output.remaining[is_live])
        self._keep_logprobs(batch, is_live, output)

        is_at_max_length = (max_new_tokens > 0) & (table.num_tokens[slots] >= table.max_length[slots])
        is_finished = output.stopped[is_live] | is_at_max_length
        for row in is_live.nonzero()[0][is_finished]:
            request = table.requests[batch.slots[row]]
            self._finish(request, "stop" if output.stopped[row] else "length")

        for row, error in output.errors.items():
            slot = batch.slots[row]
            if table.serial[slot] == batch.serials[row]:
                self._finish(table.requests[slot], "error", error.message, error.bad_request)

    # For an acceptance rule that drives requests itself

    def constrain(self, request: Request, constraints: RuleConstraints) -> None:
        """Replace the constraints on the target's work for a request."""
        request.constraints = constraints
        if request.slot is not None:
            self.table.set_constraints(request.slot, constraints)

    def append_tokens(self, request: Request, token_ids: list[int]) -> None:
        """Commit tokens that did not come from the target. The request must have a slot, and no step in flight."""
        table = self.table
        slot = request.slot
        assert slot is not None

        table.tokens.write_row(slot, table.num_tokens[slot], token_ids)
        table.num_tokens[slot] += len(token_ids)
        table.last_token_time[slot] = self.clock()
        self.totals.generated_tokens += len(token_ids)

        if token_ids[-1] in request.source.sampling.stop_token_ids:
            self._finish(request, "stop")
        elif table.num_tokens[slot] >= request.max_length:
            self._finish(request, "length")

    # Helpers

    def _validate(self, source: EngineRequest) -> None:
        capacity = min(self.limits.max_positions, self.limits.blocks * BLOCK_SIZE)
        num_prompt_tokens = len(source.prompt)
        if num_prompt_tokens == 0 or num_prompt_tokens + source.max_tokens > capacity:
            raise RequestError(
                f"A prompt of {num_prompt_tokens} tokens and {source.max_tokens} new ones must be non-empty and fit in "
                f"{capacity}. Shorten the prompt or lower max_tokens."
            )
        if source.id in self.requests:
            raise RequestError(f"The request id {source.id} is in use. Give each request its own.")

    def _can_give_back(self, request: Request, paused_slots: Array) -> bool:
        if request.rule_state is not None:
            # Only the rule knows when the request's tokens can be reported, so the request must have none to report.
            return request.slot is None and len(request.tokens) <= request.num_reported
        return request.slot is None or request.slot in paused_slots

    def _schedule_prefills(self, prefilling: Array) -> list[_PrefillChunk]:
        """Spend the prefill budget on these requests, and then on as many waiting requests as can be admitted."""
        token_budget = self.limits.prompt_chunk
        remaining_slots = iter(prefilling.tolist())
        chunks = []
        while token_budget > 0:
            slot = next(remaining_slots, None)
            if slot is None:
                slot = self.admission.admit()
            if slot is None:
                break
            if self.table.is_blocked(slot):
                continue

            chunk = self._schedule_prefill_chunk(slot, token_budget)
            chunks.append(chunk)
            token_budget -= chunk.num_tokens
        return chunks

    def _schedule_prefill_chunk(self, slot: int, token_budget: int) -> _PrefillChunk:
        table = self.table
        cache = self.kv.cache
        num_tokens = int(table.num_tokens[slot])
        last_position = num_tokens - 1

        start = int(table.num_computed[slot])
        end = min(num_tokens, start + token_budget)
        if table.is_deferred[slot]:
            end = min(end, last_position)
        end = cache.chunk_end(slot, start, end)
        cache.prepare(np.array([slot]), starts=np.array([start]), ends=np.array([end]))

        # The last token does not count as computed. The worker may put off sampling, and then runs that token again.
        num_computed = min(end, last_position)
        table.num_computed[slot] = num_computed

        # A forward pass writes all its KV before it reads any, so the next request can share the chunk in this step.
        if table.num_rule_tokens[slot]:
            # If the rule's tokens have to wait for a later step, the last token waits with them.
            self.kv.publish(slot, num_computed)
        else:
            self.kv.publish(slot, end)

        return _PrefillChunk(slot, num_tokens=end - start, max_new_tokens=1 if end == num_tokens else 0)

    def _count_step(self, slots: Array, is_live: Array, output: StepOutput, unsampled_rows: Sequence[int]) -> None:
        """Add a step to the statistics, before its tokens are committed. `slots` are the step's live slots."""
        table = self.table
        has_sampled = output.counts > 0
        for row in unsampled_rows:
            has_sampled[row] = False

        # The step that ends the prefill is not a round.
        had_output = table.num_tokens[slots] > table.prompt_length[slots]
        table.stats["rounds"][slots[has_sampled[is_live] & had_output]] += 1
        table.stats["target_seconds"][slots] += output.timing.seconds

        if output.acceptance_stats:
            num_drafted = output.num_drafted[is_live]
            num_accepted = output.num_accepted[is_live]
            table.stats["drafted_tokens"][slots] += num_drafted
            table.stats["accepted_tokens"][slots] += num_accepted
            self.totals.count_drafts(num_drafted, num_accepted)

    def _keep_logprobs(self, batch: Batch, is_live: Array, output: StepOutput) -> None:
        """Keep a step's logprobs in their requests, until the next outputs are made."""
        for row, logprobs in output.logprobs.items():
            if is_live[row]:
                request = self.table.requests[batch.slots[row]]
                request.unreported_logprobs += logprobs

        for row, logprobs in output.prompt_logprobs.items():
            if is_live[row]:
                request = self.table.requests[batch.slots[row]]
                if request.unreported_prompt_logprobs is not None:
                    request.unreported_prompt_logprobs += logprobs

    def _finish(self, request: Request, reason: str, error: str | None = None, bad_request: bool = False) -> None:
        """Free all that a request holds, and make its last output."""
        if request.slot is None:
            self.waiting.remove(request)

        # A prefill replica stops a request early, and another replica goes on with the request.
        full_length = len(request.source.prompt) + request.source.max_tokens
        if reason == "length" and request.max_length < full_length:
            reason = "transfer"
        if reason == "transfer":
            self.kv.send(request)

        self.kv.release(request)
        request.is_finished = True
        del self.requests[request.id]
        self.outputs.finish(request, reason, error, bad_request)
