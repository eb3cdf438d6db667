"""Starts the requests that wait for a slot, and says what more the replica can take."""

from collections.abc import Callable

import numpy as np

from rayspec.protocol import BLOCK_SIZE, Array, blocks_for
from rayspec.scheduler.capacity import CapacityReport
from rayspec.scheduler.kv_cache_manager import AllocStatus, KVCacheManager
from rayspec.scheduler.limits import Limits
from rayspec.scheduler.policy import SchedulingPolicy
from rayspec.scheduler.request import Request
from rayspec.scheduler.table import RequestTable
from rayspec.scheduler.totals import Totals
from rayspec.scheduler.waiting_queue import WaitingQueue

# A replica takes no more prompts while it still has this many chunks to prefill, or this many tokens if that is more.
_PREFILL_BACKLOG_CHUNKS = 4
_MIN_PREFILL_BACKLOG_TOKENS = 1024

# This many reports go to the router between a row falling free and the row's next request arriving.
_REPORTS_UNTIL_REFILL = 2

# The number of admissions between two reports is a moving average over about this many reports.
_ADMISSION_RATE_WINDOW = 8

# One report offers at most this many requests for pausing.
_MAX_PAUSABLE = 64


class Admission:
    """Moves requests from the waiting queue into the request table."""

    def __init__(
        self,
        limits: Limits,
        table: RequestTable,
        waiting: WaitingQueue,
        kv: KVCacheManager,
        policy: SchedulingPolicy,
        totals: Totals,
        clock: Callable[[], float],
    ) -> None:
        self._limits = limits
        self._table = table
        self._waiting = waiting
        self._kv = kv
        self._policy = policy
        self._totals = totals
        self._clock = clock
        self._num_admitted_since_report = 0
        self._mean_admitted_per_report = 0.0
        self._waiting_ids: set[str] = set()  # These requests did not run, as of the last report.

    def admit(self) -> int | None:
        """Start the first waiting request and return its slot, unless another request would have to make way."""
        if self._waiting and self._fits_without_pausing(self._waiting.peek()):
            return self._start_first()
        return None

    def admit_by_pausing(self, may_preempt: bool) -> bool:
        """Start the first waiting requests in place of the requests that they outrank, as many as one step can prefill.

        Returns False if that must wait until the steps in flight are back.
        """
        while self._waiting and len(self._table.requests) < self._limits.num_slots:
            status = self._make_room_by_pausing(self._waiting.peek(), may_preempt)
            if status is AllocStatus.AFTER_STEPS_IN_FLIGHT:
                return False
            if status is AllocStatus.NO_ROOM:
                break
            self._start_first()
        return True

    def paused_slots(self, order: Array) -> Array:
        """Return the slots that do not run, and have no step in flight."""
        is_swapped = self._table.swapped[order]
        is_beyond_batch = (~is_swapped).cumsum() > self._limits.max_running
        is_idle = self._table.num_pending[order] == 0
        return order[(is_swapped | is_beyond_batch) & is_idle]

    def capacity_report(self) -> CapacityReport:
        """Report what the replica can take now. Call this once for each report to the router."""
        limits = self._limits
        order = self._policy.order()
        num_waiting = len(self._waiting)

        self._mean_admitted_per_report += (
            self._num_admitted_since_report - self._mean_admitted_per_report
        ) / _ADMISSION_RATE_WINDOW
        self._num_admitted_since_report = 0

        num_waiting_blocks = sum(blocks_for(len(request.tokens)) for request in self._waiting)
        num_free_blocks = self._kv.cache.num_free - self._kv.num_swapped - num_waiting_blocks
        report = CapacityReport(
            rows=limits.max_running - len(order) - num_waiting,
            tokens=BLOCK_SIZE * num_free_blocks,
            prefill_tokens=self._num_prefill_tokens_left(order),
            queue=self._wanted_queue_length() - num_waiting,
            slots=limits.num_slots - len(order) - num_waiting,
            pauses=self._policy.num_pauses_left() - num_waiting,
        )
        if report.pauses > 0 and len(order):
            self._report_pausable(report, order)
        self._report_waiting(report, order)
        return report

    # Starting requests

    def _fits_without_pausing(self, request: Request) -> bool:
        max_admitted = min(self._limits.max_running, self._limits.num_slots)
        if len(self._table.requests) >= max_admitted or self._kv.is_starved:
            return False
        return self._kv.make_room(request)

    def _make_room_by_pausing(self, request: Request, may_preempt: bool) -> AllocStatus:
        """Make room for a waiting request, if the request both needs and deserves to have others paused."""
        limits = self._limits
        is_due = self._policy.is_due_for_turn(request)
        if not (request.source.head_start or is_due):
            return AllocStatus.NO_ROOM
        if self._fits_without_pausing(request):
            return AllocStatus.NO_ROOM  # `admit` starts the request, within the prefill budget.

        order = self._policy.order()
        outranked = self._policy.outranked_by(request, order)
        ahead = np.setdiff1d(order, outranked)
        if len(outranked) == 0 or len(ahead) >= limits.max_running or self._table.swapped[ahead].any():
            return AllocStatus.NO_ROOM

        if not is_due:
            if self._num_tokens_to_prefill(ahead) >= limits.prompt_chunk:
                return AllocStatus.NO_ROOM
            if self._kv.num_blocks_to_start(request) > self._num_blocks_for_pausing(order):
                return AllocStatus.NO_ROOM

        return self._kv.make_room_by_swapping(request, outranked, is_due, may_preempt)

    def _start_first(self) -> int:
        """Start the first waiting request, which must fit, and return its slot."""
        request = self._waiting.pop()
        num_cached_tokens = self._kv.start(request)
        self._num_admitted_since_report += 1

        # The queue time and the prompt count once, however often the request is preempted or moved.
        stats = request.stats
        if stats.preemptions == 0:
            stats.queue_seconds = self._clock() - request.arrival_time
            if not request.source.output:
                stats.cached_tokens = num_cached_tokens
                self._totals.prompt_tokens += stats.prompt_tokens
                self._totals.cached_tokens += num_cached_tokens

        assert request.slot is not None
        self._table.num_prefix_hits[request.slot] = stats.cached_tokens
        return request.slot

    def _num_blocks_for_pausing(self, order: Array) -> int:
        """Count the blocks that are left for admitting by pausing, if half of the host memory is used too.

        The other half is for swapping requests in and out. The running requests will grow, and at any time they are
        about half way.
        """
        running = order[: self._limits.max_running]
        num_growth_blocks = int(self._policy.expected_remaining(running).sum()) // (2 * BLOCK_SIZE)
        num_free_blocks = self._kv.cache.num_free - self._kv.num_swapped
        return num_free_blocks + self._limits.swap_blocks // 2 - num_growth_blocks

    def _num_tokens_to_prefill(self, slots: Array) -> int:
        """Count the tokens that lack KV. A request's last token does not count, since that token runs in any round."""
        num_uncomputed = self._table.num_tokens[slots] - self._table.num_computed[slots]
        return int((num_uncomputed - 1).sum())

    # The capacity report

    def _num_prefill_tokens_left(self, order: Array) -> int:
        max_backlog = max(_PREFILL_BACKLOG_CHUNKS * self._limits.prompt_chunk, _MIN_PREFILL_BACKLOG_TOKENS)
        waiting_backlog = sum(len(request.tokens) for request in self._waiting if not request.source.kv_source)
        running_backlog = self._num_tokens_to_prefill(order[: self._limits.max_running])
        return max_backlog - waiting_backlog - running_backlog

    def _wanted_queue_length(self) -> int:
        """Count the requests that should wait here, to fill the rows that fall free before the router can send more."""
        max_running = self._limits.max_running
        num_expected = _REPORTS_UNTIL_REFILL * self._mean_admitted_per_report
        length = int(num_expected + 0.8)  # A fifth of a request or more is rounded up.
        if len(self._table.requests) < max_running:
            length = max(length, 1)
        return min(length, max_running)

    def _report_pausable(self, report: CapacityReport, order: Array) -> None:
        """Fill in which requests could be paused, and how many tokens of the KV cache that would free."""
        priority_classes = self._policy.priority_classes(order)
        priority_classes += [request.priority_class for request in self._waiting]
        running_classes = sorted(priority_classes)[: self._limits.max_running]
        report.pausable = running_classes[-_MAX_PAUSABLE:]

        kv = self._kv
        past_head_start = order[self._policy.is_past_head_start(order)]
        num_swappable_blocks = int(kv.cache.num_blocks[past_head_start].sum()) + kv.num_swapped
        num_blocks_without_pausing = kv.cache.num_free - kv.num_swapped
        num_blocks_gained = self._num_blocks_for_pausing(order) - num_blocks_without_pausing
        report.swap_tokens = BLOCK_SIZE * min(num_swappable_blocks, num_blocks_gained)

    def _report_waiting(self, report: CapacityReport, order: Array) -> None:
        """Fill in which requests have begun or stopped waiting since the last report."""
        waiting_ids = {self._table.requests[slot].id for slot in self.paused_slots(order).tolist()}
        waiting_ids.update(request.id for request in self._waiting if request.was_passed_over)
        report.began_waiting = sorted(waiting_ids - self._waiting_ids)
        report.stopped_waiting = sorted(self._waiting_ids - waiting_ids)
        self._waiting_ids = waiting_ids
