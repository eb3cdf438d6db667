"""Run as a script, one process a rank: saves the logits of each model for a token sequence."""

import pickle
import sys
from pathlib import Path

import torch

from rayspec.kernels.cpu.native import NativeKernels
from rayspec.models import collectives
from rayspec.models.collectives import Ranks
from rayspec.models.loading import load_decoder
from rayspec.models.shared_memory import fastest_ranks
from rayspec.protocol import ForwardBatch, Segment, blocks_for


def logits_of(decoder, tokens, chunk):
    table = list(reversed(range(blocks_for(len(tokens)))))
    chunks = [
        decoder.logits(decoder.forward(ForwardBatch.of([Segment(tokens[start : start + chunk], start, table)])))
        for start in range(0, len(tokens), chunk)
    ]
    return None if chunks[0] is None else torch.cat(chunks)


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    torch.set_num_threads(1)
    collectives._LARGE = 1000  # so that a whole prompt and its chunks take different ways of summing
    plans, tokens = pickle.loads((folder / "work").read_bytes())
    gloo, kernels = Ranks(rank, plans[0].ranks), NativeKernels(1)
    gloo.join(f"file://{folder}/store", "cpu", 120)
    shared, results = fastest_ranks(gloo, kernels, 120), []
    assert shared.in_kernels
    for plan in plans:
        one, other = (load_decoder(plan, kernels, 8, ranks) for ranks in (gloo, shared))
        results.append([logits_of(each, tokens, chunk) for each in (one, other) for chunk in (len(tokens), 7)])
    if rank == 0:
        torch.save(results, folder / "logits")
