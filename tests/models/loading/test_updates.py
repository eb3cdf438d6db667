"""New weights against a model that is loaded from them afresh."""

import copy
import dataclasses
import math
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from rayspec import ModelError
from rayspec.kernels.cpu.native import NativeKernels
from rayspec.models.loading.build import load_decoder, manifest_of
from rayspec.models.loading.updates import Update
from tests.models.hub.test_folders import add_leftovers
from tests.models.test_decoder import TOKENS, WHOLE_GROUPS, edit_config, edit_tensors, logits, plan_for
from tests.support import ranks, tiny
from tests.support.families import SHAPES
from tests.support.mtp import WithMtp
from tests.support.packing import save_mixed, save_quantized


def updated(model, source, scratch, uses_mtp=False):
    """The logits after an update, and whether that was whole."""
    plan = plan_for(model)
    update = Update(plan.spec, manifest_of(plan.spec), uses_mtp)
    files = tuple(map(str, update.files(source, scratch)))
    plan = dataclasses.replace(plan, spec=dataclasses.replace(plan.spec, updates=files, superseded=update.is_whole))
    return ranks.logits_of(load_decoder(plan, NativeKernels(2), 8), TOKENS, 16), update.is_whole


def pair(folder, name="plain"):
    """The folders of a model and of its next version, and that one in memory."""
    old, new = (tiny.model(seed, **SHAPES[name]) for seed in (0, 1))
    return tiny.save(old, folder / "old", torch.float32), tiny.save(new, folder / "new", torch.float32), new


@pytest.mark.parametrize("name", ["tied", "qwen3_moe", "granite4", "gemma4_edge", "gpt_oss", "qwen3_5_moe"])
def test_a_folder_and_a_trainers_own_tensors_give_the_logits_of_a_fresh_start(tmp_path, name):
    old, folder, new = pair(tmp_path, name)
    wanted = logits(folder)
    for source in (
        folder,
        Path(folder),
        new.state_dict(),
        ((f"module._orig_mod.{k}", v) for k, v in new.state_dict().items()),
    ):
        found, whole = updated(old, source, tmp_path)
        assert torch.equal(found, wanted) and whole


@pytest.mark.parametrize("prefix", ["_orig_mod.module.", "module._fsdp_wrapped_module."])
def test_wrappers_may_come_in_any_order(tmp_path, prefix):
    old, folder, new = pair(tmp_path)
    wrapped = {prefix + k.replace(".mlp.", "._checkpoint_wrapped_module.mlp."): v for k, v in new.state_dict().items()}
    wanted = logits(folder)
    save_file(wrapped, f"{folder}/model.safetensors")
    for source in wrapped, folder:
        assert torch.equal(updated(old, source, tmp_path)[0], wanted)


@pytest.mark.parametrize("shape", [(4, 40, 72), (6, 40, 72), (40,)])
def test_a_stack_must_have_exactly_the_models_experts(tmp_path, shape):
    old, _, _ = pair(tmp_path, "qwen3_moe")
    with pytest.raises(ModelError, match="has 5 experts"):
        updated(old, {"model.layers.0.mlp.experts.gate_up_proj": torch.ones(shape)}, tmp_path)


@pytest.mark.parametrize(("numbers", "message"), [((1, 2, 3, 4, 5), "has 5 experts"), ((0, 0, 1, 2, 3, 4), "twice")])
def test_experts_that_are_to_be_stacked_must_each_come_once(tmp_path, numbers, message):
    old, _, new = pair(tmp_path, "qwen3_moe")
    save_file(new.state_dict(), f"{old}/model.safetensors")
    experts = [(f"model.layers.0.mlp.experts.{n}.down_proj.weight", torch.ones(72, 20)) for n in numbers]
    with pytest.raises(ModelError, match=message):
        updated(old, experts, tmp_path)


def test_values_must_be_finite_in_the_models_own_dtype(tmp_path):
    old = tiny.save(tiny.model(), tmp_path / "old", torch.float16)
    with pytest.raises(ModelError, match="not finite in float16"):
        updated(old, {"model.embed_tokens.weight": torch.full((331, 72), 1e5)}, tmp_path)


@pytest.mark.parametrize("nan", [0x7F, 0xFF])
def test_fp8_weights_must_be_finite(tmp_path, nan):
    old = save_mixed(tiny.model(), tmp_path / "old", {"o_proj": ("fp8", (1, 0))})
    name = "model.layers.0.self_attn.o_proj.weight"
    weight = load_file(f"{old}/model.safetensors")[name].clone()
    assert torch.equal(updated(old, {name: weight}, tmp_path)[0], logits(old))
    weight.view(torch.uint8)[3, 5] = nan
    with pytest.raises(ModelError, match="not finite"):
        updated(old, {name: weight}, tmp_path)


def test_experts_are_stacked_for_a_checkpoint_that_holds_them_so(tmp_path):
    old, folder, _ = pair(tmp_path, "qwen3_moe")
    save_file(tiny.model(**SHAPES["qwen3_moe"]).state_dict(), f"{old}/model.safetensors")
    assert torch.equal(updated(old, folder, tmp_path)[0], logits(folder))
    some = {name: each for name, each in load_file(f"{folder}/model.safetensors").items() if ".experts.1." in name}
    with pytest.raises(ModelError, match="the update has only some"):
        updated(old, some, tmp_path)


