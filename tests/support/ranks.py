"""Run as a script, one process a rank: saves the logits of each model for a token sequence."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

from rayspec.kernels.cpu.native import NativeKernels
from rayspec.models.distributed import collectives
from rayspec.models.distributed.collectives import Ranks
from rayspec.models.distributed.shared_memory import fastest_ranks
from rayspec.models.loading.build import load_decoder
from rayspec.protocol import ForwardBatch, Segment, blocks_for


def logits_of(decoder, tokens, chunk, adapter=0):
    table = list(reversed(range(blocks_for(len(tokens)))))
    chunks = []
    for start in range(0, len(tokens), chunk):
        inputs = ForwardBatch.of([Segment(tokens[start : start + chunk], start, table)])
        inputs.adapters = np.array([adapter]) if adapter else None
        chunks.append(decoder.logits(decoder.forward(inputs)))
    return None if chunks[0] is None else torch.cat(chunks)


def run_ranks(folder, plans, tokens, adapters=None):
    """Returns each model's logits: whole and in chunks, through gloo and through shared memory."""
    (folder / "work").write_bytes(pickle.dumps((plans, tokens, adapters)))
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    size = plans[0].ranks
    processes = [subprocess.Popen([sys.executable, __file__, folder, str(r)], env=environment) for r in range(size)]
    try:
        assert [process.wait(240) for process in processes] == [0] * size
    finally:
        for process in processes:
            process.kill()
    return torch.load(folder / "logits")


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    rank = int(sys.argv[2])
    torch.set_num_threads(1)
    collectives._REDUCE_SCATTER_ELEMENTS = 1000  # so that a whole prompt and its chunks take different ways of summing
    plans, tokens, adapters = pickle.loads((folder / "work").read_bytes())
    gloo = Ranks(rank, plans[0].ranks)
    kernels = NativeKernels(1, activations=plans[0].activations)
    gloo.join(f"file://{folder}/store", "cpu", 120)
    shared = fastest_ranks(gloo, kernels, 120)
    results = []
    assert shared.in_kernels
    for plan, adapter in zip(plans, adapters or [None] * len(plans), strict=True):
        one, other = (load_decoder(plan, kernels, 8, ranks) for ranks in (gloo, shared))
        for each in (one, other) if adapter else ():
            each.adapters.load_only({7: adapter})
        results.append(
            [logits_of(each, tokens, chunk, 7 * bool(adapter)) for each in (one, other) for chunk in (len(tokens), 7)]
        )
    if rank == 0:
        torch.save(results, folder / "logits")
