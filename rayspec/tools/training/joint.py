"""Trains the drafter and its length head together. Each process of a group runs this."""

import math
import time
from collections import Counter
from contextlib import nullcontext
from random import Random
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from rayspec.files.progress import progress_bar
from rayspec.models.checkpoint import Checkpoint
from rayspec.models.collectives import Ranks
from rayspec.models.eagle_config import default_taps
from rayspec.models.length_file import FILES
from rayspec.models.length_head import LengthHead, length_loss
from rayspec.models.spec import ModelSpec
from rayspec.models.weights import embedding_names
from rayspec.tools.training.examples import Example, read_shards
from rayspec.tools.training.network import EagleNetwork, head_spec
from rayspec.tools.training.recipe import Recipe

_UNROLLED = 3
_STEP_DECAY = 0.8
_LENGTH_WEIGHT = 0.1
_BATCH = 8  # examples
_RATE = 4e-3
_SAVE_SECONDS = 60


def train_jointly(recipe: Recipe, target: ModelSpec, device: torch.device, ranks: Ranks) -> None:
    examples = [each for each in read_shards(recipe.states) if not each.held_out]
    torch.manual_seed(recipe.seed)
    network, length_head = build_network(recipe, target, examples).to(device), LengthHead(target.hidden_size).to(device)
    modules = nn.ModuleList([network, length_head])
    optimizers = _optimizers(network, length_head)
    parts: list[Any] = [modules, *optimizers]
    path, done = recipe.output / "checkpoint.pt", 0
    if path.exists():
        done, states = torch.load(path, device, weights_only=True)
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)
    batches, saved = _batches(examples, recipe), time.monotonic()
    with progress_bar("Training", len(batches), done, "step") as bar:
        bar.disable = ranks.rank > 0
        for step in range(done, len(batches)):
            torch.manual_seed(recipe.seed + step * ranks.size + ranks.rank)
            loss = _backward(network, length_head, batches[step], ranks)
            _update(modules, optimizers, _RATE * min((step + 1) / 20, 1, 1.5 * (1 - step / len(batches))))
            bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
            bar.update()
            if ranks.rank == 0 and time.monotonic() - saved > _SAVE_SECONDS:
                torch.save((step + 1, [part.state_dict() for part in parts]), path.with_suffix(".part"))
                path.with_suffix(".part").replace(path)
                saved = time.monotonic()
    if ranks.rank == 0:
        network.save(recipe.output, default_taps(target.layers))
        length_head.save(recipe.output / FILES["draft"], "draft", recipe.target)
        path.unlink(missing_ok=True)


def build_network(recipe: Recipe, target: ModelSpec, examples: list[Example]) -> EagleNetwork:
    checkpoint, shape = Checkpoint.of(target), (target.vocab_size, target.hidden_size)
    embedding_name, head_name = embedding_names(checkpoint, target)
    embedding = checkpoint.read(f"{embedding_name}.weight", shape).clone()
    head = embedding if head_name == embedding_name else checkpoint.read(f"{head_name}.weight", shape)
    counts = Counter(token for each in examples for token in each.tokens[each.prompt_length :])
    ids = torch.tensor(sorted(token for token, _ in counts.most_common(recipe.draft_vocab)))
    taps = torch.cat([each.state("taps")[each.prompt_length - 1 :] for each in examples[:64]]).float()
    positions = max(len(each.tokens) for each in examples)
    network = EagleNetwork(
        head_spec(target),
        embedding,
        (head[ids] * target.logit_scale).to(_precision(torch.device("cpu"))),
        ids,
        taps.square().mean(0).sqrt() + 1e-4,
        positions,
    )
    network.norm.weight.data.copy_(checkpoint.read("model.norm.weight", shape[1:]).abs().mean())
    return network


def _precision(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type == "cuda" or torch.cpu._is_avx512_bf16_supported() else torch.float32


class _WithoutBfloat16(TorchFunctionMode):
    """Keeps Muon's matmuls in float32. In bfloat16 they take seconds each on a CPU without the instructions."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].clone() if function is Tensor.bfloat16 else function(*args, **kwargs or {})


def _optimizers(network: EagleNetwork, length_head: LengthHead) -> list[torch.optim.Optimizer]:
    matrices = [each for each in network.parameters() if each.dim() == 2]
    others = [each for each in network.parameters() if each.dim() != 2]
    groups = [
        {"params": others, "weight_decay": 0.0, "share": 1.0},
        {"params": length_head.parameters(), "weight_decay": 1.0, "share": 0.25},
    ]
    return [torch.optim.Muon(matrices, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"), torch.optim.AdamW(groups)]


def _batches(examples: list[Example], recipe: Recipe) -> list[list[Example]]:
    random = Random(recipe.seed)
    order = [each for _ in range(recipe.epochs) for each in random.sample(examples, len(examples))]
    size = _BATCH * math.ceil(len(examples) / 20_000)
    return [order[first : first + size] for first in range(0, len(order), size)]


def _backward(network: EagleNetwork, length_head: LengthHead, batch: list[Example], ranks: Ranks) -> float:
    device, tokens, total = network.head.device, sum(each.length for each in batch), 0.0
    for example in batch[ranks.rank :: ranks.size]:
        with torch.autocast(device.type, torch.bfloat16, _precision(device) == torch.bfloat16):
            divergence, length_error = _losses(network, length_head, example)
        (divergence / tokens + _LENGTH_WEIGHT * length_error / len(batch)).backward()
        total += float(divergence.detach()) / tokens
    for parameter in [*network.parameters(), *length_head.parameters()] if ranks.size > 1 else []:
        parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        dist.all_reduce(parameter.grad)
    return total * ranks.size


def _losses(network: EagleNetwork, length_head: LengthHead, example: Example) -> tuple[Tensor, Tensor]:
    """The cross-entropy to the target's distribution, summed over rows and steps, and the length head's mean error."""
    device = network.head.device
    teacher = functional.linear(example.state("target").to(device, network.head.dtype), network.head).float().softmax(1)
    states = list(network.unroll(example, _UNROLLED))
    divergence = states[0].new_zeros(())
    for step, state in enumerate(states):
        logits = network.logits(state[:-1]).float()
        divergence = divergence + _STEP_DECAY**step * functional.cross_entropy(
            logits, teacher[step + 1 :], reduction="sum"
        )
    generated, remaining = (each.to(device) for each in example.progress())
    errors = length_loss(length_head(states[0], generated), remaining, torch.tensor(example.cut, device=device))
    return divergence, (errors[0] + errors.mean()) / 2  # the first row gives the static prediction


def _update(modules: nn.Module, optimizers: list[torch.optim.Optimizer], rate: float) -> None:
    nn.utils.clip_grad_norm_(modules.parameters(), 1.0)
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = rate * group.get("share", 1.0)
        precision = _precision(optimizer.param_groups[0]["params"][0].device)
        with nullcontext() if precision == torch.bfloat16 else _WithoutBfloat16():
            optimizer.step()
        optimizer.zero_grad()
