"""The worker of a draft pool, which drafts for several replicas with one model, in shared forward passes.

A replica is called a client here. The pool wraps an ordinary `Worker`, which knows nothing about clients.
"""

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

# A request that has been in none of this many batches loses its claim to the cache.
_MAX_IDLE_BATCHES = 64

# New requests are admitted until the cache is this full. The rest of the cache is for the requests' growth.
_ADMISSION_FILL = 0.9

# A request has this in place of a slot if the pool's table was full when the request came.
_NO_SLOT = -1

_NO_TIME = Timing(began=0.0, seconds=0.0, kernel_seconds=0.0, shapes=[])


class PoolWorker:
    """Runs the draft steps of several clients as one step of one worker."""

    def __init__(self, worker: Worker, blocks: int) -> None:
        """The worker's KV cache has `blocks` blocks, and the worker's table has as many slots."""
        self._worker = worker
        self._slot_map = _SlotMap(num_slots=blocks)
        self._admission = _Admission(num_blocks=blocks)

    def retain(self, clients: Collection[str]) -> None:
        """Free the requests of every client but these."""
        for client in self._slot_map.clients() - set(clients):
            self.apply(client, TableUpdate(freed=self._slot_map.client_slots(client)))
            self._slot_map.forget(client)

    def apply(self, client: str, update: TableUpdate) -> None:
        """Apply a client's changes to the worker's table."""
        pool_update = self._slot_map.translate(client, update)
        self._admission.release(pool_update.freed)
        self._worker.apply(pool_update)

    def draft(self, steps: Sequence[tuple[str, DraftStep]]) -> list[DraftOutput]:
        """Run one step of each of these clients, and return the steps' outputs in the same order."""
        # Steps can share passes only if their drafts grow and stop by the same rules.
        groups: defaultdict[tuple[bool, float], dict[str, DraftStep]] = defaultdict(dict)
        for client, step in steps:
            self.apply(client, step.update)
            groups[step.budget.tree, step.budget.max_entropy][client] = step

        outputs: dict[str, DraftOutput] = {}
        for group in groups.values():
            outputs |= self._draft_together(group)
        return [outputs[client] for client, _ in steps]

    def _draft_together(self, steps: dict[str, DraftStep]) -> dict[str, DraftOutput]:
        """Run these clients' steps as one. A row is a request's place in the concatenation of all the steps."""
        slots = np.concatenate([self._slot_map.pool_slots(client, step.slots) for client, step in steps.items()])
        admitted_rows = self._admitted_rows(slots)

        # A request that is not admitted gets an empty draft.
        drafts = Drafts.empty(len(slots))
        num_computed = np.zeros_like(slots)
        cache_usage = 1.0
        timing = _NO_TIME
        if len(admitted_rows):
            output = self._worker.draft(_merge_steps(list(steps.values()), slots, admitted_rows))
            drafts = Drafts.empty(len(slots), output.drafts.width)
            drafts.put(admitted_rows, output.drafts)
            num_computed[admitted_rows] = output.report.num_computed
            cache_usage = output.report.cache_usage
            timing = output.report.timing

        # Give each client its own rows, and its share of the time.
        outputs = {}
        first_row = 0
        for client, step in steps.items():
            indices = np.arange(len(step.slots))
            rows = first_row + indices
            first_row += len(rows)
            num_admitted = int(np.isin(admitted_rows, rows).sum())
            report = DraftReport(
                rows=indices,
                num_computed=num_computed[rows],
                remaining=None,
                cache_usage=cache_usage,
                timing=timing if num_admitted else _NO_TIME,
                share=num_admitted / max(1, len(admitted_rows)),
                replicas=len(steps),
            )
            outputs[client] = DraftOutput(drafts.take(rows), report)
        return outputs

    def _admitted_rows(self, slots: Array) -> Array:
        """Return the rows that get drafts in this batch, given each row's slot in the worker's table."""
        # A step that was sent before the engine fell asleep can arrive after the model has been freed.
        if self._worker.drafter is None:
            return np.zeros(0, np.int64)
        return self._admission.admit(slots, self._worker.batch.num_tokens).nonzero()[0]


