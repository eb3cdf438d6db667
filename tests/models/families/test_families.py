"""What some families have beyond their layers: multimodal checkpoints, LongRoPE, and formats that are refused."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from rayspec import ModelError
from rayspec.config.settings import build_config
from rayspec.frontend.pairing import read_pair
from rayspec.gpucheck.models import random_matrix
from rayspec.kernels.cpu.native import NativeKernels
from rayspec.kernels.quantized import BITS
from rayspec.models.hub.digests import model_digest
from rayspec.models.loading.build import load_decoder
from rayspec.models.loading.description import describe
from rayspec.models.loading.partners import PARTNERS, partner_of
from rayspec.models.specs.plan import ModelPlan
from tests.models.test_decoder import TOKENS, edit_tensors, expected, logits
from tests.support import tiny
from tests.support.families import SHAPES
from tests.support.packing import SCALED
from tests.support.ranks import logits_of

_OF_EMBEDDING = {"group_0": {"targets": ["Embedding"], "weights": {"num_bits": 8}}}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize(
    ("kind", "text", "vision"),
    [
        ("gemma3", "gemma3", _VISION | {"image_size": 28, "patch_size": 14}),
        ("gemma4", "gemma4_moe", _VISION | {"num_key_value_heads": 2, "head_dim": 8}),
        ("mistral3", "mistral", _VISION | {"model_type": "pixtral"}),
        ("qwen3_5_moe", "qwen3_5_moe", {"depth": 1, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 72}),
    ],
)
def test_a_multimodal_checkpoint_loads_as_its_text_model(tmp_path, kind, text, vision):
    alone = tiny.model(**SHAPES[text])
    config = AutoConfig.for_model(
        kind, text_config=alone.config.to_dict(), vision_config=vision, tie_word_embeddings=False
    )
    whole = AutoModelForImageTextToText.from_config(config)
    whole.model.language_model = alone.model
    whole.lm_head = alone.lm_head
    plain = tiny.save(alone, tmp_path / "text", torch.float32)
    folder = tiny.save(whole, tmp_path / "whole", torch.float32)
    assert describe(folder).spec.family and torch.equal(logits(folder), logits(plain))

    def add_a_layer(tensors):
        name = next(
            name for name in tensors if name.endswith("layers.0.post_attention_layernorm.weight") and "language" in name
        )
        tensors[name.replace("layers.0", "layers.9")] = torch.ones(72)

    edit_tensors(Path(folder), add_a_layer)
    with pytest.raises(ModelError, match=r"does not use, such as model\.layers\.9"):
        logits(folder)


def test_long_rope_takes_its_long_factors_only_for_a_context_that_needs_them(tmp_path):
    model = tiny.save(tiny.model(**SHAPES["phi4_mini"]), tmp_path, torch.float32)
    tokens = TOKENS * 4
    short, long = (describe(model, context=context).spec for context in (None, 200))
    assert (short.max_positions, long.max_positions) == (128, 512) and model_digest(short) != model_digest(long)
    with torch.no_grad():
        oracle = AutoModelForCausalLM.from_pretrained(model)(torch.tensor([tokens])).logits[0]
    decoder = load_decoder(ModelPlan(long, "cpu", 1, 331, 200), NativeKernels(1), 16)
    torch.testing.assert_close(logits_of(decoder, tokens, 50), oracle, atol=5e-4, rtol=0)
    assert not torch.allclose(oracle[:40], expected(model), atol=0.1)


@pytest.mark.parametrize("quant_type", ["fp4", "fp8", "int8"])
def test_quantised_weights_keep_their_size_in_memory(quant_type):
    weight = NativeKernels(1).weight(random_matrix(quant_type, (256, 1024), torch.bfloat16, torch.device("cpu")))
    assert 8 * (weight.data.nbytes + weight.scales.nbytes) / (256 * 1024) == BITS[quant_type] + 0.25


def _compressed(layout="fp8_channel", **weights):
    scheme = json.loads(json.dumps(SCALED[layout][0]))
    scheme["config_groups"]["group_0"]["weights"] |= weights
    return scheme


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization_config": {"quant_method": "modelopt"}}, "quantised with modelopt"),
        ({"quantization_config": {"quant_method": "fp8", "fmt": "e5m2"}}, r"fp8 \(e5m2\)"),
        ({"quantization_config": _compressed() | {"format": "nvfp4-pack-quantized"}}, "nvfp4"),
        ({"quantization_config": _compressed(num_bits=4)}, "float4"),
        ({"quantization_config": _compressed("int8_channel", symmetric=False)}, "asymmetric int8"),
        ({"quantization_config": _compressed() | {"transform_config": {"config_groups": {}}}}, "rotated"),
        ({"quantization_config": _compressed() | {"config_groups": _OF_EMBEDDING}}, "the embedding too"),
        (
            {"model_type": "qwen3_next", "layer_types": ["linear_attention", "full_attention"]},
            "linear_attention layers",
        ),
    ],
)
def test_what_cannot_run_is_refused_from_its_config_alone(tmp_path, changes, message):
    tiny.model().config.save_pretrained(tmp_path)
    tiny.edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(ModelError, match=message):
        describe(str(tmp_path))


_GPTQ = {"quant_method": "gptq", "bits": 4, "desc_act": True}


@pytest.mark.parametrize(
    ("reordered", "in_order"),
    [
        (_GPTQ, _GPTQ | {"static_groups": True}),
        (_GPTQ, _GPTQ | {"group_size": -1}),
        (_compressed("int8_channel", actorder="group"), _compressed("int8_channel", actorder="weight")),
    ],
)
def test_experts_with_orders_of_their_own_are_refused_from_the_config_alone(tmp_path, reordered, in_order):
    def described(shape, scheme):
        tiny.model(**shape).config.save_pretrained(tmp_path)
        tiny.edit_json(tmp_path / "config.json", quantization_config=scheme)
        return describe(str(tmp_path)).spec

    assert described({}, reordered).quantization and described(SHAPES["qwen3_moe"], in_order).experts
    with pytest.raises(ModelError, match="its own order of channels"):
        described(SHAPES["qwen3_moe"], reordered)


def test_a_recurrent_draft_model_is_refused(models, tmp_path):
    draft = tiny.save(tiny.model(**SHAPES["qwen3_5"]), tmp_path)
    with pytest.raises(ModelError, match=r"recurrent layers.*draft\.model=mtp"):
        read_pair(build_config({"target": {"model": models.target}, "draft": {"model": draft}}))


@pytest.mark.parametrize(
    "name",
    [
        "Qwen3-8B",
        "Qwen3-8B-FP8",
        "qwen3-8b-AWQ",
        "Qwen3-8B-quantized.w4a16",
        "Qwen3-8B-UD-Q4_K_XL.gguf",
        "Qwen3-8B-Base",
    ],
)
def test_a_target_is_matched_with_its_drafter_by_name(tmp_path, name):
    found = describe(tiny.save(tiny.model(), tmp_path / name))
    assert partner_of(found.spec, found.source) == (None if "Base" in name else "deepseek-ai/dspark_qwen3_8b_block7")


def test_the_manual_has_every_drafter_that_is_suggested():
    rows = (Path(__file__).parents[3] / "docs/drafters.md").read_text().lower().splitlines()
    for target, drafter in PARTNERS.items():
        assert any(target in row.partition("`")[0] and drafter.lower() in row for row in rows), target
