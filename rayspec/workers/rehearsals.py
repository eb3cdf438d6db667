"""What a warm-up runs for each kind of model: every graph and every kernel that a step of it can need."""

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

# Each is a request's, in the slot of its index. The first three take the three kinds of `Head`.
_SAMPLINGS = (
    Sampling(0, 1, 0.8, 20, 0.9),
    Sampling(0, 1, 0.8, 0, 0.9),
    Sampling(0, 1, 0.8, 20, 0.9, logprobs=2),
    Sampling(0, 1, 0.8, 20, 0.9, repetition_penalty=1.1, logprobs=2),
)


def rehearse_target(runner: ModelRunner, inputs: ForwardBatch) -> list[Array]:
    """Run a step for each way of sampling. Returns the hidden states and the tokens."""
    results, batch, rows, stream = [], _batch(), np.arange(len(inputs.token_ids)), runner.model.kernels.stream
    whole_head = len(rows) == runner.model.kernels.graph_rows[-1] or len(rows) <= runner.logit_rows
    for sampling in _SAMPLINGS if whole_head else _SAMPLINGS[:1]:
        if runner.model.ranks.rank:
            runner.follow()
            continue
        parents = rows - (flat_index(inputs.counts)[1] > 0)
        results.append(runner.run(batch, TargetPass(inputs, rows, _sample_rows(inputs, sampling), [], parents)).tokens)
        if inputs.tree_masks is not None:
            runner.move(rows[:1], rows[:1])
    hidden = stream.fetch(runner.hidden)
    stream.wait()
    # Sharded and gathered sampling must agree. Where they do not, the row gets a value that equals nothing.
    agreed = [np.where(results[0] == results[2], results[0], np.nan)] if len(results) > 2 else results
    return [hidden.copy(), *agreed]


def rehearse_drafter(runner: DraftRunner, max_sequences: int, inputs: ForwardBatch) -> list[Array]:
    def bursts(last: ForwardBatch) -> list[MultiStepDraft]:
        left = np.ones(len(last.token_ids))
        return [
            MultiStepDraft(_batch(), _sample_rows(last, each), last, True, 1, left, DraftBudget())
            for each in _SAMPLINGS[1::2]
        ]

    return runner.rehearse(inputs, max_sequences, bursts)


def _batch() -> PersistentBatch:
    batch, slots = PersistentBatch(len(_SAMPLINGS)), np.arange(len(_SAMPLINGS))
    added = [NewRequest(slot, sampling, 1 << 30) for slot, sampling in enumerate(_SAMPLINGS)]
    batch.apply(TableUpdate(added=added, tokens=Spans.of_lists(slots, 0 * slots, [[1]] * len(slots))))
    return batch


def _sample_rows(inputs: ForwardBatch, sampling: Sampling) -> SampleRows:
    sequences, offsets = flat_index(inputs.counts)
    slots = np.full(len(offsets), _SAMPLINGS.index(sampling))
    return SampleRows(slots, inputs.starts[sequences] + offsets + 1, lambda _: [], may_defer=False)
