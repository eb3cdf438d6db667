"""Drafts for several replicas with one model, in shared forward passes."""

import dataclasses
import heapq
import statistics
from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from rayspec.protocol import (
    BLOCK_SIZE,
    NO_SLOTS,
    Array,
    DraftBudget,
    DraftOutput,
    DraftReport,
    Drafts,
    DraftStep,
    Spans,
    TableUpdate,
    Timing,
    blocks_for,
)
from rayspec.workers.worker import Worker

_FORGOTTEN_AFTER = 64  # batches without a request, after which its KV may go to another
_FILL = 0.9  # of the cache, up to which requests are taken on; the rest is for their growth
_NO_TIME = Timing(0.0, 0.0, 0.0, [])


class PoolWorker:
    """Maps each replica's slots onto those of one worker, and runs the replicas' draft steps as one.

    It drafts only for as many requests as its cache holds. With more, each would evict the next one's KV.
    """

    def __init__(self, worker: Worker, blocks: int) -> None:
        self._worker, self._blocks = worker, blocks
        self._slots: dict[str, Array] = {}  # by client and by its slot: the slot here, or -1
        self._free = list(range(blocks))  # a heap
        self._served, self._last_asked = np.zeros(blocks, bool), np.zeros(blocks, np.int64)
        self._batches = 0

    def retain(self, clients: Collection[str]) -> None:
        """Free all that other clients hold."""
        for client in self._slots.keys() - clients:
            self._apply(client, TableUpdate(freed=list(range(len(self._slots[client])))))
            del self._slots[client]

    def draft(self, steps: Sequence[tuple[str, DraftStep]]) -> list[DraftOutput]:
        """Run one step of each of these clients."""
        groups, outputs = defaultdict(list), dict[str, DraftOutput]()
        for client, step in steps:
            self._apply(client, step.update)
            groups[step.budget.tree, step.budget.max_entropy].append((client, step))
        for group in groups.values():
            outputs.update(zip((client for client, _ in group), self._draft_together(group), strict=True))
        return [outputs[client] for client, _ in steps]

    def _apply(self, client: str, update: TableUpdate) -> None:
        slots = self._slots.get(client, NO_SLOTS)
        if (more := max((row.slot for row in update.added), default=-1) + 1 - len(slots)) > 0:
            slots = np.append(slots, np.full(more, -1))
        self._slots[client], own = slots, TableUpdate()
        own.freed = [slot for slot in slots[update.freed].tolist() if slot >= 0]
        slots[update.freed], self._served[own.freed] = -1, False
        for slot in own.freed:
            heapq.heappush(self._free, slot)
        for row in update.added[: len(self._free)]:
            slots[row.slot] = slot = heapq.heappop(self._free)
            own.added.append(dataclasses.replace(row, slot=slot))
        if spans := update.tokens:
            kept = slots[spans.rows] >= 0
            values = spans.values[kept.repeat(spans.counts)]
            own.tokens = Spans(slots[spans.rows[kept]], spans.starts[kept], spans.counts[kept], values)
        self._worker.apply(own)

    def _draft_together(self, group: list[tuple[str, DraftStep]]) -> list[DraftOutput]:
        steps = [step for _, step in group]
        slots = np.concatenate([self._slots[client][step.slots] for client, step in group])
        served = self._serve(slots).nonzero()[0]
        num_draft = np.concatenate([each.num_draft for each in steps])[served]
        merged = DraftStep(TableUpdate(), slots[served], num_draft, _joint_budget([each.budget for each in steps]))
        if any(each.assumed for each in steps):
            assumed = [tokens for each in steps for tokens in each.assumed or [[] for _ in each.slots]]
            exempt = np.concatenate([0 * each.slots if each.exempt is None else each.exempt for each in steps])
            merged.assumed, merged.exempt = [assumed[index] for index in served], exempt[served]

        drafts, computed, usage, timing = Drafts.empty(len(slots)), 0 * slots, 1.0, _NO_TIME
        if len(served):
            output = self._worker.draft(merged)
            usage, timing = output.report.cache_usage, output.report.timing
            drafts = Drafts.empty(len(slots), output.drafts.width)
            drafts.put(served, output.drafts)
            computed[served] = output.report.num_computed
        outputs, first = [], 0
        for step in steps:
            rows, first = np.arange(first, first + len(step.slots)), first + len(step.slots)
            share = float(np.isin(served, rows).sum() / max(1, len(served)))
            report = DraftReport(
                rows - rows[0], computed[rows], None, usage, timing if share else _NO_TIME, share, len(steps)
            )
            outputs.append(DraftOutput(drafts.take(rows), report))
        return outputs

    def _serve(self, slots: Array) -> Array:
        """Decide which of these slots get drafts. One that has been getting them comes before a new one."""
        if self._worker.drafter is None:  # A step that was sent before the engine fell asleep can arrive after that.
            return np.zeros(len(slots), bool)
        self._batches += 1
        asked, served = np.unique(slots[slots >= 0]), self._served
        self._last_asked[asked] = self._batches
        holders = served.nonzero()[0]
        served[holders] = self._batches - self._last_asked[holders] <= _FORGOTTEN_AFTER
        holders, newcomers = served.nonzero()[0], asked[~served[asked]]
        held, wanted = (blocks_for(self._worker.batch.num_tokens[each] + BLOCK_SIZE) for each in (holders, newcomers))
        served[holders[1:]] = held.cumsum()[1:] <= self._blocks
        spare = _FILL * self._blocks - held.sum()
        for slot, blocks in zip(newcomers.tolist(), wanted.tolist(), strict=True):
            if blocks <= spare or not served.any():
                served[slot], spare = True, spare - blocks
        return (slots >= 0) & served[slots]


def _joint_budget(budgets: list[DraftBudget]) -> DraftBudget:
    """The budget of a pass that all these replicas wait for."""
    return dataclasses.replace(
        budgets[0],
        typical_length=max(each.typical_length for each in budgets),
        runners_up=any(each.runners_up for each in budgets),
        token_price=statistics.fmean(each.token_price for each in budgets),
        discounts=np.mean([each.discounts for each in budgets], axis=0),
        pass_price=sum(each.pass_price for each in budgets),
    )
