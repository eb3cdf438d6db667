"""Decides which requests hold the target's KV blocks: growth, swapping to host memory, and preemption."""

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from rayspec.kv_cache.block_pool import extend_hashes
from rayspec.kv_cache.connector import KVConnector
from rayspec.kv_cache.group import BlockCounts
from rayspec.protocol import BLOCK_SIZE, NO_SLOTS, Array, blocks_for
from rayspec.scheduler.limits import Limits
from rayspec.scheduler.mirror import Mirror
from rayspec.scheduler.outputs import Outputs
from rayspec.scheduler.request import Request
from rayspec.scheduler.table import RequestTable
from rayspec.scheduler.totals import Totals
from rayspec.scheduler.waiting_queue import WaitingQueue


class AllocStatus(Enum):
    """The outcome of an attempt to make room for a request."""

    OK = auto()
    NO_ROOM = auto()
    # Other requests would have to be preempted, and a preemption must wait until the steps in flight are back.
    AFTER_STEPS_IN_FLIGHT = auto()


@dataclass(slots=True)
class _Allocation:
    """The blocks that a request asks for, when the request starts or is swapped in."""

    block_hashes: list[bytes]  # These blocks may come from the prefix cache.
    num_tokens: int
    num_headroom_blocks: int = 0  # This many blocks must stay free afterwards.


