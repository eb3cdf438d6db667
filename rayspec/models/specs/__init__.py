"""Plain descriptions of a model, which need neither torch nor the model's files."""
