"""One forward pass of the target over prompts and drafts, and the commit of what it accepts."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rayspec.protocol import (
    Array,
    Drafts,
    HiddenStates,
    Logprob,
    PersistentBatch,
    SampleRows,
    Spans,
    Step,
    StepOutput,
    Timing,
    flat_index,
    path_tokens,
    reached_rows,
    tree_masks_of,
)
from rayspec.speculation.acceptance import accept, is_likely_enough
from rayspec.workers.target import Advance, LogprobTarget, Sampled, Target, TargetPass


@dataclass(slots=True)
class _Rows:
    """The rows of a pass after which the target samples: each request's last token, and then its draft tokens."""

    requests: Array  # as indices in the step
    offsets: Array  # among the request's rows
    parents: Array  # as indices here; a last token is its own
    tree_masks: Array  # see `AttentionMetadata`
    depths: Array  # 0 for a last token
    in_pass: Array  # as rows of the forward pass, which has prompt tokens too

    @classmethod
    def of(cls, counts: Array, firsts: Array, drafts: Drafts) -> "_Rows":
        requests, offsets = flat_index(counts)
        parents = np.arange(len(offsets)) - (offsets > 0)
        if drafts.siblings() is None:
            return cls(requests, offsets, parents, 0 * offsets, offsets, firsts[requests] + offsets)
        drafted = ((offsets > 0) & (offsets <= drafts.counts[requests])).nonzero()[0]  # a step to judge is a chain
        parents[drafted] += drafts.parents[requests[drafted], offsets[drafted] - 1] + 2 - offsets[drafted]
        tree_masks = tree_masks_of(parents)
        return cls(
            requests, offsets, parents, tree_masks, offsets - np.bitwise_count(tree_masks), firsts[requests] + offsets
        )


def verify(
    target: Target,
    batch: PersistentBatch,
    step: Step,
    chunks: Array,
    sampling: Array,
    drafts: Drafts,
    counts: Array,
    device_tokens: Any = None,
    keeps_states: bool = False,
) -> tuple[StepOutput, Array]:
    """Run each request's `chunks` uncomputed tokens and, if it is `sampling`, the first `counts` of its draft.

    Returns the output, and the target's own token after each accepted one, as `acceptance_stats` takes them.
    `device_tokens` and `keeps_states` are passed on in the `TargetPass`.
    """
    slots, none, following = step.slots, np.zeros_like(counts), np.full((len(counts), drafts.width + 1), -1)
    output = StepOutput(none, np.zeros(0, np.int32), none > 0, none, none, Timing(0.0, 0.0, 0.0, []))
    if not chunks.any():
        target.skip()
        return output, following
    starts, lengths = batch.num_computed[slots], batch.num_tokens[slots]
    num_drafted = _write_drafts(batch, step, sampling, drafts.tokens, counts)
    inputs = batch.forward_batch(slots, starts, chunks + num_drafted)
    if step.snapshots and inputs.settled is not None:
        inputs.snapshots = step.snapshots
        for slot, position in step.snapshots.positions.items():
            inputs.settled[slots == slot] = position
    firsts = inputs.counts.cumsum() - inputs.counts  # each request's first row in the pass
    num_sampled = (num_drafted + 1) * (sampling & (lengths < batch.max_length[slots]))
    rows = _Rows.of(num_sampled, firsts + chunks - 1, drafts)
    if rows.tree_masks.any():
        inputs.tree_masks = np.zeros_like(inputs.token_ids)
        inputs.tree_masks[rows.in_pass] = rows.tree_masks

    targets = _logprob_targets(batch, step, sampling, firsts, chunks)
    wanted = [each for some in targets.values() for each in some]
    sample_rows = _sample_rows(batch, step, rows)
    work = TargetPass(inputs, rows.in_pass, sample_rows, wanted, rows.parents, device_tokens, keeps_states)
    sampled = target.run(batch, work)
    output.timing.shapes.append(inputs.shape(len(rows.in_pass) + len(wanted)))
    first_samples = num_sampled.cumsum() - num_sampled
    _read_logprobs(step, targets, sampled, first_samples, output)

    if sampled.reached is None or output.kept:
        sampled.reached = reached_rows(sampled.tokens, inputs.token_ids[rows.in_pass], rows.parents)
    path = accept(sampled.reached, first_samples[rows.requests] + rows.depths)
    output.hidden_states = sampled.hidden_states
    if inputs.tree_masks is not None:
        _compact(target, rows, path, output.hidden_states)
    kept = _commit(target, batch, step, rows, path, sampled, output)
    batch.num_computed[slots] = np.where(sampling, lengths + output.counts - 1, starts + chunks)
    batch.finished[slots] |= output.stopped | (sampling & (lengths + output.counts >= batch.max_length[slots]))
    batch.finished[slots[list(output.errors)]] = True

    num_accepted = np.bincount(rows.requests[path], minlength=len(slots)) - 1
    advanced = output.counts > 0
    output.num_drafted, output.num_accepted = counts * advanced, num_accepted.clip(0, counts) * advanced
    kept = kept[rows.offsets[kept] <= drafts.width]
    following[rows.requests[kept], rows.offsets[kept] - 1] = sampled.tokens[kept]
    return output, following


