"""Plain descriptions of a model and of its caches, which can be made without the model's weights."""
