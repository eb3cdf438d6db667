"""Times each kernel against torch and against the memory roofline, and then a whole model."""

import dataclasses
import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rayspec.gpucheck.models import random_decoder, random_matrix, shaped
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

Work = Callable[[], object]
_Case = tuple[str, int, Work, Work]  # a name, the bytes that it must move, ours and torch's


def run(device: torch.device) -> Iterator[str]:
    on_gpu, kernels = device.type == "cuda", TritonKernels(device)
    spec = (
        shaped("bfloat16", 32, 4096, 14336, 32, 8, 128, 128256)
        if on_gpu
        else shaped("float16", 1, 128, 32, 2, 1, 16, 60)
    )
    context, counts = (2048, (1, 5, 128, 2048)) if on_gpu else (16, (1, 5))
    filler = torch.zeros(1 << (28 if on_gpu else 16), device=device)
    bandwidth = filler.nbytes / _seconds(filler.sum, device)
    yield f"Reading memory: {bandwidth / 1e9:.0f} GB/s, which is the roofline below"
    if on_gpu and torch.cuda.mem_get_info()[0] < _WHOLE_MODEL_BYTES:
        spec = dataclasses.replace(spec, stack=spec.stack[:4])
        yield "This GPU has too little free memory for the whole model, so it has 4 of its 32 layers."
    model = random_decoder(spec, kernels, blocks_for(context + counts[-1]))
    one, five = (_whole_pass(model, rows, context // 4) for rows in (1, 5))
    share = 2 * (spec.layer_parameters() + spec.vocab_size * spec.hidden_size) / one / bandwidth
    yield f"An 8B-shaped model, one token: {1000 * one:.2f} ms, {share:.0%} of the roofline (the goal is 85%)"
    yield f"Verifying five: {1000 * five:.2f} ms, {five / one:.2f} times that (the goal is 1.1)"
    ours, cublas = _layer_products(model, counts[-1], filler)
    yield f"A layer's matmuls for {counts[-1]} rows: {cublas / ours:.2f} times cuBLAS's speed (the goal is 0.8)"
    yield f"A whole chunk of {counts[-1]} rows: {1000 * _whole_pass(model, counts[-1], 0):.1f} ms"
    yield f"{'kernel':34}{'ours, us':>12}{'torch, us':>12}{'of roofline':>13}"
    for rows in counts:
        for name, size, own, theirs in (*_products(kernels, spec, rows), *_others(model, rows, context)):
            times = [_seconds(work, device, filler) for work in (own, theirs)]
            label, share = f"{name}, {rows} rows", size / times[0] / bandwidth
            yield f"{label:34}{1e6 * times[0]:12.1f}{1e6 * times[1]:12.1f}{share:13.0%}"


def _seconds(work: Work, device: torch.device, filler: Tensor | None = None) -> float:
    """Time `work`, best of several runs. Reading `filler` first empties the caches, and lets the host run ahead."""
    if device.type != "cuda":
        began = time.perf_counter()
        work()
        return time.perf_counter() - began
    best = math.inf
    for _ in range(8):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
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


def _layer_products(model: Decoder, rows: int, filler: Tensor) -> tuple[float, float]:
    """The seconds of one layer's four matmuls: ours, and cuBLAS's."""
    kernels, layer, ours, theirs = model.kernels, model.weights.layers[0], 0.0, 0.0
    assert isinstance(layer, PreNormLayer) and isinstance(layer.mixer, SelfAttention) and isinstance(layer.mlp, Mlp)
    for weight in layer.mixer.qkv, layer.mixer.out, layer.mlp.gate_up, layer.mlp.down:
        x = torch.randn(rows, weight.inputs, device=kernels.device).to(weight.data.dtype)
        ours += _seconds(partial(kernels.linear, weight, x, x.new_empty(rows, weight.outputs)), kernels.device, filler)
        theirs += _seconds(partial(functional.linear, x, weight.data), kernels.device, filler)
    return ours, theirs


def _products(kernels: TritonKernels, spec: ModelSpec, rows: int) -> Iterator[_Case]:
    device = kernels.device
    dtype = getattr(torch, spec.dtype)
    hidden = spec.hidden_size
    inner = 2 * spec.stack[0].mlp_size
    for name, outputs in ("square matmul", hidden), ("wide matmul", inner):
        matrix = torch.randn(outputs, hidden, device=device).to(dtype)
        x = torch.randn(rows, hidden, device=device).to(dtype)
        out, cublas = x.new_empty(rows, outputs), partial(functional.linear, x, matrix)
        yield name, matrix.nbytes, partial(kernels.linear, kernels.weight(matrix), x, out), cublas
    for quant_type, bits in BITS.items():
        packed = kernels.weight(random_matrix(quant_type, (inner, hidden), dtype, device))
        yield f"{quant_type} matmul", matrix.numel() * bits // 8, partial(kernels.linear, packed, x, out), cublas
    chosen, parts = torch.tensor([[0, 1]] * rows, dtype=torch.int32, device=device), out.view(2 * rows, -1)
    yield (
        "grouped matmul",
        matrix.nbytes,
        partial(kernels.expert_linear, kernels.weight(matrix), 2, x, chosen, parts),
        cublas,
    )


def _others(model: Decoder, rows: int, context: int) -> Iterator[_Case]:
    kernels, spec, cache = model.kernels, model.spec, model.caches.kv[0]
    attention, mlp_size = spec.attention, spec.stack[0].mlp_size
    random = partial(torch.randn, device=kernels.device)
    layout = model.prepare(_inputs(rows, context)).attn_metadata
    qkv = random(rows, (attention.heads + 2 * attention.kv_heads) * attention.head_size)
    attended = random(rows, attention.heads * attention.head_size)
    queries, keys, values = (
        random(1, heads, length, attention.head_size).half()
        for heads, length in [(attention.heads, rows), *[(attention.kv_heads, context + rows)] * 2]
    )
    sdpa = partial(functional.scaled_dot_product_attention, queries, keys, values, enable_gqa=True)
    yield (
        "attention",
        2 * keys.nbytes,
        partial(kernels.attention, qkv, cache, layout, AttentionParameters(), attended),
        sdpa,
    )
    x = random(rows, spec.hidden_size)
    gate_up = random(rows, 2 * mlp_size)
    logits = random(min(rows, 128), spec.vocab_size)
    calls: dict[str, tuple[Any, ...]] = {
        "rope_and_store": (
            2 * qkv.nbytes,
            qkv,
            random(context + rows, attention.head_size),
            cache,
            dataclasses.replace(
                layout,
                positions=layout.positions[:rows],
                tree_masks=layout.tree_masks[:rows],
                table_starts=layout.table_starts[:rows],
            ),
        ),
        "add_and_norm": (4 * x.nbytes, x, x.clone(), x[0].clone(), 1e-5, x.clone()),
        "activate": (3 * gate_up.nbytes // 2, *gate_up.chunk(2, 1), SILU, random(rows, mlp_size)),
    }
    for name, (size, *arguments) in calls.items():
        yield (
            name,
            size,
            partial(getattr(kernels, name), *arguments),
            partial(getattr(ReferenceKernels(kernels.device), name), *arguments),
        )
    if rows > len(logits):
        return
    tokens, scores = logits.new_empty(rows, dtype=torch.int64), logits.clone()
    for name, top_k, top_p in ("sampling", 0, 1.0), ("top-k with top-p", 20, 0.9), ("top-p", 0, 0.9):
        draws = kernels.draws([SamplingMetadata(0.7, top_k, top_p, -math.inf, 1)] * rows)

        def sample(draws: Tensor = draws) -> None:
            kernels.sample_into(torch.mul(logits, 3, out=scores), draws, tokens)  # it overwrites its input

        yield name, logits.nbytes, sample, lambda: logits.softmax(1).multinomial(1)
