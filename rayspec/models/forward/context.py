"""What the layers of one forward pass share: the residual stream, and buffers at fixed addresses."""

import torch
from torch import Tensor

from rayspec.kernels.weight import FusedWeight, Weight
from rayspec.models.forward.paged_model import PagedModel, Pass

_NO_SOFT_CAP = 0


class ForwardContext:
    """The state of one forward pass, and the operations that several layers use.

    A pass is recorded once and then replayed, so a layer allocates nothing: each result goes to a named buffer.

    An addition to the residual stream is deferred until the next norm, whose kernel does both, like vLLM's fused
    add and RMSNorm.
    """

    def __init__(self, model: PagedModel, prepared: Pass, operand_dtype: torch.dtype) -> None:
        self.model = model
        self.kernels = model.kernels
        self.prepared = prepared
        self.operand_dtype = operand_dtype  # The input of a matmul is kept in this type.
        self.num_rows, self.hidden_size = prepared.hidden_states.shape
        self.norm_epsilon = model.spec.norm_epsilon

        self.residual = self.buffer("residual", self.hidden_size)
        self._pending_update: Tensor | None = None
        self._pending_captures: list[Tensor] = []

    def buffer(self, name: str, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return a buffer [num_rows, width]. Calls with the same name, width and dtype get the same memory."""
        return self.model.workspace.buffer(name, self.num_rows, width, dtype)

    def operand_buffer(self, name: str, width: int) -> Tensor:
        """Return a buffer for the input of a matmul."""
        return self.buffer(name, width, self.operand_dtype)

    def partial_buffer(self, name: str = "update") -> Tensor:
        """Return a buffer [num_rows, hidden_size] for this rank's part of a sum over the ranks."""
        if self.model.ranks.size > 1:
            return self.operand_buffer(name, self.hidden_size)
        return self.buffer(name, self.hidden_size)

    def linear(self, weight: Weight, x: Tensor, out: Tensor) -> Tensor:
        """Multiply by one of the model's matrices, and add each row's LoRA term. Returns `out`."""
        self.kernels.linear(weight, x, out)

        adapter_ids = self.prepared.adapter_ids
        if adapter_ids is not None:
            self.kernels.add_low_rank(self.model.adapters.terms_of(weight), x, adapter_ids, out)
        return out

    def project(self, buffer_name: str, weight: Weight, x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Do what `linear` does, into the buffer of this name."""
        return self.linear(weight, x, out=self.buffer(buffer_name, weight.outputs, dtype))

    def project_fused(
        self, buffer_name: str, weights: FusedWeight, x: Tensor, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        """Do what `project` does for each of the weights, and put their outputs side by side."""
        if len(weights) == 1:
            return self.project(buffer_name, weights[0], x, dtype)

        widths = [weight.outputs for weight in weights]
        out = self.buffer(buffer_name, sum(widths), dtype)
        for weight, columns in zip(weights, out.split(widths, dim=1), strict=True):
            self.kernels.copy(self.project("fused_part", weight, x, dtype), columns)
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, out: Tensor) -> Tensor:
        """Write the norm of `x` to `out`, and return `out`."""
        self.kernels.add_and_norm(x, None, weight, self.norm_epsilon, out)
        return out

    def add_in_place(self, x: Tensor, update: Tensor) -> None:
        self.kernels.add_and_norm(x, update, None, self.norm_epsilon, x)

    def scale_in_place(self, x: Tensor, factor: float) -> None:
        self.kernels.rescale(factor, _NO_SOFT_CAP, x)

    def embed(self, embedding: Weight, out: Tensor) -> None:
        """Look up the pass's tokens. A rank gives zeros for tokens outside its shard, so the ranks' sum is whole."""
        self.kernels.embed(embedding, self.prepared.tokens, self.model.shard.vocabulary.start, out)
        self.model.ranks.sum(out)

    def all_reduce_and_norm(self, partial: Tensor, weight: Tensor, buffer_name: str = "reduced") -> Tensor:
        """Sum `partial` over the ranks, and return the norm of that sum."""
        self.model.ranks.sum(partial)
        return self.rms_norm(partial, weight, out=self.buffer(buffer_name, self.hidden_size))

    def add_to_residual(self, update: Tensor) -> None:
        """Add an update that is the same on every rank to the residual stream."""
        self._pending_update = update

    def all_reduce_to_residual(self, partial: Tensor) -> None:
        """Add the sum of `partial` over the ranks to the residual stream."""
        if self.model.spec.residual_scale != 1:
            self.scale_in_place(partial, self.model.spec.residual_scale)
        self._pending_update = self.model.ranks.summands(partial)

    def capture_residual(self, destinations: list[Tensor]) -> None:
        """Copy the residual stream to these buffers at the next norm, when the stream is up to date."""
        self._pending_captures = destinations

    def norm_residual(self, weight: Tensor, out: Tensor | None = None) -> Tensor:
        """Bring the residual stream up to date, and return its norm."""
        if out is None:
            out = self.operand_buffer("normed", self.hidden_size)
        self.kernels.add_and_norm(self.residual, self._pending_update, weight, self.norm_epsilon, out)
        self._pending_update = None

        for destination in self._pending_captures:
            self.kernels.copy(self.residual, destination)
        self._pending_captures = []
        return out

    def current_residual(self) -> Tensor:
        """Bring the residual stream up to date, and return the stream itself."""
        if self._pending_update is not None:
            self.add_in_place(self.residual, self._pending_update)
            self._pending_update = None
        return self.residual
