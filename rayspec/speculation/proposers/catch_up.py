"""Plans the prefill in which a draft model runs the tokens that it has no KV for.

A draft model lacks a new request's prompt, and the tokens of every round in which it did not draft. It catches up on a
limited number of tokens in each step, so a long prompt can take several steps.
"""

from dataclasses import dataclass

from rayspec.kv_cache.sequence_cache import SequenceCache
from rayspec.protocol import BLOCK_SIZE, Array
from rayspec.speculation.proposers.proposer import DraftRequest
from rayspec.speculation.proposers.sequences import NO_ROW, Contexts

# A model that drafted in the last round lacks at most this many tokens: its last draft token, and the target's token
# after that. These tokens do not count towards the prefill budget.
_USUAL_LAG = 2

# A longer run of tokens is taken to be a prompt, which other requests may have too.
_PROMPT_TOKENS = 4 * BLOCK_SIZE


@dataclass(slots=True)
class CatchUp:
    """The contexts that the draft model runs in this step. The cache has blocks for all of them."""

    contexts: Contexts
    ends: Array  # Each context runs up to this position. A draft can follow only if this is the context's length.


def plan_catch_up(cache: SequenceCache, request: DraftRequest, contexts: Contexts, max_positions: int) -> CatchUp:
    """Choose how far each context runs in this step, and allocate the blocks for that."""
    is_runnable = (contexts.rows != NO_ROW) & (contexts.lengths > 0) & (contexts.lengths <= max_positions)
    if not is_runnable.all():
        contexts = contexts.take(is_runnable)
    cache.end_at(contexts.rows, contexts.lengths)
    ends = _spend_prefill_budget(cache, request, contexts)

    runs_now = ends > 0
    runs_now[runs_now] = cache.reserve(contexts.rows[runs_now], ends[runs_now])
    if runs_now.all():
        return CatchUp(contexts, ends)
    return CatchUp(contexts.take(runs_now), ends[runs_now])


def publish_prompts(cache: SequenceCache, request: DraftRequest, contexts: Contexts, num_run: Array) -> None:
    """Offer the prefix cache the blocks of the contexts that have just run many tokens."""
    for index in (num_run > _PROMPT_TOKENS).nonzero()[0]:
        request_state = request.batch.rows[request.slots[contexts.indices[index]]]
        if request_state.shares_prefix:
            cache.publish(contexts.rows[index], request_state.cache_key)


def _spend_prefill_budget(cache: SequenceCache, request: DraftRequest, contexts: Contexts) -> Array:
    """Return the position up to which each context runs now, or 0 if the context must wait for a later step."""
    ends = contexts.lengths.copy()
    tokens_left = request.budget.max_prefill
    lags = contexts.lengths - cache.num_computed[contexts.rows]

    for index in (lags > _USUAL_LAG).nonzero()[0]:
        if tokens_left == 0:
            ends[index] = 0
            continue

        row = contexts.rows[index]
        length = contexts.lengths[index]
        request_state = request.batch.rows[request.slots[contexts.indices[index]]]
        if request_state.shares_prefix and cache.num_computed[row] == 0:
            # The last token must run in any case, because the draft starts from its hidden state.
            cache.share_prefix(row, request_state.cache_key, length - 1)

        num_computed = cache.num_computed[row]
        num_charged = min(tokens_left, max(0, length - num_computed - _USUAL_LAG))
        ends[index] = min(length, num_computed + num_charged + _USUAL_LAG)
        tokens_left -= num_charged
    return ends
