"""Times each kernel against torch and against the memory roofline, and then a whole model."""

import dataclasses
import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rayspec.gpucheck.models import llama_spec, random_decoder, random_matrix
from rayspec.kernels.activation import SILU
from rayspec.kernels.gpu.launcher import TritonKernels
from rayspec.kernels.interface import AttentionParameters, SamplingMetadata
from rayspec.kernels.quantized import BITS
from rayspec.kernels.reference import ReferenceKernels
from rayspec.models.decoder import Decoder
from rayspec.models.layers.attention import SelfAttention
from rayspec.models.layers.feed_forward import Mlp
from rayspec.models.layers.layer import PreNormLayer
from rayspec.models.specs.model_spec import ModelSpec
from rayspec.protocol import ForwardBatch, Segment, blocks_for

_WHOLE_MODEL_BYTES = 22e9
_MAX_SAMPLED_ROWS = 128

Work = Callable[[], object]


class _Case(NamedTuple):
    """One line of the table of kernels."""

    name: str
    num_bytes: int  # The kernel must move this many bytes.
    ours: Work
    in_torch: Work


def run(device: torch.device) -> Iterator[str]:
    """Yield the lines of the report, each as soon as it is measured."""
    on_gpu = device.type == "cuda"
    if on_gpu:
        spec = llama_spec(
            "bfloat16", layers=32, hidden=4096, mlp=14336, heads=32, kv_heads=8, head_size=128, vocab=128256
        )
        context = 2048
        row_counts = [1, 5, 128, 2048]
        filler = torch.zeros(1 << 28, device=device)
    else:
        spec = llama_spec("float16", layers=1, hidden=128, mlp=32, heads=2, kv_heads=1, head_size=16, vocab=60)
        context = 16
        row_counts = [1, 5]
        filler = torch.zeros(1 << 16, device=device)

    bandwidth = filler.nbytes / _seconds(filler.sum, device)
    yield f"Reading memory: {bandwidth / 1e9:.0f} GB/s, which is the roofline below"
    if on_gpu and torch.cuda.mem_get_info()[0] < _WHOLE_MODEL_BYTES:
        spec = dataclasses.replace(spec, stack=spec.stack[:4])
        yield "This GPU has too little free memory for the whole model, so it has 4 of its 32 layers."

    kernels = TritonKernels(device)
    chunk_rows = row_counts[-1]
    model = random_decoder(spec, kernels, blocks_for(context + chunk_rows))
    one_row = _whole_pass(model, rows=1, context=context // 4)
    five_rows = _whole_pass(model, rows=5, context=context // 4)
    weight_bytes = 2 * (spec.layer_parameters() + spec.vocab_size * spec.hidden_size)
    share = weight_bytes / one_row / bandwidth
    yield f"An 8B-shaped model, one token: {1000 * one_row:.2f} ms, {share:.0%} of the roofline (the goal is 85%)"
    yield f"Verifying five: {1000 * five_rows:.2f} ms, {five_rows / one_row:.2f} times that (the goal is 1.1)"

    speed = _speed_against_cublas(model, chunk_rows, filler)
    yield f"A layer's matmuls for {chunk_rows} rows: {speed:.2f} times cuBLAS's speed (the goal is 0.8)"
    yield f"A whole chunk of {chunk_rows} rows: {1000 * _whole_pass(model, chunk_rows, context=0):.1f} ms"

    yield f"{'kernel':34}{'ours, us':>12}{'torch, us':>12}{'of roofline':>13}"
    for rows in row_counts:
        cases = [
            *_matmul_cases(kernels, spec, rows),
            *_layer_cases(model, rows, context),
            *_sampling_cases(model, rows),
        ]
        for case in cases:
            our_seconds = _seconds(case.ours, device, filler)
            torch_seconds = _seconds(case.in_torch, device, filler)
            share = case.num_bytes / our_seconds / bandwidth
            label = f"{case.name}, {rows} rows"
            yield f"{label:34}{1e6 * our_seconds:12.1f}{1e6 * torch_seconds:12.1f}{share:13.0%}"


def _seconds(work: Work, device: torch.device, filler: Tensor | None = None) -> float:
    """Time `work`, best of several runs. Reading `filler` first empties the caches, and lets the host run ahead."""
    if device.type != "cuda":
        began = time.perf_counter()
        work()
        return time.perf_counter() - began
    best = math.inf
    for _ in range(8):
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        if filler is not None:
            filler.sum()
        start.record()
        work()
        end.record()
        end.synchronize()
        best = min(best, start.elapsed_time(end) / 1000)
    return best


def _inputs(rows: int, context: int) -> ForwardBatch:
    return ForwardBatch.of([Segment([1] * rows, context, list(range(blocks_for(context + rows))))])


def _whole_pass(model: Decoder, rows: int, context: int) -> float:
    inputs = _inputs(rows, context)
    return _seconds(lambda: model.logits(model.forward(inputs)[:5]), model.kernels.device)


def _speed_against_cublas(model: Decoder, rows: int, filler: Tensor) -> float:
    """Time one layer's four matmuls, and return cuBLAS's time over ours."""
    kernels = model.kernels
    device = kernels.device
    layer = model.weights.layers[0]
    assert isinstance(layer, PreNormLayer) and isinstance(layer.mixer, SelfAttention) and isinstance(layer.mlp, Mlp)

    our_seconds = 0.0
    cublas_seconds = 0.0
    for weight in *layer.mixer.qkv, layer.mixer.out, *layer.mlp.gate_up, layer.mlp.down:
        x = torch.randn(rows, weight.inputs, device=device).to(weight.data.dtype)
        out = x.new_empty(rows, weight.outputs)
        our_seconds += _seconds(partial(kernels.linear, weight, x, out), device, filler)
        cublas_seconds += _seconds(partial(functional.linear, x, weight.data), device, filler)
    return cublas_seconds / our_seconds


def _matmul_cases(kernels: TritonKernels, spec: ModelSpec, rows: int) -> Iterator[_Case]:
    device = kernels.device
    dtype = getattr(torch, spec.dtype)
    hidden_size = spec.hidden_size
    wide_size = 2 * spec.stack[0].mlp_size
    x = torch.randn(rows, hidden_size, device=device).to(dtype)

    for name, num_outputs in ("square matmul", hidden_size), ("wide matmul", wide_size):
        matrix = torch.randn(num_outputs, hidden_size, device=device).to(dtype)
        out = x.new_empty(rows, num_outputs)
        cublas = partial(functional.linear, x, matrix)
        yield _Case(name, matrix.nbytes, partial(kernels.linear, kernels.weight(matrix), x, out), cublas)

    # The other cases have the wide matrix's shape, and are compared with its dense product.
    for quant_type, bits in BITS.items():
        packed = kernels.weight(random_matrix(quant_type, (wide_size, hidden_size), dtype, device))
        yield _Case(f"{quant_type} matmul", matrix.numel() * bits // 8, partial(kernels.linear, packed, x, out), cublas)

    both_experts = torch.tensor([[0, 1]] * rows, dtype=torch.int32, device=device)
    grouped = partial(kernels.expert_linear, kernels.weight(matrix), 2, x, both_experts, out.view(2 * rows, -1))
    yield _Case("grouped matmul", matrix.nbytes, grouped, cublas)


def _layer_cases(model: Decoder, rows: int, context: int) -> Iterator[_Case]:
    """Yield the cases for a layer's kernels other than its matmuls."""
    kernels = model.kernels
    reference = ReferenceKernels(kernels.device)
    random = partial(torch.randn, device=kernels.device)

    def against_reference(name: str, num_bytes: int, *arguments: Any) -> _Case:
        ours = partial(getattr(kernels, name), *arguments)
        return _Case(name, num_bytes, ours, partial(getattr(reference, name), *arguments))

    attention = model.spec.attention
    head_size = attention.head_size
    cache = model.caches.kv[0]
    metadata = model.prepare(_inputs(rows, context)).attn_metadata
    qkv = random(rows, (attention.heads + 2 * attention.kv_heads) * head_size)
    attended = random(rows, attention.heads * head_size)
    queries = random(1, attention.heads, rows, head_size).half()
    keys = random(1, attention.kv_heads, context + rows, head_size).half()
    values = torch.randn_like(keys)
    yield _Case(
        "attention",
        num_bytes=keys.nbytes + values.nbytes,
        ours=partial(kernels.attention, qkv, cache, metadata, AttentionParameters(), attended),
        in_torch=partial(functional.scaled_dot_product_attention, queries, keys, values, enable_gqa=True),
    )

    # The reference kernels take no padding.
    unpadded = dataclasses.replace(
        metadata,
        positions=metadata.positions[:rows],
        tree_masks=metadata.tree_masks[:rows],
        table_starts=metadata.table_starts[:rows],
    )
    rotations = random(context + rows, head_size)
    yield against_reference("rope_and_store", 2 * qkv.nbytes, qkv, rotations, cache, unpadded)

    x = random(rows, model.spec.hidden_size)
    yield against_reference("add_and_norm", 4 * x.nbytes, x, x.clone(), x[0].clone(), 1e-5, x.clone())

    mlp_size = model.spec.stack[0].mlp_size
    gate, up = random(rows, 2 * mlp_size).chunk(2, 1)
    activated = random(rows, mlp_size)
    yield against_reference("activate", 3 * activated.nbytes, gate, up, SILU, activated)


def _sampling_cases(model: Decoder, rows: int) -> Iterator[_Case]:
    if rows > _MAX_SAMPLED_ROWS:
        return
    kernels = model.kernels
    logits = torch.randn(rows, model.spec.vocab_size, device=kernels.device)
    scores = logits.clone()
    tokens = logits.new_empty(rows, dtype=torch.int64)

    def sample(metadata: Tensor) -> None:
        # Sampling overwrites its input, so each run makes that input anew.
        torch.mul(logits, 3, out=scores)
        kernels.sample_into(scores, metadata, tokens)

    for name, top_k, top_p in ("sampling", 0, 1.0), ("top-k with top-p", 20, 0.9), ("top-p", 0, 0.9):
        metadata = kernels.pack_sampling_metadata([SamplingMetadata(0.7, top_k, top_p, -math.inf, 1)] * rows)
        yield _Case(name, logits.nbytes, partial(sample, metadata), lambda: logits.softmax(1).multinomial(1))
