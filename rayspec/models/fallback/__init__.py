"""Runs the architectures that have no native family, through transformers' own models."""
