"""Predicts how many tokens are still to come, from a hidden state (OUTLETS, arXiv 2609.01068)."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from rayspec.models.specs.length_file import FORMAT, FORMAT_VERSION

_INTERMEDIATE_SIZE = 256
_DROPOUT = 0.3
_INITIAL_LOG_LENGTH = 4.0
_MAX_LOG_LENGTH = 14
_MIN_SPREAD = 1e-3


class LengthHead(nn.Module):
    """A small MLP that predicts log(1 + remaining tokens) from a hidden state and the number of tokens so far.

    The names of its layers and buffers are the keys of its file.
    """

    centre: Tensor  # This is the mean of each channel of the normed hidden states.
    spread: Tensor  # This is the standard deviation of each channel.

    def __init__(self, width: int) -> None:
        """`width` is the size of the hidden states."""
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("spread", torch.ones(width))
        self.state = nn.Linear(width, _INTERMEDIATE_SIZE)
        self.progress = nn.Linear(2, _INTERMEDIATE_SIZE, bias=False)
        self.out = nn.Linear(_INTERMEDIATE_SIZE, 1)
        nn.init.constant_(self.out.bias, _INITIAL_LOG_LENGTH)

    def forward(self, states: Tensor, generated: Tensor) -> Tensor:
        """Take hidden states [rows, width] and each row's number of generated tokens. Returns [rows]."""
        standardised = (_rms_norm(states) - self.centre) / self.spread
        standardised = nn.functional.dropout(standardised, _DROPOUT, self.training)

        # The number of tokens so far comes in on a logarithmic and on a linear scale, each brought near one.
        progress = torch.stack([generated.log1p() - 3, generated / 256], dim=1)

        intermediate = self.state(standardised) + self.progress(progress)
        return self.out(nn.functional.gelu(intermediate)).squeeze(1)

    def standardise(self, states: Tensor) -> None:
        """Set each channel's mean and standard deviation from these hidden states."""
        normed = _rms_norm(states)
        self.centre = normed.mean(0)
        self.spread = normed.std(0, correction=0) + _MIN_SPREAD

    @torch.no_grad()
    def remaining(self, states: Tensor, generated: Tensor) -> Tensor:
        """Predict each row's number of remaining tokens, on the device."""
        log_lengths = self(states, generated.float())
        return log_lengths.nan_to_num().clamp(0, _MAX_LOG_LENGTH).expm1()

    def predict(self, states: Tensor, generated: Sequence[int]) -> list[float]:
        """Predict each row's number of remaining tokens, and wait for the result."""
        return self.remaining(states, states.new_tensor(generated)).tolist()

    def save(self, path: Path, reads: str, target: str) -> None:
        """`reads` says whose hidden state the head reads, "draft" or "target". `target` is the target's name."""
        metadata = {"format": FORMAT, "version": str(FORMAT_VERSION), "reads": reads, "target": target}
        tensors = {name: tensor.cpu() for name, tensor in self.state_dict().items()}
        save_file(tensors, path, metadata)

    @classmethod
    def load(cls, path: str, device: torch.device) -> "LengthHead":
        tensors = load_file(path)
        head = cls(len(tensors["centre"]))
        head.load_state_dict(tensors)
        return head.to(device).eval()


def length_loss(predicted: Tensor, remaining: Tensor, cut: Tensor) -> Tensor:
    """Return each row's squared error in log length.

    `cut` marks the answers that were truncated. Their lengths are lower bounds, so a longer prediction is no error.
    """
    error = predicted.float() - remaining.log1p()
    return torch.where(cut & (error > 0), 0, error) ** 2


def _rms_norm(hidden_states: Tensor) -> Tensor:
    return nn.functional.rms_norm(hidden_states.float(), hidden_states.shape[1:])
