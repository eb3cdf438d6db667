"""The decoder, and how its description and weights are read."""
