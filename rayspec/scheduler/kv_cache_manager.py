"""Decides which requests hold the target's KV blocks: growth, swapping to host memory, and preemption."""

from collections.abc import Callable

import numpy as np

from rayspec.kv_cache.block_pool import extend_hashes
from rayspec.kv_cache.connector import KVConnector
from rayspec.protocol import BLOCK_SIZE, NO_SLOTS, Array, blocks_for
from rayspec.scheduler.limits import Limits
from rayspec.scheduler.mirror import Mirror
from rayspec.scheduler.outputs import Outputs
from rayspec.scheduler.request import Request
from rayspec.scheduler.table import RequestTable
from rayspec.scheduler.totals import Totals


class KVCacheManager:
    """Gives KV blocks to requests, and takes them back.

    A request that is swapped out keeps its slot, so the workers forget nothing of it but its blocks.
    The target runs its steps in order, so a block can go to another request while a step in flight still uses it.
    """

    def __init__(
        self,
        limits: Limits,
        table: RequestTable,
        outputs: Outputs,
        totals: Totals,
        connector: KVConnector,
        requeue: Callable[[Request], None],
    ) -> None:
        """`requeue` is given each request that loses its slot, to be computed again later."""
        self.cache = limits.cache_group()
        self.mirrors: list[Mirror] = []
        self.num_swapped = 0  # blocks in host memory
        self.starved = False  # a request with a slot lacks blocks
        self._limits, self._table, self._outputs, self._totals = limits, table, outputs, totals
        self._connector, self._requeue = connector, requeue
        self._host_blocks = table.add_column(0)

    def make_room(self, order: Array, may_preempt: bool) -> Array | None:
        """Give the first `max_running` requests the blocks for their next token, and return those that have them.

        Returns None if that needs a preemption, which must wait for the steps in flight.
        """
        table, cache, most = self._table, self.cache, self._limits.max_running
        for index in table.swapped[order[:most]].nonzero()[0]:
            if (fits := self._swap_in(int(order[index]), order[index + 1 :], may_preempt)) is None:
                return None
            if not fits:
                break
        self.starved, order = bool(table.swapped[order].any()), order[~table.swapped[order]]
        slots = order[:most]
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
            if cache.num_blocks[slots[index]]:  # none if it has just been preempted
                self._preempt_for(slots[index : index + 1], order[index + 1 :])
        runnable = slots[cache.capacity(slots) >= lengths]
        self.starved |= len(runnable) < len(slots)
        return runnable

    def blocks_to_start(self, request: Request) -> int:
        """The free blocks that a request without a slot would take."""
        return int(self._shortage(request)[0]) + self.cache.num_free

    def fits(self, request: Request) -> bool:
        """Whether all of a request's tokens fit. If need be, blocks are taken back from draft tokens for it."""
        return bool(self._reclaim(lambda: self._shortage(request), NO_SLOTS, 0, False))

    def make_way(self, request: Request, outranked: Array, due: bool, may_preempt: bool) -> bool | None:
        """Swap out the last of `outranked` until a request fits, and return whether it does.

        Only a request that is `due` may have more than half of the host's memory filled. None means that it must wait
        for the steps in flight.
        """
        most = self._limits.swap_blocks // (1 if due else 2)
        return self._reclaim(lambda: self._shortage(request), outranked, most, may_preempt)

    def start(self, request: Request) -> tuple[int, int]:
        """Give a request that fits a slot and blocks. Returns the slot, and its tokens found in the prefix cache."""
        table, hashes = self._table, self._reusable(request)
        slot = table.add(request)
        computed = cached = self.cache.share_prefix(slot, hashes)
        self.cache.allocate(np.array([slot]), table.needed_length(np.array([slot])))
        if request.source.kv_source:
            computed, request.source.kv_source = int(table.num_tokens[slot]) - 1, None
            self._load(slot, cached, computed)
        if request.prompt_logprobs is not None:
            del request.prompt_logprobs[computed:]
        table.num_cached[slot] = table.num_computed[slot] = computed
        return slot, cached

    def reserve_lookahead(self, slots: Array, wanted: Array) -> Array:
        """Make room for up to `wanted` draft tokens, from free blocks alone, and return how many fit."""
        lengths, most = self._table.needed_length(slots), self._table.max_length[slots]
        wanted = np.minimum(wanted, self.cache.max_lookahead)
        self.cache.allocate(slots, np.minimum(lengths + wanted, most))
        capacity = self.cache.capacity(slots)
        return np.where(capacity >= most, wanted, np.minimum(wanted, capacity - lengths))

    def publish(self, slot: int, length: int) -> None:
        """Offer the full blocks among a request's first tokens to later requests."""
        if self._table.requests[slot].shares_prefix and length >= BLOCK_SIZE:
            self.cache.publish(slot, self._hashes(slot, length))

    def send(self, request: Request) -> None:
        """Have a request's KV sent to another replica. Every token but the last must have some."""
        if (slot := request.slot) is not None:
            if not self._table.swapped[slot]:
                self._save(slot, int(self._table.num_tokens[slot]) - 1)
            self._leave_host(slot)
        request.source.kv_source = None
        self._connector.send(request.id)

    def release(self, request: Request) -> None:
        """Take back all that a request holds: its slot, its blocks, and its KV in host memory."""
        slot = request.slot
        if request.source.kv_source or (slot is not None and self._table.swapped[slot]):
            self._connector.discard(request.id)
        if slot is not None:
            if self.cache.num_blocks[slot]:
                self.publish(slot, self._table.num_computed[slot])
            self._leave_host(slot)
            self.cache.free(slot)
            self._table.remove(slot)

    def _preempt_for(self, slot: Array, later: Array) -> None:
        """Preempt the last of the `later` requests until this one has a block for its next token."""
        table, cache, limits, length = self._table, self.cache, self._limits, self._table.needed_length(slot)
        for last in later[cache.num_blocks[later] > 0][::-1].tolist():
            if cache.fits(slot, length):
                break
            computed = table.num_computed[last]
            if computed >= limits.least_swap and self.num_swapped + self._size_on_host(last) <= limits.swap_blocks:
                self._swap_out(last)
            else:
                self._outputs.collect(np.array([last]))  # its caller must not wait for tokens that are done
                self._count_preemption(request := table.requests[last])
                self.release(request)
                self._requeue(request)
        if cache.fits(slot, length):
            cache.allocate(slot, length)

    def _reclaim(self, shortage: Callable[[], Array], later: Array, most: int, may_preempt: bool) -> bool | None:
        """Free enough to cover a `CacheGroup.shortage`, and return whether that worked.

        Draft tokens' blocks go first. Then the last of the `later` requests are swapped out, for as long as host memory
        holds at most `most` blocks. None means that swapping is needed, and must wait for the steps in flight.
        """
        table, cache = self._table, self.cache
        if (missing := shortage()).max() <= 0:
            return True
        lookahead = np.maximum(-cache.blocks_needed(table.running, table.needed_length(table.running)), 0)
        missing[0] -= lookahead.sum()
        victims, swapped = [], self.num_swapped
        for last in later[cache.num_blocks[later] > 0][::-1].tolist():
            if missing.max() <= 0 or (swapped := swapped + self._size_on_host(last)) > most:
                break
            victims.append(last)
            missing -= cache.freed_by(last, int(table.num_tokens[last]))
        if missing.max() > 0:
            return False
        if victims and not may_preempt:
            return None
        self._free_lookahead()
        for last in victims:
            self._swap_out(last)
        return bool(shortage().max() <= 0)  # a victim may have held the prefix that was to be shared

    def _swap_out(self, slot: int) -> None:
        table, computed = self._table, int(self._table.num_computed[slot])
        self._save(slot, computed)
        self.publish(slot, computed)
        self.cache.free(slot)
        for mirror in self.mirrors:
            mirror.num_blocks[slot] = mirror.num_hybrid_blocks[slot] = 0
        table.swapped[slot], self._host_blocks[slot] = True, self._size_on_host(slot)
        self.num_swapped += int(self._host_blocks[slot])
        self._totals.peak_swap_bytes = max(self._totals.peak_swap_bytes, self.num_swapped * self._limits.block_bytes)
        self._count_preemption(table.requests[slot])

    def _swap_in(self, slot: int, later: Array, may_preempt: bool) -> bool | None:
        """Bring a request's KV back, in place of that of `later` requests if need be. Returns as `_reclaim` does."""
        table, cache, slots = self._table, self.cache, np.array([slot])
        computed, length = int(table.num_computed[slot]), table.needed_length(slots)
        hashes = self._hashes(slot, computed) if self._limits.prefix_cache else []
        # So that it is not preempted again at once, each running request can take another block.
        running = min(int(np.count_nonzero(cache.num_blocks)), self._limits.max_running)
        headroom = min(running, cache.size - int(blocks_for(length[0])))

        def shortage() -> Array:
            return cache.shortage(hashes, int(length[0])) + np.array([headroom, 0])

        if fits := self._reclaim(shortage, later, self._limits.swap_blocks, may_preempt):
            cached = cache.share_prefix(slot, hashes)
            cache.allocate(slots, length)
            self._load(slot, cached, computed)
            self._leave_host(slot)
        return fits

    def _shortage(self, request: Request) -> Array:
        length = min(len(request.tokens) + request.reserved, request.max_length)
        return self.cache.shortage(self._reusable(request), length)

    def _size_on_host(self, slot: int) -> int:
        return int(blocks_for(self._table.num_computed[slot])) + self._limits.state_blocks

    def _save(self, slot: int, length: int) -> None:
        hybrid_blocks = self.cache.hybrid_blocks_to_save(slot, length)
        self._connector.save(self._table.requests[slot].id, self._blocks(slot, length), hybrid_blocks)

    def _load(self, slot: int, start: int, end: int) -> None:
        first, hybrid_blocks = start // BLOCK_SIZE, self.cache.hybrid_blocks_to_load(slot, end)
        self._connector.load(self._table.requests[slot].id, first, self._blocks(slot, end)[first:], hybrid_blocks)

    def _leave_host(self, slot: int) -> None:
        self.num_swapped -= int(self._host_blocks[slot])
        self._table.swapped[slot], self._host_blocks[slot] = False, 0

    def _count_preemption(self, request: Request) -> None:
        request.stats.preemptions += 1
        self._totals.preemptions += 1

    def _free_lookahead(self) -> None:
        """Take back the blocks that only draft tokens could use. They are cheaper to lose than a request's cache."""
        self.cache.shrink(running := self._table.running, self._table.needed_length(running))
        for mirror in self.mirrors:
            np.minimum(mirror.num_blocks, self.cache.num_blocks, out=mirror.num_blocks)
            np.minimum(mirror.num_hybrid_blocks, self.cache.num_hybrid_blocks, out=mirror.num_hybrid_blocks)

    def _reusable(self, request: Request) -> list[bytes]:
        """The hashes of the blocks that may come from the prefix cache.

        The last token must run, and so must those whose prompt logprobs are still wanted.
        """
        if not self._limits.prefix_cache:
            return []
        tokens = len(request.tokens) - 1 if request.prompt_logprobs is None else len(request.prompt_logprobs)
        return extend_hashes(request.hashes, request.source.cache_key, request.tokens)[: tokens // BLOCK_SIZE]

    def _hashes(self, slot: int, length: int) -> list[bytes]:
        request = self._table.requests[slot]
        hashes = extend_hashes(request.hashes, request.source.cache_key, self._table.row(slot)[:length])
        return hashes[: length // BLOCK_SIZE]

    def _blocks(self, slot: int, length: int) -> list[int]:
        return self.cache.block_tables.data[slot, : blocks_for(length)].tolist()
