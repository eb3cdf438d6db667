"""Applies a request's token rules to the logits of one position."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from rayspec.errors import RequestError
from rayspec.protocol import Array, Sampling
from rayspec.sampling.grammar import Grammar
from rayspec.sampling.logits_processors import LogitsProcessors
from rayspec.sampling.thinking import Phase


@dataclass(slots=True)
class HostRow:
    """A position whose sampling needs work on the host: a bias, a penalty or a mask."""

    sampling: Sampling
    position: int
    history: Array  # every earlier token, draft tokens included, if the sampling needs them
    logits_processors: LogitsProcessors | None
    problem: str | None = None  # why its grammar allowed no token
    deferred: bool = False  # there was no time for its grammar's mask, so it must be sampled in a later step


def masks_at(logits_processors: LogitsProcessors, place: HostRow) -> Iterator[tuple[str, Callable[[Tensor], object]]]:
    """Yield each setting that forbids tokens here, by name, with a function that applies it to a row of logits."""
    sampling, output = place.sampling, place.history[place.sampling.prompt_length :]
    phase = logits_processors.thinking.phase(output) if logits_processors.thinking else Phase(answer_start=0)
    if len(logits_processors.allowed):
        yield "allowed_token_ids", lambda row: _keep_only(row, logits_processors.allowed)
    if phase.forced is not None:
        yield "thinking_token_budget", lambda row: _keep_only(row, torch.tensor([phase.forced]))
    elif (
        logits_processors.grammar and phase.answer_start is None
    ):  # the answer that the grammar promises is still to come
        yield "structured_outputs", lambda row: _forbid(row, logits_processors.end_tokens)
    elif grammar := logits_processors.grammar:
        yield "structured_outputs", lambda row: _apply_grammar(row, grammar, place, phase)
    if endings := logits_processors.bad_endings(output):
        yield "bad_words", lambda row: _forbid(row, torch.tensor(endings))
    if place.position - sampling.prompt_length < sampling.min_tokens:
        yield "min_tokens", lambda row: _forbid_stops(row, logits_processors)


def _apply_grammar(row: Tensor, grammar: Grammar, place: HostRow, phase: Phase) -> None:
    try:
        forbidden = grammar.forbidden(place.sampling, place.history, len(row), phase.answer_start or 0)
        if phase.also_allowed:
            forbidden[[token for token in phase.also_allowed if token < len(row)]] = False
        openings = place.logits_processors.call_openings if place.logits_processors else []
        if openings and place.position - place.sampling.prompt_length == phase.answer_start:
            _weigh_call(row, _on_device_of(row, forbidden), openings + phase.also_allowed)
        row.masked_fill_(_on_device_of(row, forbidden), -math.inf)
    except RequestError as error:
        place.problem = str(error)
        row.fill_(-math.inf)


def _weigh_call(row: Tensor, forbidden: Tensor, openings: list[int]) -> None:
    """Where an answer is either a call or JSON, raise the JSON's first tokens to the best logit of any other answer.

    A model that is done with its tools wants to write a sentence. With that forbidden, a call and JSON are both so
    unlikely that chance would choose, and an agent would repeat its call for ever.
    """
    answers = _forbid(row.clone(), torch.tensor(openings))
    allowed = answers.masked_fill(forbidden, -math.inf)
    row.copy_(torch.where(allowed > -math.inf, row + (answers.max() - allowed.max()), row))


def _forbid_stops(row: Tensor, logits_processors: LogitsProcessors) -> None:
    """Forbid the stop tokens, unless a grammar has left nothing else: a complete structure outranks `min_tokens`."""
    rest = _forbid(row.clone(), logits_processors.held_back)
    row.copy_(torch.where(rest.max() > -math.inf, rest, row) if logits_processors.grammar else rest)


# A draft model's vocabulary can be the smaller one, so these pass over ids beyond the row.


def add_bias(row: Tensor, logits_processors: LogitsProcessors) -> None:
    known = logits_processors.biased < len(row)
    row[_on_device_of(row, logits_processors.biased[known])] += _on_device_of(row, logits_processors.biases[known])


def _forbid(row: Tensor, tokens: Tensor) -> Tensor:
    return row.index_fill_(0, _on_device_of(row, tokens[tokens < len(row)]), -math.inf)


def _keep_only(row: Tensor, allowed: Tensor) -> None:
    tokens = _on_device_of(row, allowed[allowed < len(row)])
    kept = row[tokens]
    row.fill_(-math.inf)[tokens] = kept


def _on_device_of(row: Tensor, values: Tensor) -> Tensor:
    return values.to(row.device, non_blocking=True)
