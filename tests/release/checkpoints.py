"""Tiny checkpoints of each family and weight format, and adapters for them.

Their weights, configs and tokenizer do not depend on the machine or on the libraries, so neither do their fingerprints.
"""

import json
import shutil
from pathlib import Path

import torch

from tests.release.recording import CONFIGS, RECORDED, read_table
from tests.release.weights import replace_weights
from tests.support import gguf_files, tiny
from tests.support.adapters import save_adapter
from tests.support.families import SHAPES
from tests.support.packing import save_mxfp4, save_quantized, save_scaled
from tests.support.rig import SMALL

_ORIGINAL = {"original_max_position_embeddings": 128, "factor": 4.0}
_LLAMA3 = _ORIGINAL | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 5e5}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 20, "norm_topk_prob": True}
_WHOLE_GROUPS = {"hidden_size": 96, "intermediate_size": 160, "num_attention_heads": 6, "head_dim": 16}
_NARROW = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}

NEWER_FAMILIES = [
    *("granite3", "granite4", "smollm3", "phi3", "phi4_mini", "gemma2", "gemma3"),
    *("gemma4_edge", "gemma4_moe", "gemma4_unified", "gpt_oss", "qwen3_5", "qwen3_5_moe"),
]
SCALED_FORMATS = [
    *("fp8_block", "fp8_tensor", "fp8_channel", "fp8_tiles", "int8_channel", "int8_packed"),
    *("int4_packed", "int4_asymmetric", "int4_reordered"),
]
_UNQUANTISED = {name: (torch.bfloat16, SHAPES[name]) for name in NEWER_FAMILIES} | {
    "llama": (torch.bfloat16, {"rope_parameters": _LLAMA3, "tie_word_embeddings": True}),
    "mistral": (torch.float16, {"family": "mistral", "sliding_window": 9}),
    "qwen2": (torch.float32, {"family": "qwen2", "rope_parameters": _ORIGINAL | {"rope_type": "yarn"}}),
    "qwen3": (torch.bfloat16, {"family": "qwen3"}),
    "qwen3_moe": (torch.bfloat16, _EXPERTS | {"family": "qwen3_moe"}),
    # The original context of this LongRoPE must hold the long prompt.
    "phi4_mini": (torch.bfloat16, SHAPES["phi4_mini"] | {"original_max_position_embeddings": 320}),
    # The target of the stored files is narrow, so that the heads that are trained for it are small.
    "narrow": (torch.bfloat16, _NARROW | {"head_dim": 8, "num_hidden_layers": 4}),
}
TINY_MODELS = [*_UNQUANTISED, "awq", "gptq", "gptq_v2", *SCALED_FORMATS, "mxfp4"]


def checkpoint(name, folder):
    """Return SmolLM2's hub name or a GGUF file's path, or write one of `TINY_MODELS` and return its folder."""
    if name == "smollm2":
        return SMALL
    if name.endswith(".gguf"):
        return gguf_files.recorded(name.removesuffix(".gguf"))
    saved = Path(save_random_checkpoint(name, folder))
    replace_weights(saved / "model.safetensors")
    (saved / "config.json").write_text(json.dumps(read_table(CONFIGS)[name]))
    shutil.copy(RECORDED / "tokenizer.json", saved)
    return str(saved)


def save_random_checkpoint(name, folder):
    """Write a model in its real layout, with the weights and the config that the installed libraries give it."""
    if name in _UNQUANTISED:
        dtype, shape = _UNQUANTISED[name]
        return tiny.save(tiny.model(**shape), folder, dtype)
    if name == "mxfp4":
        packed, _ = save_mxfp4(tiny.model(**SHAPES["gpt_oss"] | _WHOLE_GROUPS), folder)
    elif name in SCALED_FORMATS:
        packed, _ = save_scaled(tiny.model(**_WHOLE_GROUPS), folder, name)
    else:
        packed, _ = save_quantized(tiny.model(**_WHOLE_GROUPS), folder, name, reordered=name == "gptq")
    return packed


def adapter_for(model, folder):
    """Write a LoRA adapter of every linear layer but the head. One layer has a rank and a scale of its own."""
    save_adapter(model, folder, use_rslora=True, rank_pattern={"v_proj": 19}, alpha_pattern={"v_proj": 5})
    replace_weights(Path(folder) / "adapter_model.safetensors")
    return str(folder)
