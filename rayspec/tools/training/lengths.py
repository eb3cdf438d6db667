"""Fits a length head alone, on states that are already stored."""

import copy
import math
from collections.abc import Callable
from random import Random

import torch
from torch import Tensor

from rayspec.models.heads.length import LengthHead, length_loss
from rayspec.tools.training.examples import Example

States = Callable[[Example], Tensor]  # of the answer's rows

_BATCH = 32  # examples
_ROWS = 7  # sampled from each example, beside its first
_PATIENCE = 8  # validation checks without a gain, after which training stops
_CHECK_STEPS = 20


def fit_length_head(examples: list[Example], states: States, seed: int) -> LengthHead:
    """Train a length head on stored states, with early stopping on an eighth of the examples."""
    torch.manual_seed(seed)
    random, validation = Random(seed), examples[::8][:512]
    training = [each for index, each in enumerate(examples) if index % 8] or validation
    validation_rows = _rows(validation * 4, states, random)
    head = LengthHead(validation_rows[0].shape[1])
    head.standardise(_rows(training[:1024], states, random)[0])
    optimizer = torch.optim.AdamW(head.parameters(), 5e-4, weight_decay=0.1)
    best, lowest, waited = copy.deepcopy(head), math.inf, 0
    while waited < _PATIENCE:
        for _ in range(_CHECK_STEPS):
            _loss(head.train(), *_rows(random.choices(training, k=_BATCH), states, random)).backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            loss = float(_loss(head.eval(), *validation_rows))
        best, lowest, waited = (copy.deepcopy(head), loss, 0) if loss < lowest - 1e-3 else (best, lowest, waited + 1)
    return best.eval()


def _rows(examples: list[Example], states: States, random: Random) -> tuple[Tensor, ...]:
    """Sample training rows: each example's first, and some others.

    Returns their states, tokens generated, tokens to come, and whether the answer was truncated.
    """
    parts = []
    for example in examples:
        rows = [0, *random.choices(range(example.length), k=_ROWS)]
        parts.append(
            (states(example)[rows], *(each[rows] for each in example.progress()), torch.full((len(rows),), example.cut))
        )
    return tuple(torch.cat(column) for column in zip(*parts, strict=True))


def _loss(head: LengthHead, states: Tensor, generated: Tensor, remaining: Tensor, cut: Tensor) -> Tensor:
    errors = length_loss(head(states, generated), remaining, cut).view(-1, 1 + _ROWS)
    return (errors[:, 0].mean() + errors[:, 1:].mean()) / 2
