"""JSON schemas: what a grammar can enforce of them, and what becomes of the rest."""
