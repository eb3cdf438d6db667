"""Predicts how many tokens are still to come, from a hidden state (OUTLETS, arXiv 2609.01068)."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from rayspec.models.specs.length_file import FORMAT, FORMAT_VERSION

_HIDDEN = 256
_DROPOUT = 0.3


class LengthHead(nn.Module):
    """A small MLP that predicts log(1 + remaining tokens) from a hidden state and the number of tokens so far."""

    centre: Tensor
    spread: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("spread", torch.ones(width))
        self.state = nn.Linear(width, _HIDDEN)
        self.progress = nn.Linear(2, _HIDDEN, bias=False)
        self.out = nn.Linear(_HIDDEN, 1)
        nn.init.constant_(self.out.bias, 4.0)

    def forward(self, states: Tensor, generated: Tensor) -> Tensor:
        states = (nn.functional.rms_norm(states.float(), states.shape[1:]) - self.centre) / self.spread
        progress = torch.stack([generated.log1p() - 3, generated / 256], dim=1)
        inner = self.state(nn.functional.dropout(states, _DROPOUT, self.training)) + self.progress(progress)
        return self.out(nn.functional.gelu(inner)).squeeze(1)

    def standardise(self, states: Tensor) -> None:
        normed = nn.functional.rms_norm(states.float(), states.shape[1:])
        self.centre, self.spread = normed.mean(0), normed.std(0, correction=0) + 1e-3

    @torch.no_grad()
    def remaining(self, states: Tensor, generated: Tensor) -> Tensor:
        return self(states, generated.float()).nan_to_num().clamp(0, 14).expm1()

    def predict(self, states: Tensor, generated: Sequence[int]) -> list[float]:
        return self.remaining(states, states.new_tensor(generated)).tolist()

    def save(self, path: Path, reads: str, target: str) -> None:
        metadata = {"format": FORMAT, "version": str(FORMAT_VERSION), "reads": reads, "target": target}
        save_file({name: each.cpu() for name, each in self.state_dict().items()}, path, metadata)

    @classmethod
    def load(cls, path: str, device: torch.device) -> "LengthHead":
        tensors = load_file(path)
        head = cls(len(tensors["centre"]))
        head.load_state_dict(tensors)
        return head.to(device).eval()


def length_loss(predicted: Tensor, remaining: Tensor, cut: Tensor) -> Tensor:
    """Each row's squared error in log length. A truncated answer's length is only a lower bound."""
    error = predicted.float() - remaining.log1p()
    return torch.where(cut & (error > 0), 0, error) ** 2
