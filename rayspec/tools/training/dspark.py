"""Trains a DSpark drafter."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from rayspec.models.distributed.collectives import Ranks
from rayspec.models.loading.eagle_config import default_aux_layers
from rayspec.models.specs.model_spec import ModelSpec
from rayspec.tools.training.block_network import BLOCK, DSparkNetwork
from rayspec.tools.training.examples import Example, read_shards
from rayspec.tools.training.frozen import Frozen, teacher_logits
from rayspec.tools.training.loop import run_steps
from rayspec.tools.training.recipe import Recipe

_ANCHORED = 0.5  # the share of an answer's tokens after which a block is drafted, in one epoch
_DECAY = 0.6  # of the weight, from each draft token to the next
_RATE = 4e-3


def train_dspark(recipe: Recipe, target: ModelSpec, device: torch.device, ranks: Ranks) -> None:
    examples = [each for each in read_shards(recipe.states) if not each.held_out and each.length > 1]
    torch.manual_seed(recipe.seed)
    network = DSparkNetwork(target, Frozen.of(recipe, target, examples), examples).to(device)

    def loss_of(example: Example, batch: list[Example]) -> Tensor:
        return _loss(network, example) / (_ANCHORED * sum(each.length for each in batch))

    run_steps(
        recipe,
        examples,
        nn.ModuleList([network]),
        loss_of,
        _RATE,
        ranks,
        lambda: network.save(recipe.output, default_aux_layers(target.layers)),
    )


def _loss(network: DSparkNetwork, example: Example) -> Tensor:
    """Sum the draft tokens' and the confidence head's cross-entropies, over blocks at random places in the answer."""
    device, offsets = network.head.device, torch.arange(BLOCK)
    anchors = torch.randperm(example.length - 1)[: math.ceil(_ANCHORED * (example.length - 1))]  # in the answer
    following = anchors[:, None] + offsets + 1
    weights = (_DECAY**offsets * (following < example.length)).to(device)
    logits, odds = network(example, (example.prompt_length + anchors).to(device))
    teacher, rows = teacher_logits(example, network.teacher_head), following.clamp(max=example.length - 1)
    wanted, logits = teacher.softmax(1)[rows], logits.float()
    divergence = functional.cross_entropy(logits.flatten(0, 1), wanted.flatten(0, 1), reduction="none").view_as(rows)
    agrees = (logits.detach().max(-1).indices == teacher.max(1).indices[rows]).float()
    confidence_loss = functional.binary_cross_entropy_with_logits(odds.float(), agrees, reduction="none")
    return ((divergence + confidence_loss) * weights).sum()
