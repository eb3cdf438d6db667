"""Trains an EAGLE-3 head and its length head together."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from rayspec.models.distributed.collectives import Ranks
from rayspec.models.heads.length import LengthHead, length_loss
from rayspec.models.loading.eagle_config import default_aux_layers
from rayspec.models.specs.length_file import FILES
from rayspec.models.specs.model_spec import ModelSpec
from rayspec.tools.training.examples import Example, read_shards
from rayspec.tools.training.frozen import Frozen, teacher_logits
from rayspec.tools.training.loop import run_steps
from rayspec.tools.training.network import EagleNetwork, head_spec
from rayspec.tools.training.recipe import Recipe

_UNROLLED = 3
_STEP_DECAY = 0.8
_LENGTH_WEIGHT = 0.1
_RATE = 4e-3


def train_jointly(recipe: Recipe, target: ModelSpec, device: torch.device, ranks: Ranks) -> None:
    examples = [example for example in read_shards(recipe.states) if not example.held_out]
    torch.manual_seed(recipe.seed)
    network = build_network(recipe, target, examples).to(device)
    length_head = LengthHead(target.hidden_size).to(device)

    def loss_of(example: Example, batch: list[Example]) -> Tensor:
        divergence, length_error = _losses(network, length_head, example)
        num_batch_tokens = sum(member.length for member in batch)
        return divergence / num_batch_tokens + _LENGTH_WEIGHT * length_error / len(batch)

    def save() -> None:
        network.save(recipe.output, default_aux_layers(target.layers))
        length_head.save(recipe.output / FILES["draft"], "draft", recipe.target)

    run_steps(recipe, examples, nn.ModuleList([network, length_head]), loss_of, _RATE, ranks, save)


def build_network(recipe: Recipe, target: ModelSpec, examples: list[Example]) -> EagleNetwork:
    given = Frozen.of(recipe, target, examples)
    network = EagleNetwork(
        head_spec(target), given.embedding, given.head, given.target_ids, given.aux_scales, given.positions
    )
    network.norm.weight.data.fill_(given.state_scale)
    return network


def _losses(network: EagleNetwork, length_head: LengthHead, example: Example) -> tuple[Tensor, Tensor]:
    """Return the cross-entropy to the target, summed over rows and steps, and the length head's mean error."""
    device = network.head.device
    teacher = teacher_logits(example, network.head).softmax(1)
    states = list(network.unroll(example, _UNROLLED))
    divergence = states[0].new_zeros(())
    for step, state in enumerate(states):
        logits = network.logits(state[:-1]).float()
        cross_entropy = functional.cross_entropy(logits, teacher[step + 1 :], reduction="sum")
        divergence = divergence + _STEP_DECAY**step * cross_entropy

    generated, remaining = (counts.to(device) for counts in example.progress())
    errors = length_loss(length_head(states[0], generated), remaining, torch.tensor(example.cut, device=device))
    # The first row predicts the whole length, and weighs as much as all the rows together.
    return divergence, (errors[0] + errors.mean()) / 2
