"""What a drafter takes from its target and from the examples, and does not train."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from rayspec.models.families import family_class
from rayspec.models.specs.model_spec import ModelSpec
from rayspec.models.weights.checkpoint import Checkpoint
from rayspec.models.weights.loader import embedding_names
from rayspec.tools.training.examples import Example
from rayspec.tools.training.loop import precision
from rayspec.tools.training.recipe import Recipe


@dataclass(slots=True, frozen=True)
class Frozen:
    embedding: Tensor
    whole_head: Tensor  # with the target's factor on its logits
    target_ids: Tensor  # the draft vocabulary: the commonest tokens of the answers
    tap_scales: Tensor  # each feature's typical size
    state_scale: float  # the typical size of the state that the output head reads
    positions: int  # in the longest example

    @classmethod
    def of(cls, recipe: Recipe, target: ModelSpec, examples: list[Example]) -> "Frozen":
        checkpoint, shape = Checkpoint.of(target), (target.vocab_size, target.hidden_size)
        embedding, head = (
            checkpoint.read(f"{name}.weight", shape).clone() for name in embedding_names(checkpoint, target)
        )
        counts = Counter(token for each in examples for token in each.tokens[each.prompt_length :])
        ids = torch.tensor(sorted(token for token, _ in counts.most_common(recipe.draft_vocab)))
        aux_layers = torch.cat([each.state("taps")[each.prompt_length - 1 :] for each in examples[:64]]).float()
        norm = checkpoint.read("model.norm.weight", shape[1:]).float() + family_class(target.family).norm_offset
        longest = max(len(each.tokens) for each in examples)
        return cls(
            embedding,
            head * target.logit_scale,
            ids,
            aux_layers.square().mean(0).sqrt() + 1e-4,
            float(norm.abs().mean()),
            longest,
        )

    @property
    def head(self) -> Tensor:
        """The output head's rows for the draft vocabulary."""
        return self.whole_head[self.target_ids].to(precision(torch.device("cpu")))


def teacher_logits(example: Example, head: Tensor) -> Tensor:
    """The target's logits over the draft vocabulary. Row i is for the answer's token i."""
    return functional.linear(example.state("target").to(head.device, head.dtype), head).float()
