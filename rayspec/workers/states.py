"""Computes the hidden states of a whole sequence, which draft heads and length heads are trained on."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rayspec.models.decoder import Decoder
from rayspec.models.forward.paged_model import PagedModel, Pass
from rayspec.protocol import BLOCK_SIZE, ForwardBatch, HiddenStates, Segment, blocks_for
from rayspec.workers.model_runner import ModelRunner


def read_states(
    target: ModelRunner, head: Any, tokens: list[int], prompt_length: int, aux_layers: tuple[int, ...]
) -> dict[str, Tensor]:
    """Run a whole sequence, and return its hidden states in bfloat16 under the names that a training shard stores.

    - "target" has the target's final states, from the row that gives the answer's first token.
    - "taps" has the states of the target's `aux_layers` for every row, if any such layers are named.
    - "draft" has the final states of `head`, from the row that gives the answer's first token. `head` is an
      `Eagle3Proposer`, or None if its states are not wanted.

    This overwrites the first blocks of the caches, so nothing else may be running.
    """
    model = target.model

    # Each of these returns one kind of state for the first rows of the last pass.
    readers: dict[str, Callable[[int], Tensor]] = {}
    if aux_layers and isinstance(model, Decoder):
        model.capture_aux_layers(aux_layers)
        readers["taps"] = model.aux_hidden_states
    if head is not None and target.aux_hidden_states is not None:
        readers["head_inputs"] = target.aux_hidden_states

    def run_part(part: Pass, rows: slice) -> list[Tensor]:
        outputs = [model.run(part)]
        for read in readers.values():
            outputs.append(read(rows.stop - rows.start))
        return outputs

    # The last token is not run, since no token follows it.
    block_table = list(range(blocks_for(len(tokens))))
    inputs = ForwardBatch.of([Segment(tokens[:-1], 0, block_table)])
    max_rows = _fit_in_window_blocks(model, inputs)
    final_states, *other_states = model.join(inputs, run_part, max_rows)

    states = {"target": final_states[prompt_length - 1 :]}
    states.update(zip(readers, other_states, strict=True))

    head_inputs = states.pop("head_inputs", None)
    if head_inputs is not None:
        head.store(HiddenStates(inputs.cache_slots(), np.arange(len(head_inputs)), head_inputs.bfloat16()))
        whole_sequence = ForwardBatch.of([Segment(tokens, 0, block_table)])
        states["draft"] = head.runner.states(whole_sequence, whole_sequence)[prompt_length:]

    return {kind: state.to("cpu", torch.bfloat16) for kind, state in states.items()}


def _fit_in_window_blocks(model: PagedModel, inputs: ForwardBatch) -> int:
    """If the sequence is longer than the model's window blocks, make the inputs reuse those blocks as a ring.

    Returns the most rows that one pass may run, so that no pass overwrites a window that it still reads.
    """
    num_window_blocks = model.caches.hybrid_blocks
    num_blocks = inputs.block_tables.shape[1]
    if not model.caches.windowed or num_window_blocks >= num_blocks:
        return num_blocks * BLOCK_SIZE

    inputs.hybrid_tables = inputs.block_tables % num_window_blocks
    return (num_window_blocks - 1) * BLOCK_SIZE - model.spec.window
