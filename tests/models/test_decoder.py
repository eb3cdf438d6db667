"""The decoder against transformers."""

import functools
import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from rayspec.errors import ConfigError, ModelError
from rayspec.kernels.cpu.native import NativeKernels
from rayspec.kernels.reference import ReferenceKernels
from rayspec.models.loading.build import load_decoder
from rayspec.models.loading.description import describe
from rayspec.models.specs.plan import ModelPlan
from rayspec.models.specs.sharding import shards
from tests.support import ranks, tiny
from tests.support.families import EXPERTS, SHAPES
from tests.support.packing import SCALED, save_mxfp4, save_quantized, save_scaled
from tests.support.rig import SMALL

TOKENS = [(7 * index * index + 3) % 331 for index in range(40)]
ONE = torch.ones(1)
WHOLE_GROUPS = {"hidden_size": 96, "intermediate_size": 160, "num_attention_heads": 6, "head_dim": 16}
QUANTIZED = {
    "awq": ("awq", {"family": "qwen2"}, {}),
    "awq_moe": ("awq", EXPERTS | {"moe_intermediate_size": 96}, {}),
    "gptq": ("gptq", {}, {"group_size": -1}),
    "gptq_reordered": ("gptq", {}, {"reordered": True}),
    "gptq_v2": ("gptq_v2", {}, {}),
}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    root = tmp_path_factory.mktemp("shapes")
    plain = [
        tiny.save(tiny.model(**shape), root / name, torch.float32, max_shard_size="100KB")
        for name, shape in SHAPES.items()
    ]
    packed = [
        save_quantized(tiny.model(**WHOLE_GROUPS | shape), root / name, layout, **options)[0]
        for name, (layout, shape, options) in QUANTIZED.items()
    ]
    scaled = [save_scaled(tiny.model(**WHOLE_GROUPS), root / layout, layout)[0] for layout in SCALED]
    hybrid = tiny.model(**WHOLE_GROUPS | SHAPES["qwen3_5_moe"] | {"moe_intermediate_size": 64})
    mxfp4 = save_mxfp4(tiny.model(**SHAPES["gpt_oss"] | WHOLE_GROUPS), root / "mxfp4")[0]
    return [*plain, *packed, *scaled, save_scaled(hybrid, root / "hybrid_fp8", "fp8_block")[0], mxfp4]


def tolerance_of(model):
    return 2e-4 if describe(model).spec.family in ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe") else 5e-4


@functools.cache
def expected(model):
    model = model.replace("/packed", "/plain")
    with torch.no_grad():
        return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)(torch.tensor([TOKENS])).logits[0]


def plan_for(model, size=1, dtype="auto"):
    spec = describe(model, dtype).spec
    return ModelPlan(spec, "cpu", 1, spec.vocab_size, 128, size)


def logits(model, kernels=None, dtype="auto"):
    return ranks.logits_of(load_decoder(plan_for(model, 1, dtype), kernels or NativeKernels(2), 8), TOKENS, 16)


@pytest.mark.parametrize("size", [1, *(pytest.param(each, marks=pytest.mark.slow) for each in (2, 3))])
def test_logits_match_transformers_and_ignore_chunking_at_every_tensor_parallel_size(checkpoints, tmp_path, size):
    cases = [(model, "auto", tolerance_of(model)) for model in checkpoints] + [
        (SMALL, "float32", 1e-3),
        (SMALL, "auto", 0.1),
    ]
    found = ranks.run_ranks(tmp_path, [plan_for(model, size, dtype) for model, dtype, _ in cases], TOKENS)
    for (model, _, tolerance), (whole, *others) in zip(cases, found, strict=True):
        torch.testing.assert_close(
            whole, expected(model), atol=tolerance, rtol=0, msg=lambda text, m=model: f"{m}: {text}"
        )
        assert all(torch.equal(whole, other) for other in others)


def test_the_reference_kernels_run_the_same_decoder(checkpoints):
    for model in checkpoints:
        torch.testing.assert_close(
            logits(model, ReferenceKernels(torch.device("cpu"))),
            expected(model),
            atol=tolerance_of(model),
            rtol=0,
            msg=lambda text, m=model: f"{m}: {text}",
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bit_weights_stay_as_stored(tmp_path, dtype):
    model = tiny.save(tiny.model(), tmp_path, dtype)
    assert describe(model).spec.element_bytes == 2
    torch.testing.assert_close(logits(model), expected(model), atol=0.03, rtol=0)  # the cache is float16


def test_shards_keep_kv_heads_whole_and_cover_everything(models):
    spec = describe(models.target).spec
    assert [tuple(map(len, each.heads(spec.attention))) for each in shards(spec, 2, 331)] == [(6, 2), (3, 1)]
    for size in range(1, 10):
        parts = shards(spec, size, 331)
        heads = [each.heads(spec.attention) for each in parts]
        assert [head for own, _ in heads for head in own] == list(range(9))
        assert [token for each in parts for token in each.vocabulary] == list(range(331))
        assert all({head // 3 for head in own} == set(kv) for own, kv in heads)
    with pytest.raises(ConfigError, match="at most 9"):
        shards(spec, 10, 331)


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "edited")
    (folder / "edited").replace(folder / "model.safetensors")


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda folder: edit_tensors(folder, lambda t: t.pop("model.norm.weight")),
            "lacks the tensor model.norm.weight",
        ),
        (
            lambda folder: edit_tensors(folder, lambda t: t.update({"model.layers.0.self_attn.q_norm.weight": ONE})),
            "does not use, such as model.layers.0.self_attn.q_norm.weight",
        ),
        (
            lambda folder: edit_tensors(folder, lambda t: t.update({"lm_head.pre_quant_scale": ONE})),
            "does not use, such as lm_head.pre_quant_scale",
        ),
        (lambda folder: edit_config(folder, intermediate_size=100), "gate_proj.weight .* has shape"),
        (lambda folder: edit_config(folder, quantization_config={"quant_method": "hqq"}), "quantised with hqq"),
        (lambda folder: edit_config(folder, quantization_config={"quant_method": "gptq", "bits": 8}), "8 bits"),
        (lambda folder: edit_config(folder, model_type="t5"), "type 't5'"),
        (lambda folder: os.truncate(folder / "model.safetensors", 5000), "download it again"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no model.safetensors"),
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "Cannot read"),
    ],
)
def test_a_damaged_checkpoint_is_an_error_that_names_the_damage(tmp_path, damage, message):
    model = tiny.save(tiny.model(), tmp_path)
    damage(Path(model))
    with pytest.raises(ModelError, match=message):
        logits(model)
