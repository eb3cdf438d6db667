"""What Qwen3-32B and Llama-3.3-70B-AWQ ask of four GPUs, from start-up to serving, and the code that it compiles to."""

import itertools
import re

import pytest
import torch

from rayspec.gpucheck.models import random_matrix
from rayspec.kernels.activation import GELU
from rayspec.kernels.interface import AttentionMetadata, AttentionParameters, DeltaWeights
from rayspec.kernels.low_rank import LowRank
from rayspec.kernels.quantized import Quantized
from tests.support.sass import compiled
from tests.support.traced import META, PAIRS, TracingKernels, trace, variants

SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}
each_model = pytest.mark.parametrize("name", PAIRS)


def served(name, architecture):
    traced = trace(name, architecture)
    return variants(traced.warmed + traced.served)


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device=META)


def assert_all_fit(handle, architecture):
    binaries = {each: compiled(each, architecture) for each in handle}
    assert {variant: each.spilled_bytes for variant, each in binaries.items() if each.spilled_bytes} == {}
    assert {variant: each.performance_losses for variant, each in binaries.items() if each.performance_losses} == {}
    assert max(each.shared_bytes for each in binaries.values()) <= SHARED_BYTES[architecture]
    return binaries


def matmuls(name, architecture, packed):
    binaries = (compiled(each, architecture) for each in served(name, architecture) if each.name == "matmul")
    return [each for each in binaries if (each.given["groups"] is not None) == packed]


@each_model
def test_the_start_up_check_covers_every_served_variant(name):
    assert served(name, 90) - variants(trace(name, 90).checked) == set()
    names = [each.name for each in variants(trace(name, 90).served)]
    assert names.count("matmul") >= 8 and {"attend_prefill", "shortlist", "accept", "summarise"} < set(names)


@each_model
def test_nothing_is_captured_while_serving_and_every_layer_runs_in_a_graph(name):
    events = trace(name, 90).served
    assert not any(what == "capture" for what, _, _ in events)
    assert not {"attend_split", "attend_prefill", "accept"} & {e.name for e in variants(e for e in events if not e[2])}


@each_model
def test_a_colocated_round_waits_once_and_plain_sampling_launches_only_graphs(name):
    rounds = [(step, events) for step, events in trace(name, 90).rounds if not step.budget.tree]
    assert {sum(what == "wait" for what, _, _ in events) for _, events in rounds} <= {0, 1}
    assert sum(step.num_draft.any() for step, _ in rounds) > 10
    plain = rounds[
        : next(n for n, (step, _) in enumerate(rounds) if any(e.sampling.penalised for e in step.update.added))
    ]
    assert len(plain) > 8 and all(in_graph for _, events in plain for what, _, in_graph in events if what == "launch")


@pytest.mark.parametrize(
    ("name", "rank"), [("qwen3-32b", 3), pytest.param("llama-3.3-70b-awq", 1, marks=pytest.mark.slow)]
)
def test_ranks_make_equal_collectives_in_and_out_of_graphs(name, rank):
    first, other = (
        [event for event in traced.checked + traced.warmed + traced.served if event[0] == "collective"]
        for traced in (trace(name, 90), trace(name, 90, rank))
    )
    assert first == other
    assert {"gather", "broadcast", "all_to_all_single", "all_gather_single"} < {detail[0] for _, detail, _ in first}


@each_model
@pytest.mark.parametrize("architecture", [89, 90])
def test_no_served_variant_spills_or_is_serialised(name, architecture):
    binaries = assert_all_fit(served(name, architecture), architecture)
    assert not [
        variant.name
        for variant, each in binaries.items()
        if "fma.rn.f32" in each.ptx and variant.name in ("matmul", "perturb")
    ]


@pytest.mark.parametrize("architecture", [89, 90])
def test_decoding_unpacks_a_4_bit_weight_in_4_instructions(architecture):
    decoding = [each for each in matmuls("llama-3.3-70b-awq", architecture, True) if each.given["BLOCK_M"] == 16]
    assert decoding
    for each in decoding:
        weights = each.given["BLOCK_N"] * each.given["BLOCK_K"] / (32 * each.given["num_warps"])  # of one thread
        assert 1 < len(each.inner_loop) / weights <= 4
        assert not any(re.search(r"\b(STS|I2F)", text) for text in each.inner_loop)


