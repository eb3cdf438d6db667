"""The training loop that all drafters share. Each process of a group runs it."""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from random import Random
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rayspec.files.progress import progress_bar
from rayspec.models.distributed.collectives import Ranks
from rayspec.tools.training.examples import Example
from rayspec.tools.training.recipe import Recipe

_BATCH = 8  # A batch has this many examples for every 20,000 in the data.
_SAVE_SECONDS = 60

# A function of this type returns an example's part of its batch's loss.
Loss = Callable[[Example, list[Example]], Tensor]


def run_steps(
    recipe: Recipe,
    examples: list[Example],
    modules: nn.ModuleList,
    loss_of: Loss,
    rate: float,
    ranks: Ranks,
    save: Callable[[], None],
) -> None:
    """Train the modules, from the last checkpoint if there is one. The first module is the drafter."""
    optimizers = _optimizers(modules)
    device = next(modules.parameters()).device
    parts: list[Any] = [modules, *optimizers]
    path = recipe.checkpoint
    done = 0
    if path.exists():
        done, states = torch.load(path, device, weights_only=True)
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)

    batches = _batches(examples, recipe)
    saved = time.monotonic()
    with progress_bar("Training", len(batches), done, "step") as bar:
        bar.disable = ranks.rank > 0
        for step in range(done, len(batches)):
            torch.manual_seed(recipe.seed + step * ranks.size + ranks.rank)
            loss = _backward(modules, loss_of, batches[step], ranks)
            _update(modules, optimizers, rate * _rate_factor(step, len(batches)))
            bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
            bar.update()
            if ranks.rank == 0 and time.monotonic() - saved > _SAVE_SECONDS:
                torch.save((step + 1, [part.state_dict() for part in parts]), path.with_suffix(".part"))
                path.with_suffix(".part").replace(path)
                saved = time.monotonic()
    if ranks.rank == 0:
        save()
        path.unlink(missing_ok=True)


def precision(device: torch.device) -> torch.dtype:
    """Return the dtype of training's matmuls: bfloat16 where the device has instructions for it."""
    if device.type == "cuda" or torch.cpu._is_avx512_bf16_supported():
        return torch.bfloat16
    return torch.float32


def autocast(device: torch.device) -> torch.autocast:
    """Return the context for a network's forward pass, whose frozen output head is held in `precision`."""
    return torch.autocast(device.type, torch.bfloat16, precision(device) == torch.bfloat16)


class _WithoutBfloat16(TorchFunctionMode):
    """Keeps Muon's matmuls in float32. In bfloat16 they take seconds each on a CPU without the instructions."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.bfloat16:
            return args[0].clone()
        return function(*args, **kwargs or {})


def _rate_factor(step: int, num_steps: int) -> float:
    """Warm the learning rate up over 20 steps, and let it fall to zero over the last two thirds of the steps."""
    warm_up = (step + 1) / 20
    decay = 1.5 * (1 - step / num_steps)
    return min(warm_up, 1, decay)


def _optimizers(modules: nn.ModuleList) -> list[torch.optim.Optimizer]:
    """Muon for the drafter's matrices, and AdamW for the rest. A group's `share` scales its learning rate."""
    own = list(modules[0].parameters())
    matrices = [parameter for parameter in own if parameter.dim() == 2]
    others = [parameter for parameter in own if parameter.dim() != 2]
    groups = [{"params": others, "weight_decay": 0.0, "share": 1.0}]
    groups += [{"params": list(head.parameters()), "weight_decay": 1.0, "share": 0.25} for head in modules[1:]]
    return [torch.optim.Muon(matrices, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"), torch.optim.AdamW(groups)]


def _batches(examples: list[Example], recipe: Recipe) -> list[list[Example]]:
    random = Random(recipe.seed)
    order = [example for _ in range(recipe.epochs) for example in random.sample(examples, len(examples))]
    size = _BATCH * math.ceil(len(examples) / 20_000)
    return [order[first : first + size] for first in range(0, len(order), size)]


def _backward(modules: nn.Module, loss_of: Loss, batch: list[Example], ranks: Ranks) -> float:
    device = next(modules.parameters()).device
    total = 0.0
    for example in batch[ranks.rank :: ranks.size]:
        with autocast(device):
            loss = loss_of(example, batch)
        loss.backward()
        total += float(loss.detach())

    if ranks.size > 1:
        for parameter in modules.parameters():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            dist.all_reduce(parameter.grad)
    return total * ranks.size


def _update(modules: nn.Module, optimizers: list[torch.optim.Optimizer], rate: float) -> None:
    nn.utils.clip_grad_norm_(modules.parameters(), 1.0)
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = rate * group.get("share", 1.0)
        dtype = precision(optimizer.param_groups[0]["params"][0].device)
        with nullcontext() if dtype == torch.bfloat16 else _WithoutBfloat16():
            optimizer.step()
        optimizer.zero_grad()
