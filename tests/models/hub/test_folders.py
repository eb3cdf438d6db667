"""A model's folder is read as transformers reads it."""

import json
from pathlib import Path

import pytest
import sentencepiece
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from rayspec import ModelError
from rayspec.kernels.cpu.native import NativeKernels
from rayspec.kernels.reference import ReferenceKernels
from rayspec.models.loading.build import load_decoder
from rayspec.models.loading.description import describe
from tests.models.test_decoder import TOKENS, WHOLE_GROUPS, edit_tensors, expected, logits, plan_for
from tests.support import ranks, tiny
from tests.support.families import SHAPES
from tests.support.packing import save_scaled
from tests.support.rig import Rig

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


@pytest.mark.parametrize("stored", ["a head that differs", "an equal head", "only a head"])
def test_the_checkpoint_outranks_the_flag_for_tied_embeddings(tmp_path, stored):
    model = tiny.save(tiny.model(tie_word_embeddings=True), tmp_path, torch.float32)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors[HEAD] = tensors.pop(EMBEDDING) if stored == "only a head" else tensors[EMBEDDING].clone()
    if stored == "a head that differs":
        tensors[HEAD][[7, 300]] = tensors[HEAD][[300, 7]]
    save_file({name: each.clone() for name, each in tensors.items()}, tmp_path / "new", {"format": "pt"})
    (tmp_path / "new").replace(tmp_path / "model.safetensors")
    torch.testing.assert_close(logits(model), expected(model), atol=1e-3, rtol=0)
    weights = load_decoder(plan_for(model), NativeKernels(1), 1).weights
    assert (weights.lm_head is weights.embed_tokens) == (stored != "a head that differs")


@pytest.mark.parametrize("generation", [{"eos_token_id": 2}, {"eos_token_id": [2, 5]}, {"top_k": 3}, None])
def test_the_generation_config_outranks_the_config(tmp_path, generation):
    model = tiny.save(tiny.model(eos_token_id=28), tmp_path)
    path = tmp_path / "generation_config.json"
    path.write_text(json.dumps(generation | {"do_sample": True})) if generation else path.unlink()
    ends = AutoModelForCausalLM.from_pretrained(model).generation_config.eos_token_id or []
    assert list(describe(model).end_tokens) == (ends if isinstance(ends, list) else [ends])
    assert (28 in describe(model).end_tokens) == (generation is None)


@pytest.mark.parametrize(
    ("rope", "stated", "context"),
    [
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}, 64, 256),
        ({"rope_type": "yarn", "factor": 4.0}, 64, 256),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}, 256, 256),
        ({"rope_type": "linear", "factor": 2.0}, 64, 128),
    ],
)
def test_rope_scaling_stretches_the_context(tmp_path, rope, stated, context):
    built = tiny.model(max_position_embeddings=stated, rope_parameters=rope)
    model = tiny.save(built, tmp_path, torch.float32)
    tokens = list(range(100))
    assert describe(model).spec.max_positions == context
    found = ranks.logits_of(load_decoder(plan_for(model), NativeKernels(1), 8), tokens, 100)
    torch.testing.assert_close(found, built(torch.tensor([tokens])).logits[0].detach(), atol=1e-3, rtol=0)


def test_a_folder_whose_only_tokenizer_file_is_sentencepieces(tmp_path):
    model = tiny.save_with_sentencepiece(tmp_path)
    oracle = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    assert describe(model).source.load_tokenizer().encode("Hello world", add_special_tokens=False) == oracle.encode(
        "Hello world"
    )
    assert len(Rig(model).one("Hello world", max_tokens=3, ignore_eos=True).token_ids) == 3


@pytest.mark.parametrize(
    ("file", "given", "message"),
    [
        ("adapter_config.json", "", "PEFT adapter.*--set lora"),
        *(("model.gguf", e, "no GGUF file") for e in ("", "model.gguf")),
    ],
)
def test_other_kinds_of_checkpoint_are_named(tmp_path, file, given, message):
    (tmp_path / file).write_text("{}")
    with pytest.raises(ModelError, match=message):
        describe(str(tmp_path / given))