@each_model
def test_every_matmul_has_a_program_for_each_of_an_h100s_multiprocessors(name):
    launches = [each for what, each, _ in trace(name, 90).warmed if what == "launch" and each.name == "matmul"]
    of_target = [
        each for each in launches if each.launch[1][0].shape[1] in (5120, 6400, 8192, 7168) and each.launch[1][7] > 2048
    ]
    assert {len(each.launch[1][0]) for each in of_target} > {1, 96, 128, 2560}
    assert min(each.programs for each in of_target) >= 132


def test_the_dense_prefill_loop_does_not_wait_for_each_product():
    prefill = [each for each in matmuls("qwen3-32b", 90, False) if each.given["BLOCK_M"] == 128]
    assert {each.given["ONE_SPAN"] for each in prefill} == {False, True}
    for each in prefill:
        waits = [text for text in each.inner_loop if "WARPGROUP.DEPBAR" in text]
        # The only full wait is at the end of a span.
        assert sum("0x1" in text for text in waits) == 1 and len(waits) == 2 - each.given["ONE_SPAN"]


@pytest.mark.parametrize("architecture", [89, 90])
def test_all_tiles_of_an_operation_sum_their_inputs_in_one_order(architecture):
    name = "llama-3.3-70b-awq"
    kinds = {}
    for variant in served(name, architecture):
        binary = compiled(variant, architecture)
        if steps := set(re.findall(r"(mma\.sync|wgmma\.mma_async)\S*?m\d+n\d+(k\d+)", binary.ptx)):
            kind = ("attention", binary.given["SHAPE"]) if "SHAPE" in binary.given else binary.given["groups"] is None
            kinds.setdefault(kind, set()).add((*steps, *set(re.findall(r"kWidth = \d+", binary.ir))))
    assert len(kinds) == 4 and all(len(orders) == 1 for orders in kinds.values()), kinds


