"""Reads a checkpoint's tensors into the layouts of the kernels."""