def test_a_folder_has_no_revision(models):
    with pytest.raises(ModelError, match="Remove the revision"):
        describe(models.target, revision="main")


def test_the_fallbacks_memory_counts_every_expert(tmp_path):
    model = tiny.save(
        tiny.model(family="mixtral", intermediate_size=96, num_local_experts=16, num_experts_per_tok=2), tmp_path
    )
    tensors = load_file(tmp_path / "model.safetensors")
    plan = plan_for(model)
    shape = plan.spec.fallback_shape
    counted = shape.linear_parameters + shape.expert_parameters + shape.other_parameters
    assert counted == sum(each.numel() for each in tensors.values())
    stored = sum(each.nbytes for each in tensors.values())
    assert stored < plan.weight_bytes() < 1.2 * stored
    unpacked = sum(each.numel() for each in load_decoder(plan, NativeKernels(1), 2)._model.parameters())
    assert unpacked == shape.other_parameters


# What published checkpoints hold besides their weights.
LEFTOVERS = {
    "model.layers.0.self_attn.rotary_emb.cos_cached": (512, 24),
    "model.layers.0.self_attn.rotary_emb.sin_cached": (512, 24),
    "model.rotary_emb.original_inv_freq": (12,),
    "model.position_ids": (1, 512),
    "model.layers.0.self_attn.kv_scale": (),
    "model.layers.0.self_attn.q_scale": (),
    "model.layers.0.self_attn.prob_scale": (),
    "model.layers.0.self_attn.k_zero_point": (),
    "model.layers.1.self_attn.k_proj.output_scale": (1,),
    "model.layers.1.mlp.down_proj.input_global_scale": (1,),
    "model.layers.1.mlp.down_proj._extra_state": (8,),
    "v_head.summary.weight": (1, 72),
    "medusa_head.0.0.linear.weight": (72, 72),
}


def add_leftovers(folder):
    leftovers = {name: torch.full(shape, 3.0) for name, shape in LEFTOVERS.items()}
    edit_tensors(Path(folder), lambda tensors: tensors.update(leftovers))


@pytest.mark.parametrize("shape", ["plain", "qwen3_moe", "fp8", "through transformers"])
def test_tensors_that_transformers_ignores_are_ignored(tmp_path, shape):
    if shape == "fp8":
        model, plain = save_scaled(tiny.model(**WHOLE_GROUPS), tmp_path, "fp8_block")
    elif shape == "through transformers":
        model = plain = tiny.save(tiny.model(hidden_act="gelu"), tmp_path, torch.float32)
    else:
        model = plain = tiny.save(tiny.model(**SHAPES[shape]), tmp_path, torch.float32)
    for folder in {model, plain}:
        add_leftovers(folder)
    _, report = AutoModelForCausalLM.from_pretrained(plain, output_loading_info=True)
    assert "model.layers.0.self_attn.kv_scale" in report["unexpected_keys"]
    torch.testing.assert_close(logits(model), expected(model), atol=1e-3, rtol=0)


@pytest.mark.parametrize("kernels", [lambda: NativeKernels(1), lambda: ReferenceKernels(torch.device("cpu"))])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [{}, {"hidden_act": "gelu"}], ids=["native", "through transformers"])
def test_a_loaded_model_keeps_its_weights_when_their_file_is_written_over(tmp_path, shape, dtype, kernels):
    old, new = (tiny.save(tiny.model(seed, **shape), tmp_path / str(seed), dtype) for seed in (0, 1))
    decoder = load_decoder(plan_for(old), kernels(), 8)
    before = ranks.logits_of(decoder, TOKENS, 16)
    with open(f"{old}/model.safetensors", "r+b") as file:
        file.write(Path(new, "model.safetensors").read_bytes())
    assert torch.equal(ranks.logits_of(decoder, TOKENS, 16), before)


def test_a_model_that_runs_through_transformers_refuses_a_layer_that_its_config_lacks(tmp_path):
    model = tiny.save(tiny.model(hidden_act="gelu"), tmp_path)
    tiny.edit_json(tmp_path / "config.json", num_hidden_layers=1)
    with pytest.raises(ModelError, match=r"has the unused tensor model\.layers\.1"):
        logits(model)
