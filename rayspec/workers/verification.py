"""Verifies a round's drafts: one forward pass of the target over prompts and drafts, and the acceptance after it.

The pass has a row for each token that it runs. A request's rows are its chunk and then its draft tokens. The target
samples after the request's last token and after each draft token, and those rows are called the sample rows.

For a request whose last token is `a`, with the draft `b c`, the target might sample `b` after `a`, `x` after `b` and
`y` after `c`. Then `b` is accepted and `c` is not. The accepted path is the rows of `a` and `b`, and the request's new
tokens are the samples of those rows: `b x`.
"""

from dataclasses import dataclass

import numpy as np

from rayspec.protocol import (
    Array,
    Drafts,
    ForwardBatch,
    Logprob,
    PersistentBatch,
    SampleRows,
    Shape,
    Spans,
    Step,
    flat_index,
    path_tokens,
    reached_rows,
    tree_masks_of,
)
from rayspec.speculation.acceptance import accept
from rayspec.workers.drafting import RoundDrafts
from rayspec.workers.prompt_logprobs import PromptLogprobs
from rayspec.workers.scheduled_tokens import ScheduledTokens
from rayspec.workers.step_judge import StepJudge
from rayspec.workers.target import Sampled, Target, TargetPass


@dataclass(slots=True)
class SampleTrees:
    """The sample rows of a pass, as a tree for each request. A tree's root is its request's last token.

    The trees lie end to end. Each array but `roots` has one entry for each sample row.
    """

    roots: Array  # [requests] The sample row of each request's root.
    requests: Array  # The index of the row's request in the step.
    offsets: Array  # The row's place among its request's sample rows. A root has the offset 0.
    parents: Array  # The sample row of the row's parent. A root is its own parent.
    tree_masks: Array  # The row's tree mask. See `rayspec.protocol.trees`.
    depths: Array  # The number of the row's ancestors. In a chain, that is the row's offset.
    pass_rows: Array  # The row's index in the forward pass, which also has the other rows of the chunks.

    @classmethod
    def of(cls, sizes: Array, root_pass_rows: Array, drafts: Drafts) -> "SampleTrees":
        """Lay out a tree of `sizes` nodes for each request, whose root is at `root_pass_rows` in the pass."""
        roots = sizes.cumsum() - sizes
        requests, offsets = flat_index(sizes)
        pass_rows = root_pass_rows[requests] + offsets

        # In a chain, each row but the root has the row before it as its parent.
        is_child = offsets > 0
        rows = np.arange(len(offsets))
        parents = np.where(is_child, rows - 1, rows)
        if drafts.siblings() is None:
            return cls(roots, requests, offsets, parents, np.zeros_like(offsets), offsets, pass_rows)

        # A reasoning step that is being judged is not in `drafts`, so its rows stay a chain.
        draft_rows = (is_child & (offsets <= drafts.counts[requests])).nonzero()[0]
        draft_requests = requests[draft_rows]
        parent_columns = drafts.parents[draft_requests, offsets[draft_rows] - 1]  # The root's column is -1.
        parents[draft_rows] = roots[draft_requests] + parent_columns + 1

        tree_masks = tree_masks_of(parents)
        depths = offsets - np.bitwise_count(tree_masks)
        return cls(roots, requests, offsets, parents, tree_masks, depths, pass_rows)


@dataclass(slots=True)
class Verification:
    """What the target's pass has found."""

    trees: SampleTrees  # The sample rows.
    sampled: Sampled  # The target's sample at each sample row.
    path: Array  # The accepted sample rows, roots included. They go request by request, each in order of depth.
    shape: Shape  # The size of the pass.
    prompt_logprobs: dict[int, list[Logprob]]  # See `StepOutput.prompt_logprobs`.
    kept_steps: list[int]  # See `StepOutput.kept`.