@pytest.mark.slow
@pytest.mark.parametrize("architecture", SHARED_BYTES)
def test_the_other_kernels_and_types_compile_and_do_not_spill(architecture):
    kernels = TracingKernels(architecture)
    nibbles = empty(2560, 5120, dtype=torch.uint8)
    order = torch.arange(5120)
    weights = [kernels.weight(empty(2560, 5120, dtype=dtype), empty(2560)) for dtype in (torch.bfloat16, torch.float32)]
    weights.append(kernels.weight(empty(2560, 5120), int8=True))
    for dtype, groups in (torch.bfloat16, order.flip(0) // 128), (torch.float16, order // 32):
        scales = empty(2560, int(groups.max()) + 1, dtype=dtype)
        weights.append(kernels.weight(Quantized(nibbles, scales, nibbles[:, : scales.shape[1]], groups)))
    for rows, weight in [(rows, weight) for rows in (5, 2048) for weight in weights]:
        kernels.linear(weight, empty(rows, 5120), empty(rows, 2560))
        kernels.expert_linear(weight, 4, empty(rows, 5120), empty(rows, 2, dtype=torch.int32), empty(2 * rows, 640))
    for heads, kv_heads, size, dtype in (
        (32, 8, 128, torch.float16),
        (9, 3, 64, torch.float16),
        (4, 2, 128, torch.float32),
    ):
        qkv = empty(600, (heads + 2 * kv_heads) * size)
        cache = kernels.kv_cache(1, 8, kv_heads, size, dtype).layer(0)
        kernels.attention(
            qkv,
            cache,
            AttentionMetadata(*[empty(600, dtype=torch.int32)] * 5),
            AttentionParameters(),
            empty(600, heads * size),
        )
    kernels.route(empty(5, 128), True, None, empty(5, 8, dtype=torch.int32), empty(5, 8))
    kernels.mix(empty(40, 5120), empty(5, 8), None, None, empty(5, 5120))
    assert_all_fit(variants(kernels.stream.take()), architecture)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", SHARED_BYTES)
def test_the_kernels_of_the_newer_families_and_formats_compile_and_do_not_spill(architecture):
    kernels = TracingKernels(architecture)
    layout = AttentionMetadata(*[empty(600, dtype=torch.int32)] * 5)
    for quant_type, rows in itertools.product(("fp4", "fp8", "int8"), (5, 64, 128, 2048)):
        weight = kernels.weight(
            random_matrix(quant_type, (5760, 2880 if quant_type == "fp4" else 5120), torch.bfloat16, META), empty(5760)
        )
        x = empty(rows, weight.inputs, dtype=torch.bfloat16)
        kernels.linear(weight, x, empty(rows, 5760))
        kernels.expert_linear(weight, 4, x, empty(rows, 2, dtype=torch.int32), empty(2 * rows, 1440))
    for heads, kv_heads, size, rotated, reach in (
        (64, 8, 64, 64, AttentionParameters(128, sinks=empty(64))),
        (32, 16, 128, 96, AttentionParameters(cap=50.0)),
    ):
        qkv = empty(600, (heads + 2 * kv_heads) * size)
        cache = kernels.kv_cache(1, 8, kv_heads, size, torch.float16).layer(0)
        kernels.rope_and_store(qkv, empty(99, rotated), cache, layout)
        kernels.attention(qkv, cache, layout, reach, empty(600, heads * size, dtype=torch.bfloat16))
    state = kernels.recurrent_state(1, 4, 16, 32, 128, 128).layer(0)
    weights = DeltaWeights(empty(4, 8192), empty(32), empty(32))
    kernels.delta_rule(empty(600, 12288), empty(600, 64), weights, state, layout, empty(600, 4096))
    kernels.activate(*empty(5, 8192).chunk(2, 1), GELU, empty(5, 4096))
    kernels.rescale(1, 30, empty(5, 262144))
    kernels.route(empty(5, 256), True, empty(256), empty(5, 8, dtype=torch.int32), empty(5, 8))
    kernels.mix(empty(40, 2048), empty(5, 8), empty(5, 2048), empty(5, 1), empty(5, 2048))
    binaries = assert_all_fit(variants(kernels.stream.take()), architecture)
    for each in (
        each for variant, each in binaries.items() if variant.name == "matmul" and each.given["BLOCK_M"] == 16
    ):
        weights = each.given["BLOCK_N"] * each.given["BLOCK_K"] / (32 * each.given["num_warps"])  # of one thread
        assert 1 < len(each.inner_loop) / weights <= (6.5 if each.given["QUANT_TYPE"] == "int8" else 5.5)
        assert not any(re.search(r"\bSTS", text) for text in each.inner_loop)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", SHARED_BYTES)
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(32, 8, 128), (32, 32, 64)])
def test_the_kernels_of_an_int8_cache_compile_and_do_not_spill(architecture, heads, kv_heads, size):
    kernels = TracingKernels(architecture)
    metadata = AttentionMetadata(*[empty(600, dtype=torch.int32)] * 5)
    cache = kernels.kv_cache(1, 8, kv_heads, size, torch.int8).layer(0)
    qkv = empty(600, (heads + 2 * kv_heads) * size)
    kernels.rope_and_store(qkv, empty(99, size), cache, metadata)
    kernels.attention(qkv, cache, metadata, AttentionParameters(), empty(600, heads * size, dtype=torch.bfloat16))
    assert_all_fit(variants(kernels.stream.take()), architecture)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", SHARED_BYTES)
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(16, 2, 256), (8, 1, 512)])
def test_attention_with_the_widest_heads_fits_the_shared_memory(architecture, heads, kv_heads, size):
    kernels = TracingKernels(architecture)
    layout = AttentionMetadata(*[torch.empty(600, dtype=torch.int32, device=META)] * 5)
    cache = kernels.kv_cache(1, 8, kv_heads, size, torch.float16).layer(0)
    qkv = torch.empty(600, (heads + 2 * kv_heads) * size, device=META)
    kernels.attention(qkv, cache, layout, AttentionParameters(), qkv.new_empty(600, heads * size, dtype=torch.bfloat16))
    assert (
        max(compiled(each, architecture).shared_bytes for each in variants(kernels.stream.take()))
        <= SHARED_BYTES[architecture]
    )


@pytest.mark.slow
@pytest.mark.parametrize("architecture", SHARED_BYTES)
def test_the_kernels_of_adapters_compile_and_do_not_spill(architecture):
    kernels = TracingKernels(architecture)
    for dtype, rows in itertools.product((torch.bfloat16, torch.float16, torch.float32), (5, 2048)):
        for inputs, widths, out in (5120, (2048, 256, 256), torch.float32), (6400, (5120,), dtype):
            terms = LowRank(inputs, widths, dtype, META)
            adapters = empty(rows, dtype=torch.int32)
            kernels.add_low_rank(terms, empty(rows, inputs, dtype=dtype), adapters, empty(rows, sum(widths), dtype=out))
    assert {each.name for each in assert_all_fit(variants(kernels.stream.take()), architecture)} == {"shrink", "expand"}
