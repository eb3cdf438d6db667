"""Chooses the draft tokens that the target verifies, and counts how they fared.

The choice is TETRIS's (arXiv 2502.15197): the tokens likeliest to be accepted, over the whole batch. The paper's rule
biases sampled drafts, but under shared noise any choice is exact.
"""

import numpy as np

from rayspec.protocol import MODEL, SIBLING, AcceptanceStats, Array, DraftBudget, Drafts, confidence_bins


def kinds_of(sources: Array, scores: Array, is_sibling: Array | None = None) -> tuple[Array, Array]:
    """Index `DraftBudget.chances` for each token. Siblings have low scores, so they are binned by square roots."""
    if is_sibling is None:
        return sources, confidence_bins(scores)
    return np.where(is_sibling, SIBLING, sources), confidence_bins(np.where(is_sibling, np.sqrt(scores), scores))


def path_chances(drafts: Drafts, budget: DraftBudget) -> Array:
    """[requests, width]: the chance that each token and all its ancestors are accepted. Padding has 0."""
    is_sibling = drafts.siblings()
    chances = budget.chances[kinds_of(drafts.sources[:, None], drafts.scores, is_sibling)]
    chances *= np.arange(drafts.width) < drafts.counts[:, None]
    if is_sibling is None:
        return chances.cumprod(axis=1)
    chances, rows = np.column_stack([chances, np.ones(len(chances))]), np.arange(len(chances))  # the root is column -1
    for column, parents in enumerate(drafts.parents.T):
        chances[:, column] *= chances[rows, parents]
    return chances[:, :-1]


def select(drafts: Drafts, budget: DraftBudget, other_rows: int, priced: bool) -> Array:
    """How many leading tokens of each draft to verify, in a forward pass that has `other_rows` besides."""
    priced = priced and budget.time_price > 0
    if not (drafts.width and (priced or budget.max_verified is not None)):
        return drafts.counts.copy()
    rows, columns = (np.arange(drafts.width) < drafts.counts[:, None]).nonzero()
    chances = path_chances(drafts, budget)[rows, columns]
    ranked = (-chances).argsort(kind="stable")[: budget.max_verified]  # chances fall along a draft: each keeps a prefix
    if priced and budget.target_cost:
        seconds = budget.target_cost.row_slope(other_rows + np.arange(len(ranked))) + budget.attention_seconds
        ranked = ranked[np.logical_and.accumulate(chances[ranked] >= budget.time_price * seconds)]
    return np.bincount(rows[ranked], minlength=len(drafts.counts))


def acceptance_stats(drafts: Drafts, budget: DraftBudget, following: Array) -> AcceptanceStats:
    """Count the draft tokens whose parents were accepted, whether or not they were verified themselves.

    `following` [requests, width + 1] is the target's token after each accepted draft token, and elsewhere -1.
    Its last column is for each request's own last token.
    """
    wanted = np.take_along_axis(following, drafts.parents, 1)
    tried = (np.arange(drafts.width) < drafts.counts[:, None]) & (wanted >= 0)
    right, is_sibling = tried & (drafts.tokens == wanted), drafts.siblings()
    kinds = np.ravel_multi_index(kinds_of(drafts.sources[:, None], drafts.scores, is_sibling), budget.chances.shape)
    trials, hits = (
        np.bincount(kinds[mask], minlength=budget.chances.size).reshape(budget.chances.shape) for mask in (tried, right)
    )
    if is_sibling is None:
        others = tried & ~right & (drafts.runners_up >= 0)
        return AcceptanceStats(trials, hits, int(others.sum()), int((others & (drafts.runners_up == wanted)).sum()))
    first_choices = (drafts.sources == MODEL)[:, None] & ~is_sibling
    return AcceptanceStats(trials, hits, int((first_choices & tried & ~right).sum()), int((right & is_sibling).sum()))
