"""Everything that length prediction changes in a replica's plan."""

import dataclasses

from rayspec.models.specs.plan import ModelPlan, Models


def with_length_prediction(plan: ModelPlan, model: str, models: Models) -> ModelPlan:
    """Return the plan of `model`, which is `target` or `draft`, with its part in predicting answers' lengths.

    A length head reads the hidden states of one model. Without a length head, a probe learns from the target's.
    """
    length_head = models.length_head
    if length_head is None:
        return dataclasses.replace(plan, learns_lengths=model == "target")
    if length_head.reads == model:
        return dataclasses.replace(plan, length_head=length_head.path)
    return plan


def model_with_length_head(target: ModelPlan, draft: ModelPlan | None) -> str | None:
    """Return the model whose hidden states the length head reads, `target` or `draft`, or None without a head."""
    if target.length_head:
        return "target"
    if draft and draft.length_head:
        return "draft"
    return None
