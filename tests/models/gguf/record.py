"""Has llama.cpp's converter and quantiser make a tiny Q8_0 file of each family, and saves transformers' logits for it.

Usage: RAYSPEC_TEST_LLAMA_CPP=CHECKOUT python -m tests.models.gguf.record

The random weights are first rounded to values that Q8_0 can hold, so a file has exactly transformers' weights.
"""

import tempfile
from pathlib import Path

import gguf
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from tests.support import llama_cpp, tiny
from tests.support.families import SHAPES
from tests.support.gguf_files import KEPT_ROWS, RECORDED, TOKENS
from tests.support.mtp import add_mtp_head

_SMALL = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
_NO_HEAD_DIM = {"head_dim": 8}  # These families take the size of a head from the hidden size.
_TIED = {"tie_word_embeddings": True}
_EXPERTS = {"moe_intermediate_size": 32}
_GEMMA4 = _TIED | _EXPERTS | {"global_head_dim": 32}
_DELTA_NET = {"linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 32}
_LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.5], "long_factor": [3.0] * 3}

# Each entry has a shape, with the changes that GGUF needs: rows of whole blocks, and what llama.cpp takes for granted.
MODELS = {
    "llama3": ("llama3_rope", {}),
    "llama-biased-yarn": ("yarn_rope", {"attention_bias": True} | _TIED),
    "mistral": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {"use_sliding_window": False}),
    "qwen3": ("qwen3", {}),
    "qwen3_moe": ("qwen3_moe", _EXPERTS),
    "granite3": ("granite3", _NO_HEAD_DIM),
    "granite4": (
        "granite4",
        _NO_HEAD_DIM
        | {"shared_intermediate_size": 64, "mamba_n_heads": 4, "mamba_d_head": 16, "num_experts_per_tok": 0},
    ),
    "smollm3": ("smollm3", {"num_hidden_layers": 4, "no_rope_layers": [1, 1, 1, 0]}),
    "phi3": ("phi3", _NO_HEAD_DIM | {"sliding_window": 9}),
    "phi4_mini": (
        "phi4_mini",
        _NO_HEAD_DIM | {"rope_parameters": _LONG_ROPE | {"partial_rotary_factor": 0.75}},
    ),
    "gemma2": ("gemma2", _TIED | {"query_pre_attn_scalar": 16}),
    "gemma3": ("gemma3", _TIED | {"query_pre_attn_scalar": 16, "num_hidden_layers": 6, "layer_types": None}),
    "gemma4_edge": ("gemma4_edge", _GEMMA4 | {"hidden_size_per_layer_input": 32}),
    "gemma4_moe": ("gemma4_moe", _GEMMA4),
    "gpt_oss": ("gpt_oss", {"swiglu_limit": 7.0}),
    "qwen3_5": ("qwen3_5", _DELTA_NET),
    "qwen3_5_moe": ("qwen3_5_moe", _DELTA_NET | _EXPERTS | {"shared_expert_intermediate_size": 32}),
}


def _round_to_q8_0(model):
    for name, parameter in model.named_parameters():
        is_transposed = model.config.model_type == "gpt_oss" and name.endswith("_proj")
        matrix = parameter.data.transpose(1, 2) if is_transposed else parameter.data
        if matrix.dim() > 1 and matrix.shape[-1] % 32 == 0:
            q8_0 = gguf.GGMLQuantizationType.Q8_0
            matrix.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(matrix.numpy(), q8_0), q8_0)))


@torch.no_grad()
def record(name, scratch):
    shape, changes = MODELS[name]
    model = tiny.model(**SHAPES[shape] | _SMALL | changes)
    _round_to_q8_0(model)
    folder = tiny.save(model, scratch / name, torch.float32)
    oracle = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    logits = oracle(torch.tensor([TOKENS])).logits[0, -KEPT_ROWS:].clone()

    options = ["--outtype", "f32", "--model-name", name]
    if name == "granite4":
        tiny.edit_json(f"{folder}/config.json", layer_types=["attention"] * 2)  # The published configs have this word.
    elif name == "qwen3_5":
        add_mtp_head(folder, oracle)
    elif name == "qwen3_5_moe":
        options.append("--no-mtp")
    converted = llama_cpp.convert(folder, scratch / f"{name}.gguf", *options, is_tiny=True)
    llama_cpp.quantize(converted, RECORDED / f"{name}.gguf", "Q8_0")
    return logits


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        save_file({name: record(name, Path(scratch)) for name in MODELS}, RECORDED / "logits.safetensors")
