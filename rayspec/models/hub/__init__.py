"""Finds, downloads, opens and identifies a model's files. Other code reaches them through a `ModelSource`."""
