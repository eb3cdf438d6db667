"""The hidden states of a whole sequence, for training."""

import torch
from torch import Tensor

from rayspec.models.decoder import Decoder
from rayspec.protocol import DraftItem, Segment, blocks_for
from rayspec.workers.eagle import EagleDrafter
from rayspec.workers.verifier import Verifier


def read_states(
    verifier: Verifier, drafter: EagleDrafter | None, tokens: list[int], prompt_length: int, taps: tuple[int, ...]
) -> dict[str, Tensor]:
    """Uses the first blocks of the caches, so nothing else may run. See `Example.state` for the rows."""
    model, table, states = verifier.decoder, list(range(blocks_for(len(tokens)))), {}
    if taps and isinstance(model, Decoder):
        model.tap(taps)
    segments = [Segment(tokens[:-1], 0, table)]
    states["target"] = model.forward(segments)[prompt_length - 1 :]
    if taps and isinstance(model, Decoder):
        states["taps"] = model.tapped(len(tokens) - 1)
    if drafter and (features := verifier.features(segments)):
        drafter.remember(features)
        states["draft"] = drafter.states([DraftItem(Segment(tokens, 0, table), target_blocks=table)])[prompt_length:]
    return {kind: state.to("cpu", torch.bfloat16) for kind, state in states.items()}
