"""Turns logits into tokens, in the same way for the drafter and the target."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rayspec.kernels.interface import Draw, Kernels
from rayspec.kernels.noise import noise_key
from rayspec.protocol import Logprob, Sampling, Vocabulary
from rayspec.workers.constraints import Constraints


@dataclass(slots=True)
class Slot:
    """A position to fill."""

    sampling: Sampling
    position: int
    history: list[int] | None  # every earlier token, guesses included, if the sampling needs them


class Sampler:
    def __init__(self, kernels: Kernels, vocabulary: Vocabulary) -> None:
        self._kernels = kernels
        self._constraints = Constraints(vocabulary)

    def pick(self, logits: Tensor, slots: Sequence[Slot]) -> list[int]:
        """Each row's token, or -1 where none is allowed. Leaves the noisy scores in `logits`."""
        self.adjust(logits, slots)
        return self._kernels.pick(logits, [draw_at(slot.sampling, slot.position) for slot in slots])

    def adjust(self, logits: Tensor, slots: Sequence[Slot]) -> None:
        """Apply what needs the host: bias, penalties and masks."""
        for index, slot in enumerate(slots):
            sampling, history = slot.sampling, slot.history or []
            if sampling.logit_bias:
                _add_bias(logits[index], sampling.logit_bias)
            if sampling.penalised:
                _penalise(logits[index], sampling, history)
            if banned := _banned(slot):
                logits[index, [token for token in banned if token < logits.shape[1]]] = -math.inf
            if sampling.allowed_token_ids:
                _keep_only(logits[index], sampling.allowed_token_ids)
            if sampling.grammar:
                forbidden = self._constraints.forbidden(sampling, history, logits.shape[1])
                logits[index].masked_fill_(forbidden.to(logits.device), -math.inf)

    def logprob(self, logits: Tensor, token: int, top: int) -> Logprob:
        """From one row of raw logits."""
        (summary,) = self._kernels.summarise(logits[None])
        values, tokens = logits.topk(min(top, len(logits)))

        def normalised(logit: float) -> float:
            return logit - summary.peak - summary.log_total

        best = dict(zip(tokens.tolist(), map(normalised, values.tolist()), strict=True))
        return Logprob(token, normalised(float(logits[token])), best)


def draw_at(sampling: Sampling, position: int) -> Draw:
    log_min_p = math.log(sampling.min_p) if sampling.min_p else -math.inf
    key = noise_key(sampling.seed, position) if sampling.temperature else 0
    return Draw(sampling.temperature, sampling.top_k, sampling.top_p, log_min_p, key)


def _banned(slot: Slot) -> list[int]:
    """The end tokens before `min_tokens`, and the tokens that would complete a bad word."""
    sampling = slot.sampling
    early = slot.position - sampling.prompt_length < sampling.min_tokens
    output = slot.history[sampling.prompt_length :] if slot.history and sampling.bad_words else []
    endings = [word[-1] for word in sampling.bad_words if len(word) == 1 or output[1 - len(word) :] == word[:-1]]
    return endings + sampling.stop_token_ids * early


# A drafter's vocabulary can be the smaller one, so these pass over ids beyond the row.


def _add_bias(row: Tensor, bias: dict[int, float]) -> None:
    tokens = [token for token in bias if token < len(row)]
    row[tokens] += row.new_tensor([bias[token] for token in tokens])


def _keep_only(row: Tensor, allowed: list[int]) -> None:
    tokens = [token for token in allowed if token < len(row)]
    kept = row[tokens]
    row.fill_(-math.inf)[tokens] = kept


def _penalise(row: Tensor, sampling: Sampling, history: list[int]) -> None:
    """Repetition counts the prompt too; presence and frequency count only the output."""
    tokens = torch.tensor(history, device=row.device)
    if sampling.repetition_penalty != 1:
        seen = tokens[tokens < len(row)]
        logits, penalty = row[seen], sampling.repetition_penalty
        row[seen] = torch.where(logits > 0, logits / penalty, logits * penalty)
    output = tokens[sampling.prompt_length :]
    seen, counts = output[output < len(row)].unique(return_counts=True)
    row[seen] -= counts * sampling.frequency_penalty + sampling.presence_penalty