def _sample_rows(batch: PersistentBatch, step: Step, rows: _Rows) -> SampleRows:
    slots, lengths = step.slots[rows.requests], batch.num_tokens[step.slots][rows.requests]

    def drafted(row: int) -> list[int]:
        written = batch.tokens.data[slots[row], lengths[row] : lengths[row] + rows.offsets[row]]
        return path_tokens(written.tolist(), int(rows.tree_masks[row]))

    return SampleRows(slots, lengths + rows.depths, drafted, step.budget.may_defer)


def _compact(target: Target, rows: _Rows, path: Array, states: HiddenStates | None) -> None:
    """Move what the accepted nodes of trees have computed to the slots of their positions."""
    moved = path[rows.tree_masks[path] != 0]
    sources = rows.in_pass[moved]
    destinations = sources - (rows.offsets - rows.depths)[moved]
    target.move(sources, destinations)
    if states:
        states.rows[destinations] = sources


def _commit(
    target: Target, batch: PersistentBatch, step: Step, rows: _Rows, path: Array, sampled: Sampled, output: StepOutput
) -> Array:
    """Append each request's samples along its accepted path, up to a stop token. Returns the rows that gave one."""
    requests, depths, tokens = rows.requests[path], rows.depths[path], sampled.tokens[path]
    owners, new = step.slots[requests], np.bincount(requests, minlength=len(step.slots))
    positions, is_stop = batch.num_tokens[owners] + depths, batch.is_stop(owners, tokens)
    np.minimum.at(new, requests[is_stop], depths[is_stop] + 1)
    last = (depths == new[requests] - 1).nonzero()[0]
    output.stopped[requests[last]] = is_stop[last]
    for place in last[tokens[last] < 0].tolist():
        new[requests[place]] -= 1
        if sampled.explain and (error := sampled.explain(int(path[place]))):
            output.errors[int(requests[place])] = error

    kept = depths < new[requests]
    output.counts, output.token_ids = new, tokens[kept].astype(np.int32)
    batch.tokens.data[owners[kept], positions[kept]] = output.token_ids
    batch.num_tokens[step.slots] += new
    for row in path[kept].tolist() if sampled.logprobs else ():
        if row in sampled.logprobs:
            output.logprobs.setdefault(int(rows.requests[row]), []).append(sampled.logprobs[row])
    slots, lengths, stopped = owners[last], positions[last] + 1, is_stop[last]
    generated, ended = lengths - batch.prompt_length[slots], stopped | (lengths >= batch.max_length[slots])
    advance = Advance(slots, rows.in_pass[path[last]], generated, depths[last] + 1, stopped, ended)
    if len(last) and (remaining := target.predict_lengths(batch, advance)) is not None:
        output.remaining = np.full(len(step.slots), np.nan)
        output.remaining[requests[last]] = remaining
    return path[kept]


def _write_drafts(batch: PersistentBatch, step: Step, sampling: Array, drafts: Array, counts: Array) -> Array:
    """Put the tokens to verify behind each request's own, where the pass reads them. Returns their numbers."""
    lengths, num_drafted = batch.num_tokens[step.slots], counts.copy()
    if drafts.size:
        batch.tokens.write(Spans(step.slots, lengths, counts, drafts[np.arange(drafts.shape[1]) < counts[:, None]]))
    for index, judged in step.to_judge.items():
        if sampling[index]:
            batch.tokens.write_row(step.slots[index], lengths[index], judged.tokens[:-1])
            num_drafted[index] = len(judged.tokens) - 1
    batch.tokens.reserve(0, (lengths + num_drafted).max() + 1)
    return num_drafted


def _logprob_targets(
    batch: PersistentBatch, step: Step, sampling: Array, firsts: Array, chunks: Array
) -> dict[int, list[LogprobTarget]]:
    """Collect, by request, the tokens whose logprobs are wanted: of its prompt, or of a reasoning step to judge."""
    targets = {}
    for index in batch.scores_prompt[step.slots].nonzero()[0].tolist():
        slot = step.slots[index]
        start, top = batch.num_computed[slot] + 1, batch.rows[slot].sampling.prompt_logprobs or 0
        if tokens := batch.tokens.data[slot, start : min(start + chunks[index], batch.prompt_length[slot])].tolist():
            targets[index] = [LogprobTarget(row, token, top) for row, token in enumerate(tokens, int(firsts[index]))]
    for index, judged in step.to_judge.items():
        if sampling[index]:
            first = int(firsts[index] + chunks[index] - 1)
            targets[index] = [LogprobTarget(row, token, 0) for row, token in enumerate(judged.tokens, first)]
    return targets


def _read_logprobs(
    step: Step, targets: dict[int, list[LogprobTarget]], sampled: Sampled, firsts: Array, output: StepOutput
) -> None:
    """Report prompt logprobs. Each reasoning step that is likely enough replaces the target's own sampled tokens."""
    scored = iter(sampled.target_logprobs)
    for index, some in targets.items():
        logprobs: list[Logprob] = [next(scored) for _ in some]
        if index not in step.to_judge:
            output.prompt_logprobs[index] = logprobs
        elif is_likely_enough(step.to_judge[index], logprobs):
            sampled.tokens[firsts[index] : firsts[index] + len(some)] = step.to_judge[index].tokens
            output.kept.append(index)