def verify(
    target: Target,
    batch: PersistentBatch,
    step: Step,
    scheduled: ScheduledTokens,
    proposed: RoundDrafts,
    num_verified: Array,
) -> Verification:
    """Run the target over each request's chunk and the first `num_verified` tokens of its draft."""
    judge = StepJudge(step, scheduled)

    # Put the tokens to verify behind each request's own tokens, where the pass reads them.
    _write_drafts(batch, scheduled, proposed.drafts, num_verified)
    num_appended = judge.write_steps(batch, num_verified)
    batch.tokens.reserve(rows=0, width=(scheduled.num_tokens + num_appended).max() + 1)  # The commit adds one more.
    inputs = _forward_batch(batch, step, scheduled, num_appended)

    # Choose the rows that need logits.
    first_pass_rows = inputs.counts.cumsum() - inputs.counts
    root_pass_rows = first_pass_rows + scheduled.chunk_sizes - 1
    gets_tokens = scheduled.is_sampling & (scheduled.num_tokens < batch.max_length[step.slots])
    tree_sizes = np.where(gets_tokens, num_appended + 1, 0)
    trees = SampleTrees.of(tree_sizes, root_pass_rows, proposed.drafts)
    if trees.tree_masks.any():
        inputs.tree_masks = np.zeros_like(inputs.token_ids)
        inputs.tree_masks[trees.pass_rows] = trees.tree_masks
    prompt_logprobs = PromptLogprobs(batch, scheduled, first_pass_rows)
    queries = prompt_logprobs.queries + judge.queries(root_pass_rows)

    # Run the pass, and sample.
    target_pass = TargetPass(
        inputs=inputs,
        sample_at=trees.pass_rows,
        rows=_sample_rows(batch, scheduled, trees, may_defer=step.budget.may_defer),
        parents=trees.parents,
        queries=queries,
        device_tokens=proposed.device_tokens,
        keep_states_on_device=proposed.drafter_is_colocated,
    )
    sampled = target.run(batch, target_pass)
    num_prompt_queries = len(prompt_logprobs.queries)
    kept_steps = judge.keep_likely_steps(sampled.query_logprobs[num_prompt_queries:], sampled.tokens, trees.roots)

    # Accept the draft tokens that equal the samples. A GPU has already compared them, but not with the kept steps.
    reached = sampled.reached
    if reached is None or kept_steps:
        reached = reached_rows(sampled.tokens, inputs.token_ids[trees.pass_rows], trees.parents)
    path = accept(reached, trees.roots[trees.requests] + trees.depths)
    if inputs.tree_masks is not None:
        _move_accepted_nodes(target, trees, path, sampled)

    return Verification(
        trees=trees,
        sampled=sampled,
        path=path,
        shape=inputs.shape(len(trees.pass_rows) + len(queries)),
        prompt_logprobs=prompt_logprobs.by_request(sampled.query_logprobs[:num_prompt_queries]),
        kept_steps=kept_steps,
    )


def _write_drafts(batch: PersistentBatch, scheduled: ScheduledTokens, drafts: Drafts, num_verified: Array) -> None:
    if drafts.width == 0:
        return

    is_verified = np.arange(drafts.width) < num_verified[:, None]
    batch.tokens.write(Spans(scheduled.slots, scheduled.num_tokens, num_verified, drafts.tokens[is_verified]))


def _forward_batch(batch: PersistentBatch, step: Step, scheduled: ScheduledTokens, num_appended: Array) -> ForwardBatch:
    """Build the inputs of the pass: each request's chunk, and the tokens that were appended for verification."""
    inputs = batch.forward_batch(step.slots, scheduled.num_computed, scheduled.chunk_sizes + num_appended)

    if step.snapshots is not None and inputs.settled is not None:
        inputs.snapshots = step.snapshots
        # A recurrent state that goes to the prefix cache must stop at the position under which it is saved.
        for slot, position in step.snapshots.positions.items():
            inputs.settled[step.slots == slot] = position
    return inputs


def _sample_rows(batch: PersistentBatch, scheduled: ScheduledTokens, trees: SampleTrees, may_defer: bool) -> SampleRows:
    """Describe the sample rows to the sampler."""
    slots = scheduled.slots[trees.requests]
    draft_starts = scheduled.num_tokens[trees.requests]

    def draft_tokens_up_to(row: int) -> list[int]:
        start = draft_starts[row]
        tokens_in_slots = batch.tokens.data[slots[row], start : start + trees.offsets[row]]
        return path_tokens(tokens_in_slots.tolist(), int(trees.tree_masks[row]))

    return SampleRows(slots, draft_starts + trees.depths, draft_tokens_up_to, may_defer)


def _move_accepted_nodes(target: Target, trees: SampleTrees, path: Array, sampled: Sampled) -> None:
    """Close the gaps that rejected branches leave: move each accepted node's KV to the slot of the node's position.

    The hidden states that a draft head reads are moved in the same way.
    """
    moved = path[trees.tree_masks[path] != 0]
    num_skipped_slots = trees.offsets[moved] - trees.depths[moved]
    sources = trees.pass_rows[moved]
    destinations = sources - num_skipped_slots

    target.move(sources, destinations)
    if sampled.hidden_states is not None:
        sampled.hidden_states.rows[destinations] = sources
