"""Tracks which request holds which KV blocks. The tensors themselves are in the workers."""