@pytest.mark.parametrize("stores_both", [False, True])
def test_tensors_that_are_left_out_keep_their_values_and_a_tied_head_follows_its_embedding(tmp_path, stores_both):
    old, _, new = pair(tmp_path, "tied")
    if stores_both:
        edit_tensors(Path(old), lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"].clone()}))
    some = {name: each for name, each in new.named_parameters() if "embed" in name or "1.mlp" in name}
    (mixed := AutoModelForCausalLM.from_pretrained(old)).load_state_dict(some, strict=False)
    found, whole = updated(old, some, tmp_path)
    assert torch.equal(found, logits(tiny.save(mixed, tmp_path / "mixed", torch.float32))) and not whole


def test_a_generator_may_use_one_buffer_for_all_its_tensors(tmp_path):
    old, folder, new = pair(tmp_path)
    buffer = torch.empty(1 << 16)
    reused = ((k, buffer[: v.numel()].view(v.shape).copy_(v)) for k, v in new.state_dict().items())
    assert torch.equal(updated(old, reused, tmp_path)[0], logits(folder))


def test_a_text_model_updates_a_multimodal_one_and_leaves_its_mtp_head(tmp_path):
    old = WithMtp(tmp_path / "old").folder
    new = tiny.save(tiny.model(1, **SHAPES["qwen3_5"]), tmp_path / "new", torch.float32)
    for uses_mtp in False, True:
        found, whole = updated(old, new, tmp_path, uses_mtp)
        assert torch.equal(found, logits(new)) and whole != uses_mtp


def test_a_quantised_model_takes_only_its_own_format(tmp_path):
    (old, _), (new, plain) = (save_quantized(tiny.model(n, **WHOLE_GROUPS), tmp_path / str(n), "awq") for n in (0, 1))
    assert torch.equal(updated(old, new, tmp_path)[0], logits(new))
    with pytest.raises(ModelError, match=r"differs from that of .* in quantization"):
        updated(old, plain, tmp_path)


@pytest.mark.parametrize("holders", [["old"], ["new"], ["old", "new"]])
def test_tensors_that_a_start_ignores_are_neither_needed_nor_refused(tmp_path, holders):
    old, folder, _ = pair(tmp_path)
    wanted = logits(folder)
    for name in holders:
        add_leftovers(tmp_path / name)
    found, whole = updated(old, folder, tmp_path)
    assert torch.equal(found, wanted)
    assert whole


def test_a_peft_model_is_refused_with_advice_that_works(tmp_path):
    old, _, new = pair(tmp_path)
    trained = get_peft_model(new, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    sources = (
        trained.named_parameters(),
        trained.get_base_model().state_dict(),
        get_peft_model_state_dict(trained),
        {f"module.{name}": tensor for name, tensor in trained.state_dict().items()},
    )
    for source in sources:
        with pytest.raises(ModelError, match=r"PEFT.*add_lora.*copy.deepcopy\(model\).merge_and_unload\(\)"):
            updated(old, source, tmp_path)
    found, _ = updated(old, copy.deepcopy(trained).merge_and_unload().state_dict(), tmp_path)
    torch.testing.assert_close(found, trained(torch.tensor([TOKENS])).logits[0].detach(), atol=1e-3, rtol=0)


NORM = "model.norm.weight"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({NORM: torch.ones(71)}, r"model.norm.weight has the shape \[71\] in the update, and \[72\] in"),
        ({NORM: torch.ones(72).int()}, "is int32 in the update, and float32 in"),
        ({NORM: torch.ones(72).index_fill_(0, torch.tensor(70), math.nan).bfloat16()}, "not finite"),
        ({NORM: torch.full((72,), -math.inf)}, "not finite"),
        ({"model.norm.weights": torch.ones(72)}, "no tensor 'model.norm.weights'. Did you mean model.norm.weight"),
        ([(NORM, torch.ones(72))] * 2, "twice"),
        ({NORM: torch.ones(72, device="meta")}, "no named tensor with values"),
        ([torch.ones(72)], "no named tensor"),
        ({"model.embed_tokens.weight": torch.ones(331, 72), "lm_head.weight": torch.zeros(331, 72)}, "ties them"),
        (iter(()), "has no tensors"),
        (None, "Cannot read weights from a NoneType"),
        (lambda folder: edit_tensors(folder, lambda t: t.pop(NORM)), "lacks 1 tensors, such as model.norm.weight"),
        (lambda folder: edit_tensors(folder, lambda t: t.update({NORM: torch.ones(3)})), r"has the shape \[3\]"),
        (lambda folder: edit_config(folder, rms_norm_eps=0.1), "in norm_epsilon. An update changes only the weights"),
        (lambda folder: edit_config(folder, rope_parameters={"rope_theta": 5}), "their RoPE"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"\0" * 99), "Cannot read"),
        (lambda folder: (folder / "config.json").rename(folder / "adapter_config.json"), "Load it with add_lora"),
        (lambda folder: folder.rename(folder.with_name("gone")), "is not a folder"),
    ],
)
def test_wrong_weights_are_refused_with_their_cause(tmp_path, source, message):
    old, folder, _ = pair(tmp_path, "tied")
    if callable(source):
        source(Path(folder))
        source = folder
    with pytest.raises(ModelError, match=message):
        updated(old, source, tmp_path)
