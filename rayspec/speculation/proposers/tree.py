"""Grows draft trees best first, as EAGLE-2 does (arXiv 2406.16858).

A tree is expected to yield the sum of its tokens' chances of being accepted, so the best tree of n tokens has the n
likeliest tokens. Each forward pass runs the likeliest leaves, at any depth, to find their children.
"""

import functools

import numpy as np

from rayspec.protocol import (
    MAX_TREE_SIZE,
    MODEL,
    Array,
    DraftBudget,
    Drafts,
    ForwardBatch,
    SampleRows,
    child_tree_masks,
    path_tokens,
)
from rayspec.speculation.proposers.passes import Leaves, Runner
from rayspec.speculation.proposers.proposer import DraftRequest, Proposal
from rayspec.speculation.proposers.sequences import Contexts, DraftSequences
from rayspec.speculation.selection import rate_indices

CHILDREN = 4  # A pass finds this many children for each leaf.
LEAVES = 6  # A pass runs at most this many leaves of one tree.

_IS_SIBLING = np.arange(CHILDREN) > 0
_ROOT_COLUMN = -1
_NO_TOKEN = -1.0  # This is the chance in a column that holds no token.


def grow_trees(
    runner: Runner,
    sequences: DraftSequences,
    request: DraftRequest,
    contexts: Contexts,
    max_tokens: Array,
    proposal: Proposal,
) -> None:
    """Draft a tree after each context, and put the trees in the proposal.

    The KV of a tree is not kept, so the draft model runs the accepted tokens again in its next step.
    """
    batch = request.batch
    budget = request.budget
    trees = Trees(max_tokens, budget)
    slots = request.slots[contexts.indices]
    block_tables = sequences.cache.block_tables(contexts.rows)
    root_positions = contexts.lengths - 1

    # The first leaves are the roots, which the prefill has already run.
    rows = np.arange(len(contexts))
    nodes = np.zeros_like(rows)
    inputs: ForwardBatch | None = None

    while len(rows):
        leaf_slots = slots[rows]
        child_positions = batch.num_tokens[leaf_slots] + trees.depths[rows, nodes]
        path_to_leaf = functools.partial(trees.path, rows, nodes)
        sample_rows = SampleRows(leaf_slots, child_positions, path_to_leaf, budget.may_defer)
        children = runner.branch(Leaves(batch, sample_rows, inputs, trees.parent_states(rows, nodes), budget))
        if inputs is not None:
            proposal.shapes.append(inputs.shape(len(rows)))

        is_open = ~batch.is_stop(leaf_slots[:, None], children.tokens)
        is_open &= (children.entropies <= budget.max_entropy)[:, None]
        trees.add_children(rows, nodes, children.tokens, children.scores, is_open)

        num_nodes_before = trees.num_nodes.copy()
        rows, nodes = trees.choose_leaves()
        inputs = ForwardBatch(
            token_ids=sequences.to_draft_ids(trees.tokens_at(rows, nodes)),
            starts=root_positions + num_nodes_before,
            counts=trees.num_nodes - num_nodes_before,
            block_tables=block_tables,
            tree_masks=trees.tree_masks[rows, nodes],
        )

    proposal.drafts.put(contexts.indices, trees.drafts())


