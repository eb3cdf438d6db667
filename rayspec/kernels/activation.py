"""The gated activations, as plain data that needs no torch."""

import math
from dataclasses import dataclass


@dataclass(slots=True, frozen=True)
class Activation:
    """A gated activation: gate * sigmoid(slope * gate + cubic * gate^3) * (up + shift). The default is SwiGLU."""

    slope: float = 1.0
    cubic: float = 0.0
    shift: float = 0.0
    limit: float = math.inf  # of the gate from above, and of `up` from both sides
    bare: bool = False  # the first factor is left out


SILU, SIGMOID = Activation(), Activation(bare=True)
GELU = Activation(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))  # its approximation with tanh
