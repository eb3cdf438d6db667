"""The KL divergence of quantised models from a 16-bit one, on the text and by the formula of llama-perplexity.

Usage: python benchmarks/divergence.py BASE MODEL[,int4|,int8] ...

BASE is the file that `llama-perplexity --kl-divergence-base` wrote for the 16-bit model. It has the tokens of each
chunk of a text, and the logprobs of each chunk's second half. A model's suffix is a value of `target.quantize`.
"""

import sys

import numpy as np
import torch

from rayspec.kernels.cpu.native import NativeKernels
from rayspec.models.loading.build import load_decoder
from rayspec.models.loading.description import describe
from rayspec.models.specs.plan import ModelPlan
from rayspec.protocol import ForwardBatch, Segment, blocks_for

SMALLEST_LOGPROB = -16  # llama-perplexity leaves out the tokens that are less likely than this.


def read_base(path):
    """Return the tokens [chunks, context], and the stored logprobs [chunks, rows]."""
    with open(path, "rb") as file:
        assert file.read(8) == b"_logits_"
        context, vocab_size, num_chunks = np.fromfile(file, np.int32, 3)
        tokens = np.fromfile(file, np.int32, num_chunks * context).reshape(num_chunks, context)
        row = np.dtype(
            [("scale", np.float32), ("lowest", np.float32), ("codes", np.uint16, vocab_size + vocab_size % 2)]
        )
        return tokens, np.fromfile(file, row).reshape(num_chunks, -1)


def mean_divergence(decoder, chunks, stored):
    divergences = []
    for tokens, rows in zip(chunks.tolist(), stored, strict=True):
        hidden_states = decoder.forward(ForwardBatch.of([Segment(tokens, 0, [*range(blocks_for(len(tokens)))])]))
        ours = decoder.logits(hidden_states[len(tokens) // 2 : -1]).log_softmax(1)
        base = torch.from_numpy(rows["codes"] * rows["scale"][:, None] + rows["lowest"][:, None])[:, : ours.shape[1]]
        terms = torch.where(base > SMALLEST_LOGPROB, base.exp() * (base - ours), 0)
        divergences.append(terms.sum(1))
    return float(torch.cat(divergences).mean())


def main(base, *models):
    chunks, stored = read_base(base)
    context = chunks.shape[1]
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    for entry in models:
        model, _, quantize = entry.partition(",")
        spec = describe(model).spec
        plan = ModelPlan(spec, "cpu", threads, spec.vocab_size, context, quantize=quantize or "none")
        decoder = load_decoder(plan, NativeKernels(threads, activations="int8"), blocks_for(context))
        print(f"{entry}: {mean_divergence(decoder, chunks, stored):.5f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
