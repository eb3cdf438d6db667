"""The formats of quantised checkpoints: which ones a config may name, and how each stores a matrix."""
