"""What the layers of one forward pass share: the residual stream, and buffers at fixed addresses."""

import torch
from torch import Tensor

from rayspec.kernels.interface import Weight
from rayspec.models.forward.paged_model import PagedModel, Pass


class Activations:
    """The state of one forward pass. An update of the residual stream waits for the next norm, whose kernel adds it."""

    def __init__(self, model: PagedModel, prepared: Pass, operand: torch.dtype) -> None:
        """`operand` is the type in which to hold what goes into a matmul."""
        self.model, self.kernels, self.prepared, self.operand = model, model.kernels, prepared, operand
        self.rows, self.width = prepared.hidden.shape
        self.epsilon = model.spec.norm_epsilon
        self.residual = self.buffer("residual", self.width)
        self.copies: list[Tensor] = []  # that the residual stream goes to at the next norm
        self._update: Tensor | None = None

    def buffer(self, name: str, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.model.workspace.buffer(name, self.rows, width, dtype)

    def project(self, name: str, weight: Weight, x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.multiply(weight, x, self.buffer(name, weight.outputs, dtype))

    def multiply(self, weight: Weight, x: Tensor, out: Tensor) -> Tensor:
        """Multiply by one of the model's matrices, as each row's adapter changes it. Returns `out`."""
        self.kernels.linear(weight, x, out)
        if self.prepared.adapters is not None:
            self.kernels.add_low_rank(self.model.adapters.terms_of(weight), x, self.prepared.adapters, out)
        return out

    def partial(self, name: str = "update") -> Tensor:
        """A buffer for this rank's part of a sum over the ranks."""
        return self.buffer(name, self.width, self.operand if self.model.ranks.size > 1 else torch.float32)

    def normed(self, weight: Tensor, out: Tensor | None = None) -> Tensor:
        """Bring the residual stream up to date, and return its norm."""
        out = self.buffer("normed", self.width, self.operand) if out is None else out
        self.kernels.add_and_norm(self.residual, self._update, weight, self.epsilon, out)
        for copy in self.copies:
            self.kernels.copy(self.residual, copy)
        self._update, self.copies = None, []
        return out

    def current(self) -> Tensor:
        """Bring the residual stream up to date, and return it."""
        if self._update is not None:
            self.kernels.add_and_norm(self.residual, self._update, None, self.epsilon, self.residual)
        self._update = None
        return self.residual

    def summed(self, partial: Tensor, norm: Tensor, name: str = "summed") -> Tensor:
        """Sum over the ranks, and return the norm of that."""
        self.model.ranks.sum(partial)
        self.kernels.add_and_norm(partial, None, norm, self.epsilon, out := self.buffer(name, self.width))
        return out

    def add(self, update: Tensor) -> None:
        """Add something that is the same on every rank to the residual stream."""
        self._update = update

    def add_partial(self, partial: Tensor) -> None:
        """Add the ranks' sum to the residual stream."""
        if self.model.spec.residual_scale != 1:
            self.kernels.rescale(self.model.spec.residual_scale, 0, partial)
        self._update = self.model.ranks.summands(partial)
