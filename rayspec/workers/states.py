"""The hidden states of a whole sequence, for training."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rayspec.models.decoder import Decoder
from rayspec.models.forward.paged_model import Pass
from rayspec.protocol import BLOCK_SIZE, ForwardBatch, HiddenStates, Segment, blocks_for
from rayspec.workers.model_runner import ModelRunner


def read_states(
    target: ModelRunner, head: Any, tokens: list[int], prompt_length: int, aux_layers: tuple[int, ...]
) -> dict[str, Tensor]:
    """Run a whole sequence and return its hidden states by kind. See `Example.state` for the rows.

    It overwrites the first blocks of the caches, so nothing else may run.
    `head` is an `Eagle3Proposer` whose states are wanted too, or None.
    """
    model, table, states = target.model, list(range(blocks_for(len(tokens)))), {}
    if aux_layers and isinstance(model, Decoder):
        model.capture_aux_layers(aux_layers)

    def run(prepared: Pass, rows: slice) -> list[Tensor]:
        results, count = [model.run(prepared)], rows.stop - rows.start
        results += [model.aux_hidden_states(count)] if aux_layers and isinstance(model, Decoder) else []
        return results + ([target.aux_hidden_states(count)] if head and target.aux_hidden_states else [])

    inputs = ForwardBatch.of([Segment(tokens[:-1], 0, table)])
    most_rows = len(tokens)
    if model.caches.windowed and (hybrid_blocks := model.caches.hybrid_blocks) < len(
        table
    ):  # they are used again, in a ring
        inputs.hybrid_tables, most_rows = (
            inputs.block_tables % hybrid_blocks,
            (hybrid_blocks - 1) * BLOCK_SIZE - model.spec.window,
        )
    hidden_states, *features = model.join(inputs, run, most_rows)
    states["target"] = hidden_states[prompt_length - 1 :]
    if aux_layers and isinstance(model, Decoder):
        states["taps"] = features[0]
    if head and target.aux_hidden_states:
        head.store(HiddenStates(inputs.cache_slots(), np.arange(len(tokens) - 1), features[-1].bfloat16()))
        inputs = ForwardBatch.of([Segment(tokens, 0, table)])
        states["draft"] = head.runner.states(inputs, inputs)[prompt_length:]
    return {kind: state.to("cpu", torch.bfloat16) for kind, state in states.items()}
