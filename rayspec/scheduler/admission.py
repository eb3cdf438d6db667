"""Starts the requests that wait for a slot, and says what more the replica can take."""

import bisect
from collections.abc import Callable

import numpy as np

from rayspec.protocol import BLOCK_SIZE, Array, blocks_for
from rayspec.scheduler.capacity import CapacityReport
from rayspec.scheduler.kv_cache_manager import KVCacheManager
from rayspec.scheduler.limits import Limits
from rayspec.scheduler.policy import SchedulingPolicy
from rayspec.scheduler.request import Request
from rayspec.scheduler.table import RequestTable
from rayspec.scheduler.totals import Totals

_PREFILL_CHUNKS = 4  # a replica takes no more prompts while it has this many chunks still to prefill
_LEAST_PREFILL = 1024  # or this many tokens, if that is more
_REPORTS_AHEAD = 2  # reports to the router, from a row falling free to its next request arriving
_MOST_PAUSABLE = 64  # requests that one report offers for pausing


class Admission:
    """The replica's own queue: the requests that are new to it, and those that were preempted and lost their slot."""

    def __init__(
        self,
        limits: Limits,
        table: RequestTable,
        kv: KVCacheManager,
        policy: SchedulingPolicy,
        totals: Totals,
        clock: Callable[[], float],
    ) -> None:
        self.waiting: list[Request] = []  # in order
        self._limits, self._table, self._kv, self._turns = limits, table, kv, policy
        self._totals, self._clock = totals, clock
        self._admitted = 0  # requests, since the last report
        self._turnover = 0.0  # the running mean of those admitted between two reports
        self._halted: set[str] = set()  # the requests that did not run, as of the last report

    def enqueue(self, request: Request) -> None:
        request.shares_prefix, request.key = self._limits.prefix_cache, self._turns.key(request)
        bisect.insort(self.waiting, request, key=lambda each: each.key)

    def admit(self) -> int | None:
        """Start the first waiting request and return its slot, if it needs no other to make way."""
        if self.waiting and self._has_place() and self._kv.fits(self.waiting[0]):
            return self._start()
        return None

    def admit_by_pausing(self, may_preempt: bool) -> bool:
        """Start the first waiting requests in place of those that they outrank, as many as one step can prefill.

        Returns False if that must wait until the steps in flight are back.
        """
        table, limits, policy = self._table, self._limits, self._turns
        while self.waiting and len(table.requests) < limits.num_slots:
            request = self.waiting[0]
            if not (request.source.head_start or policy.is_due(request)):
                break
            if self._has_place() and self._kv.fits(request):
                break
            order = policy.order()
            outranked = policy.outranked(request, order)
            ahead = np.setdiff1d(order, outranked)
            if len(ahead) >= limits.max_running or table.swapped[ahead].any() or not len(outranked):
                break
            if not policy.is_due(request) and (
                self._to_prefill(ahead) >= limits.prompt_chunk or self._kv.blocks_to_start(request) > self._spare(order)
            ):
                break
            if (fits := self._kv.make_way(request, outranked, policy.is_due(request), may_preempt)) is None:
                return False
            if not fits:
                break
            self._start()
        return True

    def room(self) -> CapacityReport:
        """Report what the replica can take now. Call it once for each report to the router."""
        table, limits, order = self._table, self._limits, self._turns.order()
        self._turnover += (self._admitted - self._turnover) / 8
        self._admitted = 0
        rows = limits.max_running - len(order) - len(self.waiting)
        needed = sum(blocks_for(len(each.tokens)) for each in self.waiting)
        unfilled = sum(len(each.tokens) for each in self.waiting if not each.source.kv_source)
        prefill = max(_PREFILL_CHUNKS * limits.prompt_chunk, _LEAST_PREFILL) - unfilled
        queue = min(limits.max_running, max(int(_REPORTS_AHEAD * self._turnover + 0.8), rows + len(self.waiting) > 0))
        room = CapacityReport(
            rows=rows,
            tokens=BLOCK_SIZE * (self._kv.cache.num_free - self._kv.num_swapped - needed),
            prefill_tokens=prefill - self._to_prefill(order[: limits.max_running]),
            queue=queue - len(self.waiting),
            slots=limits.num_slots - len(order) - len(self.waiting),
            pauses=self._turns.further_pauses() - len(self.waiting),
        )
        if room.pauses > 0 and len(order):
            priority_classes = self._turns.priority_classes(order) + [each.priority_class for each in self.waiting]
            room.pausable = sorted(priority_classes)[: limits.max_running][-_MOST_PAUSABLE:]
            past = order[self._turns.past_head_start(order)]
            held = self._kv.cache.num_blocks[past].sum() + self._kv.num_swapped
            swap = min(int(held), self._spare(order) - self._kv.cache.num_free + self._kv.num_swapped)
            room.swap_tokens = BLOCK_SIZE * swap
        halted = {table.requests[slot].id for slot in self.paused(order).tolist()}
        halted.update(each.id for each in self.waiting if each.passed_over)
        room.halted, room.resumed = sorted(halted - self._halted), sorted(self._halted - halted)
        self._halted = halted
        return room

    def paused(self, order: Array) -> Array:
        """The slots that do not run, and have no step in flight."""
        swapped = self._table.swapped[order]
        waits = swapped | ((~swapped).cumsum() > self._limits.max_running)
        return order[waits & (self._table.num_pending[order] == 0)]

    def note_step(self) -> None:
        """Note that a step has been made without the requests that still wait."""
        for request in self.waiting[: 2 * self._limits.max_running]:
            request.passed_over = True

    def _has_place(self) -> bool:
        limits = self._limits
        return len(self._table.requests) < min(limits.max_running, limits.num_slots) and not self._kv.starved

    def _spare(self, order: Array) -> int:
        """The blocks that are left for admitting by pausing, if half of the host's memory is used too.

        The other half is for swapping requests in and out. The running requests will grow, and at any time they are
        about half way.
        """
        growth = int(self._turns.predicted(order[: self._limits.max_running]).sum()) // (2 * BLOCK_SIZE)
        return self._kv.cache.num_free - self._kv.num_swapped + self._limits.swap_blocks // 2 - growth

    def _to_prefill(self, slots: Array) -> int:
        return int((self._table.num_tokens[slots] - self._table.num_computed[slots] - 1).sum())

    def _start(self) -> int:
        request, self._admitted = self.waiting.pop(0), self._admitted + 1
        slot, cached = self._kv.start(request)
        stats = request.stats
        if not stats.preemptions:
            stats.queue_seconds = self._clock() - request.arrived
        if not (stats.preemptions or request.source.output):
            stats.cached_tokens = cached
            self._totals.prompt_tokens += stats.prompt_tokens
            self._totals.cached_tokens += cached
        return slot
