"""GGUF models give the logits of their own weights, in every family and type."""

import dataclasses
import os

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from rayspec import ModelError
from rayspec.kernels.cpu.native import NativeKernels
from rayspec.kernels.reference import ReferenceKernels
from rayspec.models.hub.gguf.types import QUANTIZED_TYPES
from rayspec.models.loading.build import load_decoder
from rayspec.models.loading.description import describe
from rayspec.models.loading.updates import require_updatable
from rayspec.models.specs.plan import ModelPlan
from tests.support import gguf_files, tiny
from tests.support.adapters import factors_file, peft_logits, save_adapter
from tests.support.gguf_files import FAMILIES, KEPT_ROWS, TOKENS, dequantised, like_q4_k_m, recorded, wide_llama
from tests.support.ranks import logits_of, run_ranks


def plan_of(model, dtype="float32", **options):
    return ModelPlan(describe(str(model), dtype).spec, "cpu", 1, 331, 128, **options)


def logits(model, dtype="float32", kernels=None):
    return logits_of(load_decoder(plan_of(model, dtype), kernels or NativeKernels(1), 8), TOKENS, len(TOKENS))


@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpps_file_gives_the_logits_of_transformers(family, tmp_path):
    expected = load_file(gguf_files.RECORDED / "logits.safetensors")[family]
    for model in recorded(family), dequantised(recorded(family), tmp_path / "f32.gguf"):
        torch.testing.assert_close(logits(model)[-KEPT_ROWS:], expected, atol=3e-4, rtol=0)


@pytest.mark.parametrize("type_name", QUANTIZED_TYPES)
def test_each_type_gives_the_logits_of_the_gguf_packages_weights_in_the_files_bytes(type_name, tmp_path):
    model = wide_llama(tmp_path / "model.gguf", lambda name: type_name)
    expected = logits(dequantised(model, tmp_path / "f32.gguf"))
    assert torch.equal(logits(model), expected)

    kernels = NativeKernels(1, activations="int8")
    decoder = load_decoder(plan_of(model), kernels, 8)
    assert (logits_of(decoder, TOKENS, 40) - expected).norm() < 0.05 * expected.norm()

    weights = [decoder.weights.embed_tokens, decoder.weights.lm_head]
    for layer in decoder.weights.layers:
        weights += [*layer.mixer.qkv, layer.mixer.out, *layer.mlp.gate_up, layer.mlp.down]
    assert sum(weight.data.nbytes for weight in weights) < 1.05 * os.path.getsize(model)


def every_type_in_turn():
    types = iter(["Q4_0", "Q5_1", "F16", "Q8_0", "BF16", "MXFP4", "Q4_1", "Q5_0"] * 20)
    return lambda name: next(types)


@pytest.mark.parametrize("family", ["qwen2", "gpt_oss", "qwen3_5_moe", "gemma4_edge"])
def test_each_matrix_can_have_its_own_type(family, tmp_path):
    model = gguf_files.retyped(recorded(family), tmp_path / "mixed.gguf", every_type_in_turn())
    expected = logits(dequantised(model, tmp_path / "f32.gguf"))
    for kernels in NativeKernels(1), ReferenceKernels(torch.device("cpu")):
        torch.testing.assert_close(logits(model, kernels=kernels), expected, atol=2e-3, rtol=0)


def test_an_adapter_gives_pefts_logits_on_a_fused_matrix_of_mixed_types(tmp_path):
    model = wide_llama(tmp_path / "wide.gguf", like_q4_k_m)
    # transformers has a reader of its own for Llama's GGUF files.
    original = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="wide.gguf", dtype=torch.float32)
    copy = AutoModelForCausalLM.from_config(original.config)
    copy.load_state_dict(original.state_dict())
    base = tiny.save(copy, tmp_path / "base", torch.float32)
    adapter = save_adapter(base, tmp_path / "adapter")

    decoder = load_decoder(plan_of(model), NativeKernels(1), 8)
    assert len(decoder.weights.layers[0].mixer.qkv) == 2
    decoder.adapters.load_only({1: factors_file(adapter, decoder.adapters.shapes)})
    expected = peft_logits(base, adapter, TOKENS)
    torch.testing.assert_close(logits_of(decoder, TOKENS, 16, adapter=1), expected, atol=1e-3, rtol=0)
    assert (expected - logits(model)).abs().max() > 0.1


@pytest.mark.parametrize(("type_name", "dtype"), [("F16", "float16"), ("BF16", "bfloat16"), ("F32", "float32")])
def test_an_unquantised_file_has_its_own_dtype(type_name, dtype, tmp_path):
    spec = describe(gguf_files.retyped(recorded("qwen3"), tmp_path / "m.gguf", lambda name: type_name)).spec
    assert (spec.dtype, spec.quantization) == (dtype, None)


def test_a_split_file_gives_the_whole_files_logits_by_any_of_its_names(tmp_path):
    gguf_files.write(tmp_path / "model.gguf", *gguf_files.read(recorded("llama3")), split_max_tensors=8)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 3
    for name in parts[0], parts[2], tmp_path:
        assert torch.equal(logits(name), logits(recorded("llama3")))

    parts[1].unlink()
    with pytest.raises(ModelError, match=r"00002-of-00003\.gguf is missing"):
        describe(str(parts[0]))
    with pytest.raises(ModelError, match="one of 3 parts"):
        describe(str(parts[0].rename(tmp_path / "renamed.gguf")))


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize("activations", ["int8", pytest.param("float32", marks=pytest.mark.slow)])
def test_ranks_can_cut_through_blocks_and_ignore_chunking(tmp_path, ranks, activations):
    models = [wide_llama(tmp_path / "wide.gguf", like_q4_k_m), *map(recorded, ("qwen3_5", "gpt_oss", "llama3"))]
    plans = [plan_of(model, ranks=ranks, activations=activations) for model in models]
    for model, (whole, *others) in zip(models, run_ranks(tmp_path, plans, TOKENS), strict=True):
        assert all(torch.equal(whole, other) for other in others)
        expected = logits(model)
        assert (whole - expected).norm() < (0.1 if activations == "int8" else 1e-4) * expected.norm()


def test_the_memory_plan_covers_the_file(tmp_path):
    model = wide_llama(tmp_path / "wide.gguf", like_q4_k_m)
    plan = plan_of(model, "auto")
    assert plan.weight_bytes() == pytest.approx(os.path.getsize(model), rel=0.05)
    assert dataclasses.replace(plan, device="cuda").weight_bytes() > 1.8 * plan.weight_bytes()


def test_a_quantised_file_takes_no_updates():
    with pytest.raises(ModelError, match=r"cannot be updated.*target\.quantize"):
        require_updatable(describe(recorded("qwen3")).spec)
