"""LoRA adapters against PEFT."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from rayspec import ModelError
from rayspec.kernels.cpu.native import NativeKernels
from rayspec.kernels.reference import ReferenceKernels
from rayspec.models.loading.build import load_decoder
from rayspec.models.lora.peft import PeftAdapter
from tests.models.test_decoder import TOKENS, WHOLE_GROUPS, expected, plan_for
from tests.support import ranks, tiny
from tests.support.adapters import factors_file, peft_logits, save_adapter
from tests.support.families import SHAPES
from tests.support.packing import save_quantized
from tests.support.rig import SMALL

FAMILIES = "biased", "qwen3_moe", "granite4", "phi3", "gemma4_edge", "gemma4_moe", "gpt_oss", "qwen3_5", "qwen3_5_moe"
OPTIONS = [
    {"target_modules": ["q_proj", "v_proj"], "r": 1},
    {"r": 40, "use_rslora": True, "target_modules": "all-linear"},
    {"rank_pattern": {"k_proj": 3, r"layers\.1\.mlp\.up_proj": 17}, "alpha_pattern": {"^model.layers.0.*": 5}},
    {"target_modules": ["down_proj"], "layers_to_transform": [1]},
]


def decoder_of(model, kernels=None):
    return load_decoder(plan_for(model), kernels or NativeKernels(2), 8)


def adapted_logits(decoder, adapter):
    decoder.adapters.load_only({2: factors_file(adapter, decoder.adapters.shapes)})
    return ranks.logits_of(decoder, TOKENS, 16, adapter=2)


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """Each is a model, an adapter, and PEFT's logits."""
    root = tmp_path_factory.mktemp("adapted")
    found = []
    for name, options in [*((name, {}) for name in FAMILIES), *(("plain", each) for each in OPTIONS)]:
        model = tiny.save(tiny.model(**SHAPES[name]), root / str(len(found)), torch.float32)
        found.append(
            (model, adapter := save_adapter(model, f"{model}-adapter", **options), peft_logits(model, adapter, TOKENS))
        )
    packed, plain = save_quantized(tiny.model(**WHOLE_GROUPS), root / "gptq", "gptq", reordered=True)
    return [*found, (packed, adapter := save_adapter(plain, root / "qlora"), peft_logits(plain, adapter, TOKENS))]


@pytest.mark.parametrize("kernels", [lambda: NativeKernels(2), lambda: ReferenceKernels(torch.device("cpu"))])
def test_every_family_and_option_gives_pefts_logits(cases, kernels):
    for model, adapter, theirs in cases:
        assert (theirs - expected(model)).abs().max() > 0.1
        ours = adapted_logits(decoder_of(model, kernels()), adapter)
        torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0, msg=lambda text, a=adapter: f"{a}: {text}")


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3])
def test_ranks_give_pefts_logits_however_the_prompt_is_chunked(cases, tmp_path, size):
    files = [factors_file(adapter, decoder_of(model).adapters.shapes) for model, adapter, _ in cases]
    found = ranks.run_ranks(tmp_path, [plan_for(model, size) for model, _, _ in cases], TOKENS, files)
    for (_, _, theirs), (whole, *others) in zip(cases, found, strict=True):
        torch.testing.assert_close(whole, theirs, atol=1e-3, rtol=0)
        assert all(torch.equal(whole, other) for other in others)


@pytest.mark.slow
def test_a_real_model_in_sixteen_bits_gives_pefts_logits(tmp_path):
    theirs = peft_logits(SMALL, adapter := save_adapter(SMALL, tmp_path, size=0.04, r=16), TOKENS)
    assert (theirs - expected(SMALL)).abs().max() > 2
    torch.testing.assert_close(adapted_logits(decoder_of(SMALL), adapter), theirs, atol=0.1, rtol=0)


def test_a_number_that_is_used_again_keeps_nothing_of_its_last_adapter(cases):
    (model, narrow, theirs), (_, wide, _) = cases[len(FAMILIES) :][:2]
    adapted_logits(decoder := decoder_of(model), wide)
    torch.testing.assert_close(adapted_logits(decoder, narrow), theirs, atol=1e-3, rtol=0)
    decoder.adapters.load_only({})
    assert torch.equal(ranks.logits_of(decoder, TOKENS, 16, adapter=2), ranks.logits_of(decoder, TOKENS, 16))


def edit_factors(folder, change):
    change(tensors := {name: each.clone() for name, each in load_file(folder / "adapter_model.safetensors").items()})
    save_file(tensors, folder / "adapter_model.safetensors")


def configured(**changes):
    return lambda folder: tiny.edit_json(folder / "adapter_config.json", **changes)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (configured(use_dora=True), "trained with use_dora.*merge_and_unload"),
        (configured(modules_to_save=["lm_head"]), "trained with modules_to_save"),
        (configured(alora_invocation_tokens=[5]), "trained with alora_invocation_tokens"),
        (configured(peft_type="IA3"), "of type 'IA3'"),
        (configured(init_lora_weights="pissa_niter_4"), "path_initial_model_for_weight_conversion"),
        (configured(r=7), r"needs \{'A': \[7, "),
        (configured(lora_alpha="12"), "no number as its lora_alpha"),
        (configured(rank_pattern={"(": 3}), "Cannot read rank_pattern"),
        (lambda folder: edit_factors(folder, dict.popitem), r"has the factors \{'[AB]': \[\d+, \d+\]\} in"),
        (lambda folder: edit_factors(folder, dict.clear), "has no tensors"),
        (lambda folder: edit_factors(folder, lambda t: t[min(t)][0].fill_(math.nan)), "not finite"),
        (
            lambda folder: edit_factors(folder, lambda t: t.update({"lm_head.lora_A.weight": torch.ones(6, 72)})),
            "holds 'lm_head.lora_A.weight'.*must be merged",
        ),
        (lambda folder: (folder / "adapter_model.safetensors").write_text("version https://git-lfs"), "Cannot read"),
        (lambda folder: (folder / "adapter_model.safetensors").unlink(), "has no adapter_model.safetensors"),
        (lambda folder: (folder / "adapter_config.json").write_text("{"), "Cannot read"),
        (shutil.rmtree, "is no folder with adapter_config.json"),
    ],
)
def test_an_adapter_that_would_give_other_logits_than_pefts_is_refused(cases, tmp_path, damage, message):
    model, adapter, _ = cases[0]
    damage(folder := Path(shutil.copytree(adapter, tmp_path / "adapter")))
    with pytest.raises(ModelError, match=message):
        PeftAdapter(str(folder)).factors(decoder_of(model).adapters.shapes, "the model")


def test_an_adapter_of_another_model_is_refused(cases):
    with pytest.raises(ModelError, match=r"needs \{'A': \[6, 72\], 'B': \[72, 6\]\}|needs \{'A': \[6, 101\]"):
        PeftAdapter(cases[-1][1]).factors(decoder_of(cases[0][0]).adapters.shapes, "the model")


def test_a_pickled_adapter_with_a_config_from_windows_is_the_same(cases, tmp_path):
    model, adapter, _ = cases[0]
    torch.save(load_file(f"{adapter}/adapter_model.safetensors"), tmp_path / "adapter_model.bin")
    config = json.dumps(json.loads(Path(adapter, "adapter_config.json").read_text()), indent=1)
    (tmp_path / "adapter_config.json").write_text(config, encoding="utf-16", newline="\r\n")
    assert torch.equal(*(adapted_logits(decoder_of(model), str(each)) for each in (adapter, tmp_path)))
