"""Trees whose nodes lie in consecutive slots of a sequence, each after its parent.

The functions take many trees end to end. `parents` holds each node's parent as an index, and a root's own index.
"""

import numpy as np

from rayspec.protocol.arrays import Array


def child_tree_masks(parent_skips: Array, distances: Array) -> Array:
    """The `AttentionMetadata.tree_masks` of nodes that lie this many slots after their parents."""
    return (parent_skips << distances) | ((1 << (distances - 1)) - 1)


def tree_masks_of(parents: Array) -> Array:
    """Each node's `AttentionMetadata.tree_masks`."""
    nodes = np.arange(len(parents))
    tree_masks = child_tree_masks(0 * nodes, np.maximum(nodes - parents, 1))
    while (parents != (further := parents[parents])).any():  # each turn doubles the ancestors that are covered
        tree_masks, parents = tree_masks | (tree_masks[parents] << (nodes - parents)), further
    return tree_masks


def hold_along_paths(holds: Array, parents: Array) -> Array:
    """Whether something holds for each node and for all its ancestors. It must hold for the roots."""
    while (parents != (further := parents[parents])).any():
        holds, parents = holds & holds[parents], further
    return holds


def reached_rows(sampled: Array, tokens: Array, parents: Array) -> Array:
    """Mark each row whose token, and each of whose ancestors' tokens, is the sample after its parent.

    A request has a row for its last token, which is its own parent, and one for each draft token.
    """
    return hold_along_paths((tokens == sampled[parents]) | (parents == np.arange(len(parents))), parents)


def path_tokens(tokens: list[int], tree_masks: int) -> list[int]:
    """Of the tokens in a sequence's slots up to a node's own, return those that the node sees."""
    reach = tree_masks.bit_length()
    seen = [tokens[-2 - back] for back in reversed(range(reach)) if not tree_masks >> back & 1]
    return tokens[: -1 - reach] + seen + tokens[-1:]
