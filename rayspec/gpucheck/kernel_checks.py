"""Checks single kernels: against their references, and for the same bits however the work is divided."""

import itertools
import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from rayspec.gpucheck.models import kernels_on, random_matrix
from rayspec.gpucheck.report import Check
from rayspec.kernels.gpu.launcher import TritonKernels
from rayspec.kernels.interface import AttentionMetadata, AttentionParameters, SamplingMetadata
from rayspec.kernels.noise import noise_key
from rayspec.kernels.parity import Trial, disagreements
from rayspec.kernels.quantized import BITS
from rayspec.kernels.reference import ReferenceKernels
from rayspec.protocol import blocks_for


def checks(device: torch.device) -> Iterator[Check]:
    on_gpu, kernels = device.type == "cuda", kernels_on(device)
    large = (16, 8, 128, 5000) if on_gpu else (2, 1, 16, 50)
    trials = [
        Trial(torch.float16, context=300),
        Trial(torch.bfloat16, ("plain", *BITS), *large, experts=on_gpu, recurrent=(2, 4, 128, 128) if on_gpu else None),
        Trial(torch.float32, ("plain",), context=50, experts=False, recurrent=None),
    ]
    for trial in trials:
        yield f"each kernel matches its reference in {trial.dtype}", partial(_parity, device, trial)
    counts = range(1, 2049) if on_gpu else (1, 17, 40, 100, 130)
    size = (2560, 4096) if on_gpu else (72, 1024)
    for dtype, quant_type in itertools.product((torch.bfloat16, torch.float16), ("", *BITS)):
        name = f"{quant_type or 'dense'} matmul in {dtype}: the same bits for 1 to {counts[-1]} rows"
        yield name, partial(matmul_bits, TritonKernels(device), dtype, quant_type, size, [*counts])
    shape, context, rows = ((32, 8, 128), 5000, 2048) if on_gpu else ((3, 1, 16), 600, 60)
    for reach in AttentionParameters(), AttentionParameters(window=context // 5):
        name = f"attention to {min(context, reach.window)} of {context} positions: the same bits in any chunks"
        yield name, partial(attention_bits, kernels, shape, context, rows, reach)
    yield "ranks that sample their own logits agree with one", partial(_shards, kernels, 151_669 if on_gpu else 3001)
    yield "a NaN is not lost", partial(_nan, kernels)


def _parity(device: torch.device, trial: Trial) -> str | None:
    problems = disagreements(TritonKernels(device), trial)
    return "; ".join(f"{name}: {problem}" for name, problem in problems.items() if problem) or None


def matmul_bits(
    kernels: TritonKernels, dtype: torch.dtype, quant_type: str, shape: tuple[int, int], counts: list[int]
) -> str | None:
    (outputs, inputs), random = shape, partial(torch.randn, device=kernels.device)
    weight = kernels.weight(random_matrix(quant_type, shape, dtype, kernels.device))
    x = random(counts[-1], inputs).to(dtype)
    kernels.linear(weight, x, whole := random(len(x), outputs))
    ReferenceKernels(kernels.device).linear(kernels.as_reference(weight), x.float(), expected := whole.clone())
    if (gap := float((whole - expected).abs().max() / expected.abs().max())) > 0.01 or math.isnan(gap):
        return f"it differs from the reference by {gap:.3f} of the largest value"
    for rows in counts:  # the last rows, so that each also changes its place in a tile
        kernels.linear(weight, x[-rows:], out := whole.new_empty(rows, outputs))
        if not torch.equal(out, whole[-rows:]):
            return f"{rows} rows give other bits than {len(x)}"
    return None


def attention_bits(
    kernels: TritonKernels, shape: tuple[int, int, int], context: int, rows: int, reach: AttentionParameters
) -> str | None:
    """Attend for a context's last rows as one prefill, and again in smaller chunks, down to single rows."""
    (heads, kv_heads, size), device = shape, kernels.device
    cache = kernels.kv_cache(1, blocks_for(context), kv_heads, size, torch.float16).layer(0)
    cache.keys.normal_(), cache.values.normal_()
    qkv, table = torch.randn(rows, (heads + 2 * kv_heads) * size, device=device), torch.randperm(len(cache.keys))

    def attend(first: int, end: int, reference: bool = False) -> Tensor:
        offsets, out = torch.arange(end - first), qkv.new_empty(end - first, heads * size).half()
        fields = offsets + context - rows + first, 0 * offsets, 0 * offsets, offsets, table
        layout = AttentionMetadata(*(each.to(device, torch.int32) for each in fields))
        (ReferenceKernels(device) if reference else kernels).attention(qkv[first:end], cache, layout, reach, out)
        return out

    whole = attend(0, rows)
    if not (whole - attend(0, rows, reference=True)).abs().max() < 0.005:
        return "it differs from the reference"
    for first, end in itertools.pairwise([0, 1, 6, 6 + kernels.max_tree_rows, rows - 1, rows]):
        if not torch.equal(attend(first, end), whole[first:end]):
            return f"a chunk of {end - first} rows gives other bits than one of {rows}"
    return None


def sample_in_shards(kernels: TritonKernels, logits: Tensor, draws: Tensor, ranks: int) -> list[list[int]]:
    """Return each rank's tokens. The ranks run in turns, again and again, until each gather has all its parts."""
    gathered: list[Tensor] = []
    while True:
        sent: list[list[Tensor]] = []
        results, first = [], 0

        def gather(own: Tensor, sent: list[list[Tensor]] = sent) -> Tensor:
            sent[-1].append(own.clone())
            return gathered[len(sent[-1]) - 1] if len(sent[-1]) <= len(gathered) else own[None]

        for shard in logits.tensor_split(ranks, 1):
            sent.append([])
            kernels.sample_shards(
                shard.clone(memory_format=torch.contiguous_format),
                first,
                draws,
                gather,
                tokens := draws.new_empty(len(draws)),
            )
            results.append(tokens.tolist())
            first += shard.shape[1]
        if len(gathered) == len(sent[0]):
            return results
        gathered.append(torch.stack([each[len(gathered)] for each in sent]))


def _shards(kernels: TritonKernels, width: int) -> str | None:
    settings = [(0.0, 0, 1.0, -math.inf), (1.0, 0, 1.0, -2.0), (0.7, 20, 0.8, -math.inf), (3.0, 128, 0.95, -math.inf)]
    logits = 3 * torch.randn(2 * len(settings), width, device=kernels.device)
    logits[len(settings) :].round_().clamp_(max=4)  # ties, far more of them than a rank can list
    draws = [SamplingMetadata(*settings[row % len(settings)], noise_key(3, row)) for row in range(len(logits))]
    expected = ReferenceKernels(kernels.device).sample(logits.clone(), draws)
    found = [kernels.sample(logits.clone(), draws), *sample_in_shards(kernels, logits, kernels.draws(draws), 3)]
    return None if found == [expected] * 4 else f"the tokens are {found}, and the reference's {expected}"


def _nan(kernels: TritonKernels) -> str | None:
    """Follow one NaN through a float16 matmul, the KV cache, attention and the sampler."""
    device, zero = kernels.device, torch.zeros(1, dtype=torch.int32, device=kernels.device)
    (x := torch.ones(1, 64, device=device))[0, 3] = math.nan
    kernels.linear(kernels.weight(torch.ones(3 * 16, 64).half()), x, qkv := x.new_empty(1, 3 * 16))
    cache, layout = (
        kernels.kv_cache(1, 1, 1, 16, torch.float16).layer(0),
        AttentionMetadata(zero, zero, zero, zero, zero),
    )
    kernels.rope_and_store(qkv, x.new_ones(1, 16), cache, layout)
    kernels.attention(torch.ones_like(qkv), cache, layout, AttentionParameters(), out := x.new_empty(1, 16).half())
    (logits := x.new_zeros(2, 99))[:, 7] = out[0, 0]
    tokens = kernels.sample(logits, [SamplingMetadata(temperature, 5, 0.9, -math.inf, 1) for temperature in (0, 1)])
    return None if tokens == [-1, -1] else f"it gave the tokens {tokens}"
