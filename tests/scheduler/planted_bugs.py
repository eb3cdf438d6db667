"""Bugs for the property tests to find.

Each bug wraps one method or function, and gets the original as its first argument. A bug makes a wrong decision, and
raises nothing itself.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from unittest.mock import patch

import numpy as np

from rayspec import protocol
from rayspec.kv_cache import block_pool
from rayspec.kv_cache.block_pool import BlockPool
from rayspec.kv_cache.connector import NullConnector
from rayspec.kv_cache.full_attention import FullAttentionCache
from rayspec.kv_cache.hybrid import HybridCache
from rayspec.kv_cache.recurrent import RecurrentCache
from rayspec.kv_cache.sequence_cache import SequenceCache
from rayspec.kv_cache.sliding_window import SlidingWindowCache
from rayspec.protocol import BLOCK_SIZE, PersistentBatch
from rayspec.scheduler.kv_cache_manager import KVCacheManager
from rayspec.scheduler.mirror import Mirror
from rayspec.scheduler.scheduler import Scheduler
from rayspec.scheduler.table import RequestTable
from rayspec.speculation.proposers.draft_model import DraftModelProposer
from tests.support.fake_models import FakeTarget


@dataclass(frozen=True)
class PlantedBug:
    owner: object  # The class or the module that has the original.
    attribute: str
    wrapper: Callable
    state: str | None  # The kind of hybrid cache that the schedules need, if they need one.

    def plant(self, monkeypatch):
        original = getattr(self.owner, self.attribute)

        def replacement(*args, **kwargs):
            return self.wrapper(original, *args, **kwargs)

        if isinstance(self.owner, type):
            monkeypatch.setattr(self.owner, self.attribute, replacement)
            return

        # Other modules have imported the function by its name.
        for name, module in list(sys.modules.items()):
            if name.startswith("rayspec.") and vars(module).get(self.attribute) is original:
                monkeypatch.setattr(module, self.attribute, replacement)


PLANTED_BUGS: dict[str, PlantedBug] = {}


def wraps(owner, attribute, state=None):
    def register(wrapper):
        PLANTED_BUGS[wrapper.__name__] = PlantedBug(owner, attribute, wrapper, state)
        return wrapper

    return register


# The draft model


@wraps(SequenceCache, "end_at")
def the_draft_model_claims_kv_for_a_token_that_it_never_ran(end_at, cache, rows, lengths):
    end_at(cache, rows, lengths)
    num_computed = cache.num_computed[rows]
    is_behind = (num_computed > 0) & (num_computed < lengths - 1)
    cache.num_computed[rows[is_behind]] += 1


@wraps(SequenceCache, "write")
def the_draft_model_keeps_rejected_tokens(write, cache, spans):
    num_computed = cache.num_computed.copy()
    write(cache, spans)
    cache.num_computed[:] = num_computed


@wraps(DraftModelProposer, "__init__")
def a_draft_passes_its_models_context(init, proposer, runner, blocks, max_positions):
    init(proposer, runner, blocks, max_positions + 8)


@wraps(SequenceCache, "fork")
def a_branchs_own_blocks_are_not_copied(fork, cache, *args, **kwargs):
    if fork(cache, *args, **kwargs) is None:
        return None
    return []


@wraps(FullAttentionCache, "fork")
def a_branch_leaks(fork, cache, *args, **kwargs):
    copies = fork(cache, *args, **kwargs)
    if copies:
        cache._pool.incref([destination for _, destination in copies])
    return copies


@wraps(DraftModelProposer, "release")
def the_draft_models_blocks_are_never_released(release, proposer, *args, **kwargs):
    pass


@wraps(protocol, "child_tree_masks")
def a_leaf_sees_its_parents_siblings(child_tree_masks, parent_masks, *args, **kwargs):
    return child_tree_masks(np.zeros_like(parent_masks), *args, **kwargs)


# Verification


@wraps(protocol, "reached_rows")
def the_target_keeps_a_rejected_token(reached_rows, *args, **kwargs):
    return np.ones_like(reached_rows(*args, **kwargs))


@wraps(PersistentBatch, "is_stop")
def a_stop_inside_a_draft_is_overlooked(is_stop, batch, slots, tokens):
    stops = is_stop(batch, slots, tokens)
    if np.ndim(slots) == np.ndim(stops) == 1:
        is_last_of_request = slots[:-1] != slots[1:]
        stops[:-1] &= is_last_of_request
    return stops


@wraps(FakeTarget, "move")
def an_accepted_path_stays_in_its_trees_slots(move, target, *args, **kwargs):
    pass


@wraps(protocol, "path_tokens")
def a_nodes_history_holds_other_branches(path_tokens, tokens, *args, **kwargs):
    return path_tokens(tokens, 0)


# The scheduler


@wraps(RequestTable, "needed_length")
def a_queued_step_has_no_room_for_the_one_before(needed_length, table, slots):
    with patch.object(table, "num_pending", np.zeros_like(table.num_pending)):
        return needed_length(table, slots)


@wraps(Scheduler, "update")
def an_output_goes_to_its_slots_next_request(update, scheduler, batch, *args, **kwargs):
    serials = scheduler.table.serial[batch.slots]
    batch.serials = np.where(serials > 0, serials, batch.serials)
    update(scheduler, batch, *args, **kwargs)


@wraps(Mirror, "update")
def a_worker_keeps_its_slots_last_request(update, mirror, slots):
    serials = mirror._table.serial
    is_in_use = (mirror.serial > 0) & (serials > 0)
    mirror.serial[is_in_use] = serials[is_in_use]
    return update(mirror, slots)


@wraps(KVCacheManager, "_free_lookahead")
def a_worker_misses_that_blocks_were_taken_back(free_lookahead, manager):
    with patch.object(manager, "mirrors", []):
        free_lookahead(manager)


@wraps(KVCacheManager, "_swap_out")
def a_worker_misses_that_a_request_was_swapped(swap_out, manager, slot):
    with patch.object(manager, "mirrors", []):
        swap_out(manager, slot)


@wraps(KVCacheManager, "_load")
def a_requests_last_block_is_not_swapped_in(load, manager, slot, start, end):
    load(manager, slot, start, end - end % BLOCK_SIZE)


@wraps(KVCacheManager, "release")
def an_aborted_request_stays_in_host_memory(release, manager, request):
    with patch.object(manager, "_connector", NullConnector()):
        release(manager, request)


@wraps(KVCacheManager, "release")
def a_finished_request_leaks(release, manager, request):
    if request.slot is not None:
        manager.cache.num_blocks[request.slot] = 0
    release(manager, request)


@wraps(KVCacheManager, "publish")
def a_partly_computed_block_is_published(publish, manager, slot, length):
    num_allocated = manager.cache.num_blocks[slot] * BLOCK_SIZE
    publish(manager, slot, min(manager._table.num_tokens[slot], num_allocated))


@wraps(KVCacheManager, "reserve_lookahead")
def a_draft_passes_the_targets_blocks(reserve_lookahead, manager, slots, num_wanted):
    reserve_lookahead(manager, slots, num_wanted)
    return num_wanted


# The prefix cache


@wraps(BlockPool, "allocate")
def an_evicted_block_stays_in_the_index(allocate, pool, num_blocks):
    index = dict(pool._block_by_hash)
    blocks = allocate(pool, num_blocks)
    pool._block_by_hash.update(index)
    return blocks


@wraps(BlockPool, "incref")
def a_shared_block_is_not_counted(incref, pool, blocks):
    incref(pool, blocks)
    pool._ref_counts[blocks] = 1


@wraps(block_pool, "extend_hashes")
def a_blocks_hash_forgets_its_tokens(extend_hashes, hashes, salt, tokens):
    return extend_hashes(hashes, salt, np.zeros_like(tokens))


# Sliding windows


@wraps(SlidingWindowCache, "_free_behind_window", state="windows")
def a_window_block_is_freed_inside_the_window(free_behind_window, cache, rows, positions):
    free_behind_window(cache, rows, positions + min(8, cache._window - 1))


@wraps(SlidingWindowCache, "_free_behind_window", state="windows")
def no_window_block_is_freed_behind_the_window(free_behind_window, cache, rows, positions):
    pass


@wraps(BlockPool, "is_cached", state="windows")
def a_prefix_is_shared_without_its_window(is_cached, pool, block_hash):
    return True


@wraps(HybridCache, "_num_unreserved", state="windows")
def more_window_blocks_are_reserved_than_there_are(num_unreserved, cache):
    return num_unreserved(cache) + 1


# Recurrent state


@wraps(RecurrentCache, "end_step", state="recurrent")
def a_snapshot_is_not_at_its_blocks_end(end_step, cache, *args, **kwargs):
    snapshots = end_step(cache, *args, **kwargs)
    if snapshots:
        snapshots.positions.clear()
    return snapshots


@wraps(RecurrentCache, "end_step", state="recurrent")
def a_snapshot_is_not_restored(end_step, cache, *args, **kwargs):
    snapshots = end_step(cache, *args, **kwargs)
    if snapshots:
        snapshots.restored.clear()
    return snapshots


@wraps(RecurrentCache, "chunk_end", state="recurrent")
def a_chunk_runs_past_a_snapshot(chunk_end, cache, row, start, end):
    return end


@wraps(RecurrentCache, "__init__", state="recurrent")
def a_draft_is_longer_than_the_recent_rows(init, cache, *args, **kwargs):
    init(cache, *args, **kwargs)
    cache.max_lookahead = 99
