"""Compiles schemas, patterns and grammars for llguidance."""
