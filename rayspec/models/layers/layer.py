"""The usual decoder layer, and the interfaces of a layer and of its two sublayers."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from rayspec.models.forward.context import ForwardContext


class Sublayer(Protocol):
    """A mixer, which is attention or a recurrent layer, or else an MLP or a mixture of experts."""

    def forward(self, context: ForwardContext, hidden_states: Tensor) -> Tensor:
        """Return this rank's part of the output for normed hidden states. The ranks' parts are still to be summed."""


class DecoderLayer(Protocol):
    def forward(self, context: ForwardContext) -> None:
        """Read the context's residual stream, and add the layer's output to that stream."""


@dataclass(slots=True, frozen=True)
class PreNormLayer:
    """Llama's decoder layer, with a norm before each sublayer."""

    input_layernorm: Tensor
    mixer: Sublayer
    post_attention_layernorm: Tensor
    mlp: Sublayer

    def forward(self, context: ForwardContext) -> None:
        hidden_states = context.norm_residual(self.input_layernorm)
        hidden_states = self.mixer.forward(context, hidden_states)
        context.all_reduce_to_residual(hidden_states)

        hidden_states = context.norm_residual(self.post_attention_layernorm)
        hidden_states = self.mlp.forward(context, hidden_states)
        context.all_reduce_to_residual(hidden_states)
