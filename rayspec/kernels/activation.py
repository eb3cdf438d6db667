"""The gated activations, as plain data that needs no torch."""

import math
from dataclasses import dataclass


@dataclass(slots=True, frozen=True)
class Activation:
    """A gated activation: gate * sigmoid(slope * gate + cubic * gate^3) * (up + shift). The default is SwiGLU."""

    slope: float = 1.0
    cubic: float = 0.0
    shift: float = 0.0
    # Before anything else, `gate` is clamped to at most this limit, and `up` to the range from -limit to limit.
    limit: float = math.inf
    # A bare activation leaves out the formula's first factor, so only the sigmoid of the gate multiplies `up`.
    bare: bool = False


SILU = Activation()
SIGMOID = Activation(bare=True)

# This is GELU's approximation with tanh, rewritten by the identity (1 + tanh(x)) / 2 = sigmoid(2x).
GELU = Activation(slope=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))
