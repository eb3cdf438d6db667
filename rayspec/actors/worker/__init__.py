"""The process that holds a model: a rank of the target, a drafter or a reward model."""
