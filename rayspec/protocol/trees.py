"""Draft trees, whose nodes lie in consecutive KV slots of a sequence, each node after its parent.

The functions take many trees, laid end to end. `parents[i]` is the index of node i's parent, and a root is its own
parent. A node's tree mask has bit i set if the node does not attend to the slot that lies i + 1 before its own,
because that slot belongs to another branch. Every node of a chain has the mask 0.
"""

import numpy as np

from rayspec.protocol.arrays import Array


def child_tree_masks(parent_masks: Array, distances: Array) -> Array:
    """Return the tree masks of nodes that lie `distances` slots after their parents."""
    hidden_from_parent = parent_masks << distances
    between_parent_and_child = (1 << (distances - 1)) - 1
    return hidden_from_parent | between_parent_and_child


def tree_masks_of(parents: Array) -> Array:
    """Return the tree mask of every node."""
    nodes = np.arange(len(parents))
    distances = np.maximum(nodes - parents, 1)
    tree_masks = child_tree_masks(np.zeros_like(nodes), distances)

    # Each node's mask covers the slots back to `ancestors`. Each turn doubles the number of generations in between.
    ancestors = parents
    while True:
        further_ancestors = ancestors[ancestors]
        if (further_ancestors == ancestors).all():
            return tree_masks
        tree_masks = tree_masks | (tree_masks[ancestors] << (nodes - ancestors))
        ancestors = further_ancestors


def reached_rows(sampled: Array, tokens: Array, parents: Array) -> Array:
    """Mark the nodes that the target accepts.

    A request's root is its last token, and its other nodes are draft tokens. `sampled` has the target's sample after
    each node. A node is reached if it is a root, or if its parent is reached and its token is its parent's sample.
    """
    is_root = parents == np.arange(len(parents))
    is_reached = is_root | (tokens == sampled[parents])

    # `is_reached` has checked each node's path back to `ancestors`. Each turn doubles the length of that path.
    ancestors = parents
    while True:
        further_ancestors = ancestors[ancestors]
        if (further_ancestors == ancestors).all():
            return is_reached
        is_reached = is_reached & is_reached[ancestors]
        ancestors = further_ancestors


def path_tokens(tokens: list[int], tree_masks: int) -> list[int]:
    """Return the tokens that one node attends to, given the tokens in its sequence's slots up to the node's own."""
    num_masked_slots = tree_masks.bit_length()
    path = tokens[: -1 - num_masked_slots]
    for bit in reversed(range(num_masked_slots)):
        is_other_branch = (tree_masks >> bit) & 1
        if not is_other_branch:
            path.append(tokens[-2 - bit])
    return path + tokens[-1:]
