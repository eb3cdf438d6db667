"""Splits a model's answer into reasoning, text and tool calls."""
