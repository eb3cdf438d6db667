"""The decoder that every model family shares, and how a model's config and weights are read."""
