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

_ANCHORED = 0.5  # In one epoch, a block is drafted after this share of an answer's tokens.
_DECAY = 0.6  # Each draft token's loss weighs this share of the loss of the token before it.
_RATE = 4e-3


def train_dspark(recipe: Recipe, target: ModelSpec, device: torch.device, ranks: Ranks) -> None:
    examples = [example for example in read_shards(recipe.states) if not example.held_out and example.length > 1]
    torch.manual_seed(recipe.seed)
    network = DSparkNetwork(target, Frozen.of(recipe, target, examples), examples).to(device)

    def loss_of(example: Example, batch: list[Example]) -> Tensor:
        num_batch_tokens = sum(member.length for member in batch)
        return _loss(network, example) / (_ANCHORED * num_batch_tokens)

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
    device = network.head.device
    offsets = torch.arange(BLOCK)
    num_anchors = math.ceil(_ANCHORED * (example.length - 1))
    anchors = torch.randperm(example.length - 1)[:num_anchors]  # These are positions within the answer.
    following = anchors[:, None] + offsets + 1
    weights = (_DECAY**offsets * (following < example.length)).to(device)
    logits, odds = network(example, (example.prompt_length + anchors).to(device))

    teacher = teacher_logits(example, network.teacher_head)
    rows = following.clamp(max=example.length - 1)
    wanted = teacher.softmax(1)[rows]
    logits = logits.float()
    divergence = functional.cross_entropy(logits.flatten(0, 1), wanted.flatten(0, 1), reduction="none").view_as(rows)

    agrees = (logits.detach().max(-1).indices == teacher.max(1).indices[rows]).float()
    confidence_loss = functional.binary_cross_entropy_with_logits(odds.float(), agrees, reduction="none")
    return ((divergence + confidence_loss) * weights).sum()
