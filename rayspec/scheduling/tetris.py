"""TETRIS (arXiv 2502.15197): verify the guesses likeliest to survive, over the whole batch.

The paper's rule biases sampled drafts. Under shared noise, any choice of guesses is exact.
"""

from collections.abc import Callable


def select(survivals: list[list[float]], budget: int | None, price: Callable[[int], float] | None) -> list[int]:
    """How many guesses of each draft to keep. `price(n)` is the cost, in tokens, of one more guess after n."""
    ranked = sorted(((-chance, draft) for draft, chances in enumerate(survivals) for chance in chances))[:budget]
    kept = [0] * len(survivals)
    for taken, (negated, draft) in enumerate(ranked):  # chances fall along a draft, so each keeps a prefix
        if price and -negated < price(taken):
            break
        kept[draft] += 1
    return kept
