"""Finds, downloads and identifies a model's files."""