class _SlotMap:
    """Maps the slots of each client's table onto the slots of the worker's table."""

    def __init__(self, num_slots: int) -> None:
        self._pool_slots: dict[str, Array] = {}  # A client's array is indexed by the client's slots.
        self._free_slots = list(range(num_slots))  # This is a heap, so the lowest slots are used first.

    def clients(self) -> set[str]:
        return set(self._pool_slots)

    def client_slots(self, client: str) -> list[int]:
        """Return every slot of the client's own table that the client may have used."""
        return list(range(len(self._pool_slots[client])))

    def pool_slots(self, client: str, client_slots: Array) -> Array:
        return self._pool_slots[client][client_slots]

    def forget(self, client: str) -> None:
        """Drop a client whose slots have all been freed."""
        del self._pool_slots[client]

    def translate(self, client: str, update: TableUpdate) -> TableUpdate:
        """Free and assign slots as a client's update asks, and return that update in terms of the worker's slots.

        The result leaves out the requests that have no slot, and the target's blocks, which a draft model never reads.
        """
        pool_slots = self._grown_map(client, update)
        pool_update = TableUpdate()

        pool_update.freed = [slot for slot in pool_slots[update.freed].tolist() if slot != _NO_SLOT]
        pool_slots[update.freed] = _NO_SLOT
        for slot in pool_update.freed:
            heapq.heappush(self._free_slots, slot)

        for request in update.added[: len(self._free_slots)]:
            slot = heapq.heappop(self._free_slots)
            pool_slots[request.slot] = slot
            pool_update.added.append(dataclasses.replace(request, slot=slot))

        spans = update.tokens
        if spans is not None:
            slots = pool_slots[spans.rows]
            has_slot = slots != _NO_SLOT
            pool_update.tokens = Spans(
                rows=slots[has_slot],
                starts=spans.starts[has_slot],
                counts=spans.counts[has_slot],
                values=spans.values[has_slot.repeat(spans.counts)],
            )
        return pool_update

    def _grown_map(self, client: str, update: TableUpdate) -> Array:
        """Return the client's array of pool slots, with room for the requests that the update adds."""
        pool_slots = self._pool_slots.get(client, NO_SLOTS)
        needed_length = max((request.slot + 1 for request in update.added), default=0)
        if needed_length > len(pool_slots):
            pool_slots = np.append(pool_slots, np.full(needed_length - len(pool_slots), _NO_SLOT))
        self._pool_slots[client] = pool_slots
        return pool_slots


class _Admission:
    """Admits only as many requests as the draft model's cache holds. With more, each would evict the next one's KV."""

    def __init__(self, num_blocks: int) -> None:
        self._num_blocks = num_blocks
        self._num_batches = 0

        # These arrays are indexed by the worker's slots, of which there is one for each block.
        self._is_admitted = np.zeros(num_blocks, bool)
        self._last_batch = np.zeros(num_blocks, np.int64)  # The number of the latest batch that the request was in.

    def release(self, slots: list[int]) -> None:
        self._is_admitted[slots] = False

    def admit(self, slots: Array, num_tokens: Array) -> Array:
        """Mark which of a batch's slots get drafts. A request that has been getting drafts comes before a new request.

        `num_tokens` has the length of the request in each slot of the worker's table.
        """
        is_admitted = self._is_admitted
        has_slot = slots != _NO_SLOT
        batch_slots = np.unique(slots[has_slot])
        self._num_batches += 1
        self._last_batch[batch_slots] = self._num_batches

        # Drop the requests that have been idle for too long.
        admitted = is_admitted.nonzero()[0]
        is_admitted[admitted] = self._num_batches - self._last_batch[admitted] <= _MAX_IDLE_BATCHES
        admitted = is_admitted.nonzero()[0]
        newcomers = batch_slots[~is_admitted[batch_slots]]

        # If the admitted requests have outgrown the cache, drop the last of them. The first one always stays.
        used_blocks = _blocks_needed(num_tokens[admitted])
        is_admitted[admitted[1:]] = used_blocks.cumsum()[1:] <= self._num_blocks

        # Admit the new requests that fit. An empty cache takes any request.
        spare_blocks = _ADMISSION_FILL * self._num_blocks - used_blocks.sum()
        needed_blocks = _blocks_needed(num_tokens[newcomers])
        for slot, num_blocks in zip(newcomers.tolist(), needed_blocks.tolist(), strict=True):
            if num_blocks <= spare_blocks or not is_admitted.any():
                is_admitted[slot] = True
                spare_blocks -= num_blocks

        return has_slot & is_admitted[slots]


def _blocks_needed(num_tokens: Array) -> Array:
    """Return the blocks for requests of these lengths, with one more block each for their drafts."""
    return blocks_for(num_tokens + BLOCK_SIZE)


def _merge_steps(steps: list[DraftStep], slots: Array, rows: Array) -> DraftStep:
    """Concatenate the steps, and keep only these rows. `slots` has every row's slot in the worker's table."""
    num_draft = np.concatenate([step.num_draft for step in steps])
    budget = _joint_budget([step.budget for step in steps])
    merged = DraftStep(TableUpdate(), slots[rows], num_draft[rows], budget)
    if not any(step.assumed for step in steps):
        return merged

    assumed: list[list[int]] = []
    exempt = []
    for step in steps:
        if step.assumed:
            assumed += step.assumed
        else:
            assumed += [[] for _ in step.slots]
        if step.exempt is not None:
            exempt.append(step.exempt)
        else:
            exempt.append(np.zeros_like(step.slots))
    merged.assumed = [assumed[row] for row in rows]
    merged.exempt = np.concatenate(exempt)[rows]
    return merged


def _joint_budget(budgets: list[DraftBudget]) -> DraftBudget:
    """Return the budget of shared passes. Every client waits for each pass, so a pass costs the sum of their prices."""
    return dataclasses.replace(
        budgets[0],
        typical_length=max(budget.typical_length for budget in budgets),
        runners_up=any(budget.runners_up for budget in budgets),
        token_price=statistics.fmean(budget.token_price for budget in budgets),
        discounts=np.mean([budget.discounts for budget in budgets], axis=0),
        pass_price=sum(budget.pass_price for budget in budgets),
    )
