"""Reads configs, builds models from them, and checks new weights against them."""
