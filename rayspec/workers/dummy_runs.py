"""The dummy runs of a warm-up. For given inputs, a dummy run uses every graph and kernel that a real step can need."""

import numpy as np

from rayspec.protocol import (
    Array,
    DraftBudget,
    ForwardBatch,
    NewRequest,
    PersistentBatch,
    SampleRows,
    Sampling,
    Spans,
    TableUpdate,
    flat_index,
)
from rayspec.speculation.proposers.draft_runner import DraftRunner
from rayspec.speculation.proposers.passes import MultiStepDraft
from rayspec.workers.model_runner import ModelRunner
from rayspec.workers.target import TargetPass

# The dummy batch has a request for each way of sampling. These are the requests' slots.
_TOP_K_SLOT = 0  # Several ranks sample this request in the mode `SHARDED`.
_TOP_P_SLOT = 1  # Top-p without top-k needs the mode `GATHERED`.
_LOGPROBS_SLOT = 2  # Logprobs need the mode `HOST`. The tokens must be those of `_TOP_K_SLOT`.
_PENALTY_SLOT = 3  # A penalty needs further kernels in the mode `HOST`.

_SAMPLING_BY_SLOT = {
    _TOP_K_SLOT: Sampling(seed=0, prompt_length=1, temperature=0.8, top_k=20, top_p=0.9),
    _TOP_P_SLOT: Sampling(seed=0, prompt_length=1, temperature=0.8, top_p=0.9),
    _LOGPROBS_SLOT: Sampling(seed=0, prompt_length=1, temperature=0.8, top_k=20, top_p=0.9, logprobs=2),
    _PENALTY_SLOT: Sampling(
        seed=0, prompt_length=1, temperature=0.8, top_k=20, top_p=0.9, repetition_penalty=1.1, logprobs=2
    ),
}


def target_dummy_run(runner: ModelRunner, inputs: ForwardBatch) -> list[Array]:
    """Run a step for each way of sampling. Returns the hidden states, and on rank 0 also the tokens."""
    kernels = runner.model.kernels
    num_rows = len(inputs.token_ids)

    # A pass with more rows than this samples in parts, whose sizes the smaller passes cover. The largest pass still
    # tries every way of sampling, because the warm-up measures that pass's memory.
    tries_every_way = num_rows <= runner.max_logit_rows or num_rows == kernels.graph_rows[-1]
    slots = [_TOP_K_SLOT]
    if tries_every_way:
        slots = list(_SAMPLING_BY_SLOT)

    batch = _dummy_batch()
    tokens_by_slot = {}
    for slot in slots:
        if runner.model.ranks.rank == 0:
            tokens_by_slot[slot] = _sample_every_row(runner, batch, inputs, slot)
        else:
            runner.follow()

    fetched_hidden = kernels.stream.fetch(runner.hidden)
    kernels.stream.wait()
    hidden = fetched_hidden.copy()
    if runner.model.ranks.rank != 0:
        return [hidden]

    tokens = tokens_by_slot[_TOP_K_SLOT]
    if tries_every_way:
        # The modes must agree. A row on which they differ gets NaN, which fails every comparison of the warm-up.
        tokens = np.where(tokens == tokens_by_slot[_LOGPROBS_SLOT], tokens, np.nan)
    return [hidden, tokens]


def drafter_dummy_run(runner: DraftRunner, max_sequences: int, inputs: ForwardBatch) -> list[Array]:
    """Run a pass, and draft a token after it, with a penalty and without. Returns the hidden states."""

    def one_token_drafts(last_tokens: ForwardBatch) -> list[MultiStepDraft]:
        tokens_left = np.ones(len(last_tokens.token_ids))
        drafts = []
        for slot in (_TOP_P_SLOT, _PENALTY_SLOT):
            rows = _sample_rows(last_tokens, slot)
            drafts.append(
                MultiStepDraft(
                    _dummy_batch(), rows, last_tokens, first=True, passes=1, left=tokens_left, budget=DraftBudget()
                )
            )
        return drafts

    return runner.dummy_run(inputs, max_sequences, one_token_drafts)


def _sample_every_row(runner: ModelRunner, batch: PersistentBatch, inputs: ForwardBatch, slot: int) -> Array:
    """Run a step in which each sequence is a chain of draft tokens of the request in `slot`. Returns the samples."""
    rows = np.arange(len(inputs.token_ids))
    _, offsets = flat_index(inputs.counts)
    parents = np.where(offsets > 0, rows - 1, rows)

    sampled = runner.run(batch, TargetPass(inputs, sample_at=rows, rows=_sample_rows(inputs, slot), parents=parents))
    if inputs.tree_masks is not None:
        runner.move(sources=rows[:1], destinations=rows[:1])
    return sampled.tokens


def _dummy_batch() -> PersistentBatch:
    """Make a batch with a request of one token in each slot of `_SAMPLING_BY_SLOT`."""
    slots = list(_SAMPLING_BY_SLOT)
    requests = [NewRequest(slot, sampling, max_length=1 << 30) for slot, sampling in _SAMPLING_BY_SLOT.items()]
    tokens = Spans.of_lists(rows=slots, starts=[0] * len(slots), runs=[[1]] * len(slots))

    batch = PersistentBatch(len(slots))
    batch.apply(TableUpdate(added=requests, tokens=tokens))
    return batch


def _sample_rows(inputs: ForwardBatch, slot: int) -> SampleRows:
    """Describe sampling after every row of the inputs, with the settings of the request in `slot`."""
    sequences, offsets = flat_index(inputs.counts)
    return SampleRows(
        slots=np.full(len(offsets), slot),
        positions=inputs.starts[sequences] + offsets + 1,
        drafted=lambda row: [],
        may_defer=False,
    )
