"""Initial weights with which a block drafter copies from the context before any training.

Answers often repeat earlier text, and a small data set does not teach a network to look for it. So the two layers
start as an induction circuit (Olsson et al., arXiv 2209.11895). Each part of the hidden state holds one token's code:

1. A linear regression reads from the target's features at each position its token, the next, and the few before it.
2. The first layer gives each row of a block the tokens that are known before it.
3. The second finds the positions that have the same tokens before them, and fetches what came there.

A token's code is the start of its whitened embedding.
"""

import math

import torch
from torch import Tensor, nn

from rayspec.models.specs.model_spec import Rope

# With this base, RoPE turns only a few dimensions, and the other dimensions can match content at any distance.
THETA = 1e20
# A position's hidden state has the codes of this many tokens before that position.
PAST = 3
# A head that copies matches two adjacent tokens. Each entry says how far before the row the later token lies, and
# whether the head fetches the token at the matched position (1) or the target's prediction of the next token (0).
_MATCHES = ((0, 0), (1, 0), (2, 0), (0, 1), (1, 1))

# RoPE dimensions that turn by at most `_STILL` radians a position match content. Those above `_FAST` find a distance.
_STILL = 1e-3
_FAST = 0.02

# Weights that a norm follows start this large, so that the first steps of training do not wash them out.
_LARGE = 8.0
# The norms of the queries and the keys start with these gains, in the first layer and in the second.
_LOOKING_GAIN = 3.0
_MATCHING_GAIN = 1.2
# A fetched token's code adds this much to that token's logit.
_COPY_LOGIT = 4.0


class CopyCircuit:
    """Lays out the hidden state's parts, and sets the weights that fill and read them."""

    def __init__(self, hidden: int) -> None:
        # The head size is the largest power of two that is at most a quarter of the hidden size, up to 128.
        size = min(128, 1 << (hidden // 4).bit_length() - 1)
        self.head_size = size
        self.heads = max(len(_MATCHES), math.ceil(hidden / size))
        self.rope = Rope.plain(size, THETA)
        self._frequencies = torch.tensor(self.rope.frequencies)
        self._width = int((self._frequencies <= _STILL).sum())  # A code that is matched has this many dimensions.

        sizes = [size, size, *[self._width] * PAST]
        self._own, self._next, *past, self._free = torch.arange(hidden).split([*sizes, hidden - sum(sizes)])
        self._past = [self._own[: self._width], *past]  # These are in order of distance.
        input_dimensions = torch.cat([self._own, self._free])
        self.input_mask = torch.zeros(hidden).index_fill(0, input_dimensions, 1)

    @torch.no_grad()
    def read_tokens(self, fc: Tensor, features: Tensor, embedded: Tensor) -> None:
        """Fit `fc` to features [rows, any]. `embedded` has each row's next token, its own, and then those before."""
        following, own, *past = embedded.unbind(1)
        size = self.head_size
        width = self._width
        codes = torch.cat([own[:, :size], following[:, :size], *(code[:, :width] for code in past)], 1).float()
        covariance = features.T @ features / len(features)
        fc[: codes.shape[1]] = _ridge(covariance, features.T @ codes / len(features), 0.03).T
        fc *= _LARGE / 2 / ((fc @ covariance) * fc).sum(1, keepdim=True).sqrt().clamp_min(1e-6)

    @torch.no_grad()
    def look_back(self, attention: nn.ModuleDict) -> None:
        """Have a head fetch the token at each distance, and the other heads the free part of the position before.

        Constant queries and keys that lie some steps apart in RoPE's fast dimensions have their best score there. The
        codes are negated, so that the rows of a block do not match each other.
        """
        moves = [(distance, self._past[0], self._past[distance], -1.0) for distance in range(1, PAST + 1)]
        moves += [(1, part, part, 1.0) for part in self._free.tensor_split(self.heads - PAST)]
        _clear(attention, _LOOKING_GAIN)
        for head, (distance, source, destination, sign) in enumerate(moves):
            for name, angles in ("q", -distance * self._frequencies), ("k", 0 * self._frequencies):
                bias = torch.stack([angles.cos(), angles.sin()]) * (self._frequencies > _FAST) * _LARGE
                attention.get_parameter(f"{name}_proj.bias").view(self.heads, -1)[head] = bias.flatten()
            self._carry(attention, head, source, destination, sign)

    @torch.no_grad()
    def match(self, attention: nn.ModuleDict) -> None:
        """Have each head of `_MATCHES` find its two tokens in the context, and fetch the code that followed them."""
        queries, keys = (attention.get_parameter(f"{name}_proj.weight") for name in "qk")
        _clear(attention, _MATCHING_GAIN)
        for head, (later, shift) in enumerate(_MATCHES):
            for half, distance in enumerate((later, later + 1)):
                end = head * self.head_size + (half + 1) * self.head_size // 2
                rows = torch.arange(end - self._width, end)
                queries[rows, self._past[distance]] += -_LARGE if distance else _LARGE
                keys[rows, self._past[distance + shift]] += _LARGE
            self._carry(attention, head, self._own if shift else self._next, self._next, 0.5)

    @torch.no_grad()
    def write_logits(self, before_head: Tensor, head: Tensor, embedded: Tensor) -> None:
        """Have a fetched code raise its token's logit. `head` and `embedded` have a row for each token."""
        head = head.float()
        codes = embedded[:, : self.head_size].float()
        fitted = _ridge(head.T @ head, head.T @ (codes - codes.mean(0)), 1e-4)
        before_head[:, self._next] = fitted * _COPY_LOGIT / self.head_size

    def blank(self) -> Tensor:
        """Return an input that holds no token's code."""
        return torch.zeros_like(self.input_mask).index_put((self._free,), torch.randn(len(self._free)))

    def _carry(self, attention: nn.ModuleDict, head: int, source: Tensor, destination: Tensor, factor: float) -> None:
        """Have a head add the `source` dimensions of what it attends to, times `factor`, to its row's `destination`."""
        values, output = (attention.get_parameter(f"{name}_proj.weight") for name in "vo")
        rows = head * self.head_size + torch.arange(len(source))
        values[rows] = 0
        values[rows, source] = 1
        output[destination, rows] = factor


def _clear(attention: nn.ModuleDict, gain: float) -> None:
    """Make what the random weights add small beside the circuit."""
    attention.get_parameter("o_proj.weight").mul_(0.1)
    for name in "qkvo":
        attention.get_parameter(f"{name}_proj.bias").zero_()
    for name in "qk":
        attention.get_parameter(f"{name}_norm.weight").fill_(gain)


def _ridge(covariance: Tensor, cross: Tensor, penalty: float) -> Tensor:
    return torch.linalg.solve(covariance + penalty * torch.eye(len(covariance)), cross)
