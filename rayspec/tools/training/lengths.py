"""Fits a length head alone, on states that are already stored."""

import copy
import math
from collections.abc import Callable
from random import Random

import torch
from torch import Tensor

from rayspec.models.heads.length import LengthHead, length_loss
from rayspec.tools.training.examples import Example

# A function of this type returns the hidden states of an answer's rows.
States = Callable[[Example], Tensor]

_BATCH = 32  # A batch has this many examples.
_ROWS = 7  # This many rows are sampled from each example, besides its first row.
_PATIENCE = 8  # Training stops after this many validation checks without a gain.
_CHECK_STEPS = 20


def fit_length_head(examples: list[Example], states: States, seed: int) -> LengthHead:
    """Train a length head on stored states, with early stopping on an eighth of the examples."""
    torch.manual_seed(seed)
    random = Random(seed)
    validation = examples[::8][:512]
    training = [example for index, example in enumerate(examples) if index % 8] or validation
    validation_rows = _rows(validation * 4, states, random)
    head = LengthHead(validation_rows[0].shape[1])
    head.standardise(_rows(training[:1024], states, random)[0])
    optimizer = torch.optim.AdamW(head.parameters(), 5e-4, weight_decay=0.1)

    best = copy.deepcopy(head)
    lowest = math.inf
    waited = 0
    while waited < _PATIENCE:
        for _ in range(_CHECK_STEPS):
            batch_rows = _rows(random.choices(training, k=_BATCH), states, random)
            _loss(head.train(), *batch_rows).backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            loss = float(_loss(head.eval(), *validation_rows))

        if loss < lowest - 1e-3:
            best = copy.deepcopy(head)
            lowest = loss
            waited = 0
        else:
            waited += 1
    return best.eval()


def _rows(examples: list[Example], states: States, random: Random) -> tuple[Tensor, ...]:
    """Sample training rows: each example's first, and some others.

    Returns their states, tokens generated, tokens to come, and whether the answer was truncated.
    """
    parts = []
    for example in examples:
        rows = [0, *random.choices(range(example.length), k=_ROWS)]
        generated, remaining = example.progress()
        cut = torch.full((len(rows),), example.cut)
        parts.append((states(example)[rows], generated[rows], remaining[rows], cut))
    return tuple(torch.cat(column) for column in zip(*parts, strict=True))


def _loss(head: LengthHead, states: Tensor, generated: Tensor, remaining: Tensor, cut: Tensor) -> Tensor:
    errors = length_loss(head(states, generated), remaining, cut).view(-1, 1 + _ROWS)
    return (errors[:, 0].mean() + errors[:, 1:].mean()) / 2
