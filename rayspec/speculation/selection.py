"""Chooses the draft tokens that the target verifies, and counts how many of them were right.

The choice follows TETRIS (arXiv 2502.15197): verify the tokens that are likeliest to be accepted, over the whole batch.
The paper's rule biases sampled drafts, but under shared noise any choice of tokens is exact.
"""

import numpy as np

from rayspec.protocol import MODEL, SIBLING, AcceptanceStats, Array, DraftBudget, Drafts, confidence_bins


def rate_indices(sources: Array, scores: Array, is_sibling: Array | None) -> tuple[Array, Array]:
    """Return each token's source and confidence bin, which index its acceptance rate in `DraftBudget.chances`.

    Siblings count as a source of their own. Their scores are low, so they are binned by the scores' square roots.
    """
    if is_sibling is None:
        return sources, confidence_bins(scores)

    sources = np.where(is_sibling, SIBLING, sources)
    scores = np.where(is_sibling, np.sqrt(scores), scores)
    return sources, confidence_bins(scores)


def path_chances(drafts: Drafts, budget: DraftBudget) -> Array:
    """Return [requests, width]: the chance that each token and all its ancestors are accepted. Padding has 0."""
    is_sibling = drafts.siblings()
    chances = budget.chances[rate_indices(drafts.sources[:, None], drafts.scores, is_sibling)]
    chances = np.where(_token_mask(drafts), chances, 0)
    if is_sibling is None:
        return chances.cumprod(axis=1)

    # A parent of -1 is the request's last token, so an extra last column holds that token's chance of 1.
    num_requests = len(chances)
    chances = np.column_stack([chances, np.ones(num_requests)])
    rows = np.arange(num_requests)
    for column, parents in enumerate(drafts.parents.T):
        chances[:, column] *= chances[rows, parents]
    return chances[:, :-1]


def select(drafts: Drafts, budget: DraftBudget, other_rows: int, priced: bool) -> Array:
    """Return how many leading tokens of each draft to verify, in a forward pass that has `other_rows` besides.

    At most `budget.max_verified` tokens are chosen. If `priced`, each token's chance of being accepted must also
    cover the price of the time that the token adds to the pass.
    """
    priced = priced and budget.time_price > 0
    is_limited = priced or budget.max_verified is not None
    if drafts.width == 0 or not is_limited:
        return drafts.counts.copy()

    # Chances never rise along a draft and the sort is stable, so any cut of the ranking leaves a prefix of each draft.
    rows, columns = _token_mask(drafts).nonzero()
    chances = path_chances(drafts, budget)[rows, columns]
    ranking = (-chances).argsort(kind="stable")
    ranking = ranking[: budget.max_verified]

    if priced and budget.target_cost:
        num_rows_before = other_rows + np.arange(len(ranking))
        added_seconds = budget.target_cost.row_slope(num_rows_before) + budget.attention_seconds
        covers_price = chances[ranking] >= budget.time_price * added_seconds
        ranking = ranking[np.logical_and.accumulate(covers_price)]

    return np.bincount(rows[ranking], minlength=len(drafts.counts))


def acceptance_stats(drafts: Drafts, budget: DraftBudget, following: Array) -> AcceptanceStats:
    """Count the draft tokens whose parents were accepted, whether or not those tokens were verified themselves.

    `following` [requests, width + 1] holds the target's token after each accepted draft token, and -1 elsewhere.
    Its last column holds the target's token after each request's own last token.
    """
    target_tokens = np.take_along_axis(following, drafts.parents, axis=1)
    is_trial = _token_mask(drafts) & (target_tokens >= 0)
    is_right = is_trial & (drafts.tokens == target_tokens)
    is_wrong = is_trial & ~is_right
    is_sibling = drafts.siblings()

    shape = budget.chances.shape
    cells = np.ravel_multi_index(rate_indices(drafts.sources[:, None], drafts.scores, is_sibling), shape)
    trials = np.bincount(cells[is_trial], minlength=budget.chances.size).reshape(shape)
    accepted = np.bincount(cells[is_right], minlength=budget.chances.size).reshape(shape)

    # The draft model's other choices are the runners-up of a chain, or the siblings in a tree.
    if is_sibling is None:
        is_runner_up_trial = is_wrong & (drafts.runners_up >= 0)
        is_runner_up_hit = is_runner_up_trial & (drafts.runners_up == target_tokens)
    else:
        is_first_choice = (drafts.sources == MODEL)[:, None] & ~is_sibling
        is_runner_up_trial = is_wrong & is_first_choice
        is_runner_up_hit = is_right & is_sibling

    return AcceptanceStats(
        trials=trials,
        accepted=accepted,
        runner_up_trials=int(np.count_nonzero(is_runner_up_trial)),
        runner_up_hits=int(np.count_nonzero(is_runner_up_hit)),
    )


def _token_mask(drafts: Drafts) -> Array:
    """Return [requests, width]: true for a draft token, and false for padding."""
    return np.arange(drafts.width) < drafts.counts[:, None]