class KVCacheManager:
    """Gives KV blocks to requests, and takes the blocks back.

    A request that is swapped out keeps its slot, so the workers forget nothing of that request but its blocks.
    The target runs its steps in order, so a block can go to another request while a step in flight still uses it.
    """

    def __init__(
        self,
        limits: Limits,
        table: RequestTable,
        waiting: WaitingQueue,
        outputs: Outputs,
        totals: Totals,
        connector: KVConnector,
    ) -> None:
        self.cache = limits.cache_group()
        self.mirrors: list[Mirror] = []
        self.num_swapped = 0  # The number of blocks in host memory.
        self.is_starved = False  # A request with a slot lacks blocks.
        self._limits = limits
        self._table = table
        self._waiting = waiting
        self._outputs = outputs
        self._totals = totals
        self._connector = connector
        self._num_host_blocks = table.add_column(0)

    # Running requests

    def allocate_running(self, order: Array, may_preempt: bool) -> Array | None:
        """Give the first `max_running` requests the blocks for their next token, and return those that have the blocks.

        Returns None if that needs a preemption, which must wait for the steps in flight.
        """
        table = self._table
        cache = self.cache
        max_running = self._limits.max_running

        for index in table.swapped[order[:max_running]].nonzero()[0]:
            status = self._swap_in(int(order[index]), order[index + 1 :], may_preempt)
            if status is AllocStatus.AFTER_STEPS_IN_FLIGHT:
                return None
            if status is AllocStatus.NO_ROOM:
                break

        is_swapped = table.swapped[order]
        self.is_starved = bool(is_swapped.any())
        on_device = order[~is_swapped]
        slots = on_device[:max_running]

        lengths = table.needed_length(slots)
        if (cache.capacity(slots) >= lengths).all():
            return slots
        if cache.fits(slots, lengths):
            cache.allocate(slots, lengths)
            return slots
        if not may_preempt:
            return None

        self._free_lookahead()
        for index in (cache.blocks_needed(slots, lengths) > 0).nonzero()[0]:
            was_just_preempted = cache.num_blocks[slots[index]] == 0
            if not was_just_preempted:
                self._preempt_for(int(slots[index]), on_device[index + 1 :])

        runnable = slots[cache.capacity(slots) >= lengths]
        if len(runnable) < len(slots):
            self.is_starved = True
        return runnable

    def reserve_lookahead(self, slots: Array, num_wanted: Array) -> Array:
        """Make room for up to `num_wanted` draft tokens each, from free blocks alone. Returns how many tokens fit."""
        lengths = self._table.needed_length(slots)
        max_lengths = self._table.max_length[slots]
        num_wanted = np.minimum(num_wanted, self.cache.max_lookahead)
        self.cache.allocate(slots, np.minimum(lengths + num_wanted, max_lengths))

        # The worker cuts a draft at the request's `max_length`, so blocks up to there are enough for any draft.
        capacity = self.cache.capacity(slots)
        num_that_fit = np.minimum(num_wanted, capacity - lengths)
        return np.where(capacity >= max_lengths, num_wanted, num_that_fit)

    def publish(self, slot: int, length: int) -> None:
        """Enter the full blocks of a request's first `length` tokens in the prefix cache."""
        if self._table.requests[slot].shares_prefix and length >= BLOCK_SIZE:
            self.cache.publish(slot, self._block_hashes(slot, length))

    # Waiting requests

    def num_blocks_to_start(self, request: Request) -> int:
        """Count the free blocks that a request without a slot would take."""
        shortage = self._shortage(self._allocation_to_start(request))
        return shortage.full_attention + self.cache.num_free

    def make_room(self, request: Request) -> bool:
        """Return whether all of a waiting request's tokens fit. Blocks are taken back from draft tokens if need be."""
        allocation = self._allocation_to_start(request)
        status = self._reclaim(allocation, candidates=NO_SLOTS, max_swapped=0, may_preempt=False)
        return status is AllocStatus.OK

    def make_room_by_swapping(self, request: Request, outranked: Array, is_due: bool, may_preempt: bool) -> AllocStatus:
        """Swap out the last of the `outranked` requests until a waiting request fits.

        More than half of the host memory is filled only for a request that is due for a turn.
        """
        max_swapped = self._limits.swap_blocks
        if not is_due:
            max_swapped //= 2
        return self._reclaim(self._allocation_to_start(request), outranked, max_swapped, may_preempt)

    def start(self, request: Request) -> int:
        """Give a slot and blocks to a request that fits. Returns the number of tokens found in the prefix cache."""
        table = self._table
        block_hashes = self._reusable_hashes(request)
        slot = table.add(request)
        slots = np.array([slot])

        num_prefix_tokens = self.cache.share_prefix(slot, block_hashes)
        self.cache.allocate(slots, table.needed_length(slots))

        num_computed = num_prefix_tokens
        if request.source.kv_source:
            # Another replica has sent the KV of every token but the last.
            request.source.kv_source = None
            num_computed = int(table.num_tokens[slot]) - 1
            self._load(slot, start=num_prefix_tokens, end=num_computed)

        if request.unreported_prompt_logprobs is not None:
            # The tokens that run again give their logprobs again.
            del request.unreported_prompt_logprobs[num_computed:]

        table.num_cached[slot] = num_computed
        table.num_computed[slot] = num_computed
        return num_prefix_tokens

    # Requests that leave

    def send(self, request: Request) -> None:
        """Have a request's KV sent to another replica. Every token but the last must have KV."""
        slot = request.slot
        if slot is not None:
            if not self._table.swapped[slot]:
                self._save(slot, int(self._table.num_tokens[slot]) - 1)
            self._free_host_blocks(slot)
        request.source.kv_source = None
        self._connector.send(request.id)

    def release(self, request: Request) -> None:
        """Take back all that a request holds: its slot, its blocks, and its KV in host memory."""
        slot = request.slot
        is_swapped = slot is not None and self._table.swapped[slot]
        if is_swapped or request.source.kv_source:
            self._connector.discard(request.id)
        if slot is None:
            return

        if self.cache.num_blocks[slot]:
            self.publish(slot, self._table.num_computed[slot])
        self._free_host_blocks(slot)
        self.cache.free(slot)
        self._table.remove(slot)

    # Preemption

    def _preempt_for(self, slot: int, later_slots: Array) -> None:
        """Preempt the last of the later requests until the request in `slot` has a block for its next token."""
        slots = np.array([slot])
        lengths = self._table.needed_length(slots)
        for victim in self._victims_among(later_slots):
            if self.cache.fits(slots, lengths):
                break
            if self._is_worth_swapping(victim):
                self._swap_out(victim)
            else:
                self._preempt_by_recompute(victim)

        if self.cache.fits(slots, lengths):
            self.cache.allocate(slots, lengths)

    def _reclaim(self, allocation: _Allocation, candidates: Array, max_swapped: int, may_preempt: bool) -> AllocStatus:
        """Free enough blocks for an allocation. Nothing is freed if all that may be freed is known to be too little.

        The blocks of draft tokens go first. Then the last of the `candidates` are swapped out, for as long as host
        memory holds at most `max_swapped` blocks.
        """
        table = self._table
        missing = self._shortage(allocation)
        if not missing.any_positive:
            return AllocStatus.OK

        num_spare_blocks = -self.cache.blocks_needed(table.used_slots, table.needed_length(table.used_slots))
        missing.full_attention -= int(np.maximum(num_spare_blocks, 0).sum())

        victims = []
        num_swapped_after = self.num_swapped
        for victim in self._victims_among(candidates):
            num_swapped_after += self._size_on_host(victim)
            if not missing.any_positive or num_swapped_after > max_swapped:
                break
            victims.append(victim)
            missing.subtract(self.cache.freed_by(victim, int(table.num_tokens[victim])))

        if missing.any_positive:
            return AllocStatus.NO_ROOM
        if victims and not may_preempt:
            return AllocStatus.AFTER_STEPS_IN_FLIGHT

        self._free_lookahead()
        for victim in victims:
            self._swap_out(victim)

        # Blocks can still be short, if a victim held the prefix that was to be shared.
        if self._shortage(allocation).any_positive:
            return AllocStatus.NO_ROOM
        return AllocStatus.OK

    def _victims_among(self, slots: Array) -> list[int]:
        """Return those of these slots that hold blocks, from the last to the first."""
        holders = slots[self.cache.num_blocks[slots] > 0]
        return holders[::-1].tolist()

    def _free_lookahead(self) -> None:
        """Take back the blocks that only draft tokens could use. They are cheaper to lose than a request's KV."""
        slots = self._table.used_slots
        self.cache.shrink(slots, self._table.needed_length(slots))
        for mirror in self.mirrors:
            mirror.forget_freed_blocks()

    def _preempt_by_recompute(self, slot: int) -> None:
        """Return a request to the waiting queue, to be computed again later."""
        request = self._table.requests[slot]
        self._outputs.collect(np.array([slot]))  # The caller must not wait for tokens that are already committed.
        self._count_preemption(request)
        self.release(request)
        self._waiting.add(request)

    def _count_preemption(self, request: Request) -> None:
        request.stats.preemptions += 1
        self._totals.preemptions += 1

    # Host memory

    def _is_worth_swapping(self, slot: int) -> bool:
        """Return whether a request is quicker to swap than to compute again, and fits in host memory."""
        if self._table.num_computed[slot] < self._limits.least_swap:
            return False
        return self.num_swapped + self._size_on_host(slot) <= self._limits.swap_blocks

    def _swap_out(self, slot: int) -> None:
        table = self._table
        num_computed = int(table.num_computed[slot])
        self._save(slot, num_computed)
        self.publish(slot, num_computed)
        self.cache.free(slot)
        for mirror in self.mirrors:
            mirror.forget_freed_blocks()

        num_host_blocks = self._size_on_host(slot)
        table.swapped[slot] = True
        self._num_host_blocks[slot] = num_host_blocks
        self.num_swapped += num_host_blocks

        swap_bytes = self.num_swapped * self._limits.block_bytes
        self._totals.peak_swap_bytes = max(self._totals.peak_swap_bytes, swap_bytes)
        self._count_preemption(table.requests[slot])

    def _swap_in(self, slot: int, later_slots: Array, may_preempt: bool) -> AllocStatus:
        """Bring a request's KV back from host memory. Later requests are swapped out if need be."""
        cache = self.cache
        slots = np.array([slot])
        lengths = self._table.needed_length(slots)
        num_tokens = int(lengths[0])
        num_computed = int(self._table.num_computed[slot])

        block_hashes = []
        if self._limits.prefix_cache:
            block_hashes = self._block_hashes(slot, num_computed)

        # Each running request must be able to take another block, or this request would be preempted again at once.
        num_running = min(int(np.count_nonzero(cache.num_blocks)), self._limits.max_running)
        num_headroom_blocks = min(num_running, cache.size - blocks_for(num_tokens))

        allocation = _Allocation(block_hashes, num_tokens, num_headroom_blocks)
        status = self._reclaim(allocation, later_slots, self._limits.swap_blocks, may_preempt)
        if status is AllocStatus.OK:
            num_prefix_tokens = cache.share_prefix(slot, block_hashes)
            cache.allocate(slots, lengths)
            self._load(slot, start=num_prefix_tokens, end=num_computed)
            self._free_host_blocks(slot)
        return status

    def _size_on_host(self, slot: int) -> int:
        """Count the blocks of host memory that a request takes while it is swapped out."""
        return int(blocks_for(self._table.num_computed[slot])) + self._limits.state_blocks

    def _save(self, slot: int, length: int) -> None:
        """Have the workers copy the KV of a request's first `length` tokens to host memory."""
        blocks = self._block_table(slot, length)
        hybrid_blocks = self.cache.hybrid_blocks_to_save(slot, length)
        self._connector.save(self._table.requests[slot].id, blocks, hybrid_blocks)

    def _load(self, slot: int, start: int, end: int) -> None:
        """Have the workers copy the KV of a request's tokens from `start` to `end` back from host memory."""
        first_block = start // BLOCK_SIZE
        blocks = self._block_table(slot, end)[first_block:]
        hybrid_blocks = self.cache.hybrid_blocks_to_load(slot, end)
        self._connector.load(self._table.requests[slot].id, first_block, blocks, hybrid_blocks)

    def _free_host_blocks(self, slot: int) -> None:
        self.num_swapped -= int(self._num_host_blocks[slot])
        self._num_host_blocks[slot] = 0
        self._table.swapped[slot] = False

    # Blocks and their hashes

    def _allocation_to_start(self, request: Request) -> _Allocation:
        num_tokens = len(request.tokens) + request.constraints.num_rule_tokens
        return _Allocation(self._reusable_hashes(request), min(num_tokens, request.max_length))

    def _shortage(self, allocation: _Allocation) -> BlockCounts:
        shortage = self.cache.shortage(allocation.block_hashes, allocation.num_tokens)
        shortage.full_attention += allocation.num_headroom_blocks
        return shortage

    def _reusable_hashes(self, request: Request) -> list[bytes]:
        """Return the hashes of a waiting request's blocks that may come from the prefix cache.

        The last token must run, and so must the tokens whose prompt logprobs are still wanted.
        """
        if not self._limits.prefix_cache:
            return []
        if request.unreported_prompt_logprobs is None:
            num_reusable_tokens = len(request.tokens) - 1
        else:
            num_reusable_tokens = len(request.unreported_prompt_logprobs)

        extend_hashes(request.block_hashes, request.source.cache_key, request.tokens)
        return request.block_hashes[: num_reusable_tokens // BLOCK_SIZE]

    def _block_hashes(self, slot: int, length: int) -> list[bytes]:
        """Return the hashes of the full blocks of an admitted request's first `length` tokens."""
        request = self._table.requests[slot]
        extend_hashes(request.block_hashes, request.source.cache_key, self._table.token_ids(slot)[:length])
        return request.block_hashes[: length // BLOCK_SIZE]

    def _block_table(self, slot: int, length: int) -> list[int]:
        return self.cache.block_tables.data[slot, : blocks_for(length)].tolist()
