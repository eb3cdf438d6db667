"""Finds GGUF files, and presents their metadata and tensors as transformers would have them."""
