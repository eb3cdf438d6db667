"""Checks single kernels: against their references, and for the same bits however the work is divided."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from rayspec.gpucheck.models import kernels_on, random_matrix
from rayspec.gpucheck.report import Check
from rayspec.kernels.gpu.launcher import TritonKernels
from rayspec.kernels.interface import AttentionMetadata, AttentionParameters, Kernels, SamplingMetadata
from rayspec.kernels.noise import noise_key
from rayspec.kernels.parity import disagreements
from rayspec.kernels.quantized import BITS
from rayspec.kernels.reference import ReferenceKernels
from rayspec.kernels.reference_attention import write_slots
from rayspec.kernels.trial_inputs import Trial
from rayspec.protocol import BLOCK_SIZE, blocks_for


@dataclass(frozen=True)
class _Sizes:
    """The sizes at which the kernels are checked."""

    bfloat16_trial: Trial
    matmul_shape: tuple[int, int]
    matmul_row_counts: Sequence[int]
    attention_heads: tuple[int, int, int]  # These are the heads, the KV heads and the head size.
    context: int
    prefill_rows: int
    vocab_size: int


_STORAGES = ("plain", *BITS)
_GPU_SIZES = _Sizes(
    bfloat16_trial=Trial(
        torch.bfloat16, _STORAGES, heads=16, kv_heads=8, head_size=128, context=5000, recurrent=(2, 4, 128, 128)
    ),
    matmul_shape=(2560, 4096),
    matmul_row_counts=range(1, 2049),
    attention_heads=(32, 8, 128),
    context=5000,
    prefill_rows=2048,
    vocab_size=151_669,
)
_INTERPRETER_SIZES = _Sizes(
    bfloat16_trial=Trial(
        torch.bfloat16, _STORAGES, heads=2, kv_heads=1, head_size=16, context=50, experts=False, recurrent=None
    ),
    matmul_shape=(72, 1024),
    matmul_row_counts=(1, 17, 40, 100, 130),
    attention_heads=(3, 1, 16),
    context=600,
    prefill_rows=60,
    vocab_size=3001,
)


def checks(device: torch.device) -> Iterator[Check]:
    sizes = _GPU_SIZES if device.type == "cuda" else _INTERPRETER_SIZES
    kernels = kernels_on(device)

    trials = [
        Trial(torch.float16, context=300),
        sizes.bfloat16_trial,
        Trial(torch.float32, ("plain",), context=50, experts=False, recurrent=None),
    ]
    for trial in trials:
        yield f"each kernel matches its reference in {trial.dtype}", partial(_parity, device, trial)

    int8_cache_trial = dataclasses.replace(
        sizes.bfloat16_trial, storages=(), experts=False, recurrent=None, quantized_kv=torch.int8
    )
    yield "each kernel matches its reference with an int8 KV cache", partial(_parity, device, int8_cache_trial)

    row_counts = list(sizes.matmul_row_counts)
    for dtype, quant_type in itertools.product((torch.bfloat16, torch.float16), ("", *BITS)):
        name = f"{quant_type or 'dense'} matmul in {dtype}: the same bits for 1 to {row_counts[-1]} rows"
        yield name, partial(matmul_bits, TritonKernels(device), dtype, quant_type, sizes.matmul_shape, row_counts)

    context = sizes.context
    for parameters in AttentionParameters(), AttentionParameters(window=context // 5):
        name = f"attention to {min(context, parameters.window)} of {context} positions: the same bits in any chunks"
        yield name, partial(attention_bits, kernels, sizes.attention_heads, context, sizes.prefill_rows, parameters)
    check = partial(attention_bits, kernels, sizes.attention_heads, context, sizes.prefill_rows, AttentionParameters())
    yield "attention to an int8 KV cache: the same bits in any chunks", partial(check, torch.int8)

    yield "ranks that sample their own logits agree with one", partial(_shards, kernels, sizes.vocab_size)
    yield "a NaN is not lost", partial(_nan, kernels)


def _parity(device: torch.device, trial: Trial) -> str | None:
    problems = disagreements(TritonKernels(device), trial)
    return "; ".join(f"{name}: {problem}" for name, problem in problems.items() if problem) or None


def matmul_bits(
    kernels: TritonKernels, dtype: torch.dtype, quant_type: str, shape: tuple[int, int], row_counts: list[int]
) -> str | None:
    """Multiply the most rows, and then check that fewer rows give the same bits."""
    num_outputs, num_inputs = shape
    device = kernels.device
    weight = kernels.weight(random_matrix(quant_type, shape, dtype, device))
    x = torch.randn(row_counts[-1], num_inputs, device=device).to(dtype)

    whole = torch.randn(len(x), num_outputs, device=device)
    kernels.linear(weight, x, whole)
    expected = whole.clone()
    ReferenceKernels(device).linear(kernels.as_reference(weight), x.float(), expected)
    gap = float((whole - expected).abs().max() / expected.abs().max())
    if gap > 0.01 or math.isnan(gap):
        return f"it differs from the reference by {gap:.3f} of the largest value"

    # Taking the last rows also changes each row's place in its tile.
    for num_rows in row_counts:
        out = whole.new_empty(num_rows, num_outputs)
        kernels.linear(weight, x[-num_rows:], out)
        if not torch.equal(out, whole[-num_rows:]):
            return f"{num_rows} rows give other bits than {len(x)}"
    return None


def attention_bits(
    kernels: TritonKernels,
    shape: tuple[int, int, int],
    context: int,
    rows: int,
    parameters: AttentionParameters,
    dtype: torch.dtype = torch.float16,
) -> str | None:
    """Attend for a context's last rows as one prefill, and again in smaller chunks, down to single rows."""
    num_heads, num_kv_heads, head_size = shape
    device = kernels.device
    cache = kernels.kv_cache(1, blocks_for(context), num_kv_heads, head_size, dtype).layer(0)
    slots = torch.arange(len(cache.keys) * BLOCK_SIZE, device=device)
    keys, values = torch.randn(2, len(slots), num_kv_heads, head_size, device=device)
    write_slots(cache, slots // BLOCK_SIZE, slots % BLOCK_SIZE, keys, values)
    qkv = torch.randn(rows, (num_heads + 2 * num_kv_heads) * head_size, device=device)
    table = torch.randperm(len(cache.keys)).to(device, torch.int32)

    def attend(back_end: Kernels, first: int, end: int) -> Tensor:
        offsets = torch.arange(end - first, dtype=torch.int32, device=device)
        zeros = torch.zeros_like(offsets)
        positions = offsets + (context - rows + first)
        metadata = AttentionMetadata(positions, tree_masks=zeros, table_starts=zeros, offsets=offsets, tables=table)
        out = qkv.new_empty(end - first, num_heads * head_size, dtype=torch.float16)
        back_end.attention(qkv[first:end], cache, metadata, parameters, out)
        return out

    whole = attend(kernels, 0, rows)
    gap = (whole - attend(ReferenceKernels(device), 0, rows)).abs().max()
    if gap >= 0.005 or gap.isnan():
        return "it differs from the reference"

    for first, end in itertools.pairwise([0, 1, 6, 6 + kernels.max_tree_rows, rows - 1, rows]):
        if not torch.equal(attend(kernels, first, end), whole[first:end]):
            return f"a chunk of {end - first} rows gives other bits than one of {rows}"
    return None


def sample_in_shards(kernels: TritonKernels, logits: Tensor, metadata: Tensor, ranks: int) -> list[list[int]]:
    """Return each rank's tokens. The ranks run one after another, and each such round completes one more gather."""
    shards = logits.tensor_split(ranks, 1)
    completed_gathers: list[Tensor] = []
    while True:
        gathers = [_ReplayedGather(completed_gathers) for _ in shards]
        results = []
        first_token = 0
        for shard, gather in zip(shards, gathers, strict=True):
            tokens = metadata.new_empty(len(metadata))
            kernels.sample_shards(
                shard.clone(memory_format=torch.contiguous_format), first_token, metadata, gather, tokens
            )
            results.append(tokens.tolist())
            first_token += shard.shape[1]

        index = len(completed_gathers)
        if index == len(gathers[0].sent):
            return results
        completed_gathers.append(torch.stack([gather.sent[index] for gather in gathers]))


class _ReplayedGather:
    """One rank's gather. It answers with the gathers that are complete, and after those with the rank's own part."""

    def __init__(self, completed: list[Tensor]) -> None:
        self.sent: list[Tensor] = []
        self._completed = completed

    def __call__(self, own: Tensor) -> Tensor:
        index = len(self.sent)
        self.sent.append(own.clone())
        if index < len(self._completed):
            return self._completed[index]
        return own[None]


def _shards(kernels: TritonKernels, width: int) -> str | None:
    settings = [(0.0, 0, 1.0, -math.inf), (1.0, 0, 1.0, -2.0), (0.7, 20, 0.8, -math.inf), (3.0, 128, 0.95, -math.inf)]
    logits = 3 * torch.randn(2 * len(settings), width, device=kernels.device)
    # The second half of the rows has far more ties than a rank can list.
    logits[len(settings) :].round_().clamp_(max=4)
    metadata = [SamplingMetadata(*settings[row % len(settings)], noise_key(3, row)) for row in range(len(logits))]

    expected = ReferenceKernels(kernels.device).sample(logits.clone(), metadata)
    found = [
        kernels.sample(logits.clone(), metadata),
        *sample_in_shards(kernels, logits, kernels.pack_sampling_metadata(metadata), ranks=3),
    ]
    if any(tokens != expected for tokens in found):
        return f"the tokens are {found}, and the reference's {expected}"
    return None


def _nan(kernels: TritonKernels) -> str | None:
    """Follow one NaN through a float16 matmul, the KV cache, attention and the sampler."""
    head_size = 16
    x = torch.ones(1, 64, device=kernels.device)
    x[0, 3] = math.nan
    qkv = x.new_empty(1, 3 * head_size)
    kernels.linear(kernels.weight(torch.ones(3 * head_size, 64).half()), x, qkv)

    zero = torch.zeros(1, dtype=torch.int32, device=kernels.device)
    metadata = AttentionMetadata(zero, zero, zero, zero, zero)
    cache = kernels.kv_cache(layers=1, blocks=1, kv_heads=1, head_size=head_size, dtype=torch.float16).layer(0)
    kernels.rope_and_store(qkv, x.new_ones(1, head_size), cache, metadata)
    attended = x.new_empty(1, head_size, dtype=torch.float16)
    kernels.attention(torch.ones_like(qkv), cache, metadata, AttentionParameters(), attended)

    logits = x.new_zeros(2, 99)
    logits[:, 7] = attended[0, 0]
    tokens = kernels.sample(logits, [SamplingMetadata(temperature, 5, 0.9, -math.inf, 1) for temperature in (0, 1)])
    if tokens != [-1, -1]:
        return f"it gave the tokens {tokens}"
    return None