class Trees:
    """The tokens found so far for each of several trees. Every array has a row for each tree.

    A node is a token that the model runs. Node 0 is the root, which is the request's last token, and the chosen leaves
    follow in the order in which they run. That is also their order in the KV cache.

    A candidate is a child of a node. The children of node n are in the `CHILDREN` columns from n * CHILDREN on. A
    candidate that is chosen as a leaf becomes a node too, and the draft is made of the likeliest candidates.
    """

    def __init__(self, max_tokens: Array, budget: DraftBudget) -> None:
        self._max_tokens = np.minimum(max_tokens, MAX_TREE_SIZE)
        self._budget = budget
        num_trees = len(max_tokens)
        max_nodes = int(self._max_tokens.max())
        max_candidates = max_nodes * CHILDREN
        self._all_rows = np.arange(num_trees)
        self.num_nodes = np.ones(num_trees, np.int64)

        # These arrays are [trees, nodes].
        self.tree_masks = np.zeros((num_trees, max_nodes), np.int64)
        self.depths = np.zeros((num_trees, max_nodes), np.int64)
        self._columns = np.zeros((num_trees, max_nodes), np.int64)  # This is each node's column as a candidate.
        self._columns[:, 0] = _ROOT_COLUMN
        self._state_indices = np.zeros((num_trees, max_nodes), np.int64)  # These index the runner's hidden states.
        self._state_indices[:, 0] = self._all_rows

        # These arrays are [trees, candidates]. The chances are of whole paths, and have a last column for the root.
        self._tokens = np.zeros((num_trees, max_candidates), np.int32)
        self._scores = np.zeros((num_trees, max_candidates), np.float32)
        self._is_open = np.zeros((num_trees, max_candidates), bool)  # An open candidate may still become a node.
        self._chances = np.full((num_trees, max_candidates + 1), _NO_TOKEN)
        self._chances[:, _ROOT_COLUMN] = 1

    def add_children(self, rows: Array, nodes: Array, tokens: Array, scores: Array, is_open: Array) -> None:
        """Add the children of these nodes. `tokens`, `scores` and `is_open` are [nodes, CHILDREN], best first."""
        # A child is never counted as likelier than the sibling before it.
        chances = self._budget.chances[rate_indices(np.array(MODEL), scores, _IS_SIBLING)]
        chances = np.minimum.accumulate(chances, axis=1)
        parent_chances = self._chances[rows, self._columns[rows, nodes]]
        chances *= parent_chances[:, None]

        is_token = tokens >= 0
        columns = nodes[:, None] * CHILDREN + np.arange(CHILDREN)
        cells = (rows[:, None], columns)
        self._tokens[cells] = tokens
        self._scores[cells] = scores
        self._chances[cells] = np.where(is_token, chances, _NO_TOKEN)
        self._is_open[cells] = is_open & is_token

    def choose_leaves(self) -> tuple[Array, Array]:
        """Make nodes of the candidates that are worth the next pass. Returns their rows and node numbers, in order."""
        gains = self._gains_of_running()
        best_columns = (-gains).argsort(axis=1, kind="stable")[:, :LEAVES]
        best_gains = np.take_along_axis(gains, best_columns, axis=1)

        num_nodes_left = self._max_tokens - self.num_nodes
        has_room = np.arange(best_columns.shape[1]) < num_nodes_left[:, None]
        is_chosen = (best_gains > 0) & has_room
        is_pass_worthwhile = best_gains[is_chosen].sum() >= self._budget.pass_price
        rows, ranks = (is_chosen & is_pass_worthwhile).nonzero()

        columns = best_columns[rows, ranks]
        nodes = self.num_nodes[rows] + ranks
        parents = columns // CHILDREN
        self._columns[rows, nodes] = columns
        self._is_open[rows, columns] = False
        self.tree_masks[rows, nodes] = child_tree_masks(self.tree_masks[rows, parents], nodes - parents)
        self.depths[rows, nodes] = self.depths[rows, parents] + 1
        self._state_indices[rows, nodes] = self.num_nodes.sum() + np.arange(len(rows))
        self.num_nodes += np.bincount(rows, minlength=len(self._all_rows))
        return rows, nodes

    def tokens_at(self, rows: Array, nodes: Array) -> Array:
        return self._tokens[rows, self._columns[rows, nodes]]

    def parent_states(self, rows: Array, nodes: Array) -> Array:
        """Return the index of each node's parent among all the nodes that have run, as `Leaves.parents` needs it."""
        parents = self._columns[rows, nodes] // CHILDREN
        return self._state_indices[rows, parents]

    def path(self, rows: Array, nodes: Array, leaf: int) -> list[int]:
        """Return the draft tokens from the root to node `nodes[leaf]` of tree `rows[leaf]`."""
        row = rows[leaf]
        node = nodes[leaf]
        tokens_so_far = self._tokens[row, self._columns[row, 1 : node + 1]]
        return path_tokens(tokens_so_far.tolist(), int(self.tree_masks[row, node]))

    def drafts(self) -> Drafts:
        """Return each tree's likeliest candidates, likeliest first."""
        chances = self._chances[:, :-1]
        rows = self._all_rows[:, None]
        counts = np.minimum(self._max_tokens, (chances >= 0).sum(axis=1))
        width = int(counts.max())

        # A parent has a lower column than its children, so the stable sort puts the parent first even on a tie.
        best_columns = (-chances).argsort(axis=1, kind="stable")[:, :width]
        drafts = Drafts.empty(len(counts), width)
        drafts.tokens[:] = self._tokens[rows, best_columns]
        drafts.scores[:] = self._scores[rows, best_columns]
        drafts.counts = counts

        draft_columns = np.full(self._chances.shape, -1)  # This is each candidate's column in `drafts`.
        draft_columns[rows, best_columns] = np.arange(width)
        parent_columns = self._columns[rows, best_columns // CHILDREN]
        is_token = chances[rows, best_columns] >= 0
        np.copyto(drafts.parents, draft_columns[rows, parent_columns], where=is_token)
        return drafts

    def _gains_of_running(self) -> Array:
        """Return [trees, candidates]: the tokens that running each open candidate is expected to gain.

        The candidate's best child must cover the price of a token, and must also beat the least likely token that is
        in the draft so far.
        """
        budget = self._budget
        chances = self._chances[:, :-1]
        least_chances = np.sort(chances, axis=1)[self._all_rows, -self._max_tokens]
        thresholds = np.maximum(least_chances, budget.token_price)
        return np.where(self._is_open, chances * budget.mean_chance - thresholds[:, None], 0)
