"""Grows draft trees best first, as EAGLE-2 does (arXiv 2406.16858).

A tree is expected to yield the sum of its tokens' chances of being accepted, so the best tree of n tokens has the n
likeliest. Each forward pass runs the likeliest leaves, at any depth, to find their children.
"""

import numpy as np

from rayspec.protocol import MAX_TREE_SIZE, MODEL, Array, DraftBudget, Drafts, child_tree_masks, path_tokens
from rayspec.speculation.selection import kinds_of

CHILDREN = 4  # of one token
LEAVES = 6  # of one tree, in a forward pass
_IS_SIBLING = np.arange(CHILDREN) > 0


class Trees:
    """The tokens found so far for each of several requests.

    A request's last token is run in its slot 0, and the leaves that are chosen in its next slots. The children of the
    token in slot s are in the columns from s * CHILDREN on.
    """

    def __init__(self, limits: Array, budget: DraftBudget) -> None:
        self.limits, self._budget = np.minimum(limits, MAX_TREE_SIZE), budget
        slots = len(limits), int(self.limits.max())
        columns = len(limits), slots[1] * CHILDREN
        self.num_run = np.ones(len(limits), np.int64)
        self.columns, self.tree_masks, self.depths, self.states = np.zeros(
            (4, *slots), np.int64
        )  # of each slot's token
        self.columns[:, 0], self.states[:, 0] = -1, np.arange(len(limits))
        self.tokens, self._scores = np.zeros(columns, np.int32), np.zeros(columns, np.float32)
        self._chances, self._is_open = np.full((len(limits), columns[1] + 1), -1.0), np.zeros(columns, bool)
        self._chances[:, -1] = 1  # the root's

    def add_children(self, rows: Array, slots: Array, tokens: Array, scores: Array, is_open: Array) -> None:
        """Take the children [leaves, CHILDREN] of the tokens in these slots, best first. Only open ones may grow."""
        place = rows[:, None], slots[:, None] * CHILDREN + np.arange(CHILDREN)
        chances = np.minimum.accumulate(self._budget.chances[kinds_of(np.array(MODEL), scores, _IS_SIBLING)], axis=1)
        chances *= self._chances[rows, self.columns[rows, slots]][:, None]
        self.tokens[place], self._scores[place] = tokens, scores
        self._chances[place], self._is_open[place] = np.where(tokens < 0, -1, chances), is_open & (tokens >= 0)

    def choose_leaves(self) -> tuple[Array, Array]:
        """Give slots to the leaves that are worth the next pass, and return their rows and slots, in order."""
        budget, chances, every = self._budget, self._chances[:, :-1], np.arange(len(self.limits))
        least = np.sort(chances, axis=1)[every, -self.limits]  # a child must beat this to stay in the tree
        gains = np.where(
            self._is_open, chances * budget.mean_chance - np.maximum(least, budget.token_price)[:, None], 0
        )
        best = (-gains).argsort(axis=1, kind="stable")[:, :LEAVES]
        gains = np.take_along_axis(gains, best, 1)
        chosen = (gains > 0) & (np.arange(best.shape[1]) < (self.limits - self.num_run)[:, None])
        rows, ranks = (chosen & (gains[chosen].sum() >= budget.pass_price)).nonzero()
        columns, slots = best[rows, ranks], self.num_run[rows] + ranks
        parents = columns // CHILDREN
        self.columns[rows, slots], self._is_open[rows, columns] = columns, False
        self.tree_masks[rows, slots] = child_tree_masks(self.tree_masks[rows, parents], slots - parents)
        self.depths[rows, slots] = self.depths[rows, parents] + 1
        self.states[rows, slots] = self.num_run.sum() + np.arange(len(rows))
        self.num_run += np.bincount(rows, minlength=len(every))
        return rows, slots

    def tokens_at(self, rows: Array, slots: Array) -> Array:
        return self.tokens[rows, self.columns[rows, slots]]

    def parent_states(self, rows: Array, slots: Array) -> Array:
        """Where the parent of each of these slots' tokens comes among all the tokens that have been run."""
        return self.states[rows, self.columns[rows, slots] // CHILDREN]

    def path(self, rows: Array, slots: Array, leaf: int) -> list[int]:
        """The draft tokens up to one of the leaves at these rows and slots."""
        row, slot = rows[leaf], slots[leaf]
        return path_tokens(self.tokens[row, self.columns[row, 1 : slot + 1]].tolist(), int(self.tree_masks[row, slot]))

    def drafts(self) -> Drafts:
        """Each request's likeliest tokens, likeliest first."""
        chances, every = self._chances[:, :-1], np.arange(len(self.limits))[:, None]
        counts = np.minimum(self.limits, (chances >= 0).sum(axis=1))
        best = (-chances).argsort(axis=1, kind="stable")[:, : counts.max()]  # on a tie, a parent has the lower column
        places = np.full(self._chances.shape, -1)
        places[every, best] = np.arange(best.shape[1])
        drafts = Drafts.empty(*best.shape)
        drafts.tokens[:], drafts.scores[:], drafts.counts = self.tokens[every, best], self._scores[every, best], counts
        np.copyto(drafts.parents, places[every, self.columns[every, best // CHILDREN]], where=chances[every, best] >= 0)
        return drafts
