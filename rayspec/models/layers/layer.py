"""A decoder layer, and the interface of its two parts."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from rayspec.models.layers.activations import Activations


class Part(Protocol):
    def run(self, flow: Activations, x: Tensor) -> Tensor:
        """Return this rank's part of the result for a normed input."""


class Layer(Protocol):
    def run(self, flow: Activations) -> None:
        """Add to the residual stream."""


@dataclass(slots=True, frozen=True)
class PreNormLayer:
    mixer_norm: Tensor
    mixer: Part
    mlp_norm: Tensor
    mlp: Part

    def run(self, flow: Activations) -> None:
        flow.add_partial(self.mixer.run(flow, flow.normed(self.mixer_norm)))
        flow.add_partial(self.mlp.run(flow, flow.normed(self.mlp_norm)))
