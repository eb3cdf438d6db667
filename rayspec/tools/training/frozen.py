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
from rayspec.models.weights.projection import read_vocabulary_matrix
from rayspec.tools.training.examples import Example
from rayspec.tools.training.loop import precision
from rayspec.tools.training.recipe import Recipe


@dataclass(slots=True, frozen=True)
class Frozen:
    embedding: Tensor
    whole_head: Tensor  # This includes the target's factor on its logits.
    target_ids: Tensor  # The draft vocabulary is the commonest tokens of the answers.
    aux_scales: Tensor  # This is the typical size of each feature of the auxiliary hidden states.
    state_scale: float  # This is the typical size of the state that the output head reads.
    positions: int  # The longest example has this many tokens.

    @classmethod
    def of(cls, recipe: Recipe, target: ModelSpec, examples: list[Example]) -> "Frozen":
        checkpoint = Checkpoint.of(target)
        embedding_name, head_name = embedding_names(checkpoint, target)
        embedding = read_vocabulary_matrix(checkpoint, embedding_name, target)
        head = read_vocabulary_matrix(checkpoint, head_name, target)
        norm = checkpoint.read("model.norm.weight", (target.hidden_size,)).float()
        norm = norm + family_class(target.family).norm_offset

        counts = Counter(token for example in examples for token in example.tokens[example.prompt_length :])
        commonest = [token for token, _ in counts.most_common(recipe.draft_vocab)]
        aux_states = torch.cat([example.state("taps")[example.prompt_length - 1 :] for example in examples[:64]])
        return cls(
            embedding=embedding,
            whole_head=head * target.logit_scale,
            target_ids=torch.tensor(sorted(commonest)),
            aux_scales=aux_states.float().square().mean(0).sqrt() + 1e-4,
            state_scale=float(norm.abs().mean()),
            positions=max(len(example.tokens) for example in examples),
        )

    @property
    def head(self) -> Tensor:
        """The output head's rows for the draft vocabulary."""
        return self.whole_head[self.target_ids].to(precision(torch.device("cpu")))


def teacher_logits(example: Example, head: Tensor) -> Tensor:
    """Return the target's logits over the draft vocabulary. Row i is for the answer's token i."""
    return functional.linear(example.state("target").to(head.device, head.dtype), head).float()
