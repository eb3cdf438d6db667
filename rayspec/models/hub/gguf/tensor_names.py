"""Translates the names of GGUF tensors into those of transformers.

A key is either a whole name, or a module's name, which then keeps its suffix ".weight" or ".bias". The names of a
layer's tensors are given without the layer's prefix. In the name of an expert's matrix, {} stands for its number.
"""

import re

from rayspec.models.specs.tensor_names import EMBEDDING, LM_HEAD, MTP_PREFIX

# These tensors are a part of the config.
CONFIG_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
# An expert's gate_proj and then its up_proj, in one matrix, has this name.
FUSED_EXPERT_MATRIX = "gate_up_proj"

_LAYER_TENSOR = re.compile(r"blk\.(?P<layer>[0-9]{1,6})\.(?P<name>.+)")

_MODEL_NAMES = {
    "token_embd": EMBEDDING,
    "output": LM_HEAD,
    "output_norm": "model.norm",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
# An MTP head is stored as one more layer, with these further tensors.
_MTP_NAMES = {
    "nextn.eh_proj": "mtp.fc",
    "nextn.enorm": "mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "nextn.shared_head_norm": "mtp.norm",
}


def _expert_names(module: str) -> dict[str, str]:
    return {
        "ffn_gate_exps": f"{module}.{{}}.gate_proj",
        "ffn_up_exps": f"{module}.{{}}.up_proj",
        "ffn_gate_up_exps": f"{module}.{{}}.{FUSED_EXPERT_MATRIX}",
        "ffn_down_exps": f"{module}.{{}}.down_proj",
    }


_LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    **_expert_names("mlp.experts"),
}
_GEMMA_NAMES = {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_GEMMA4_NAMES = {
    **_GEMMA_NAMES,
    **_expert_names("experts"),
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "layer_output_scale.weight": "layer_scalar",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_QWEN35_NAMES = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
}
# These are the names in which an architecture differs from `_LAYER_NAMES`.
_OWN_LAYER_NAMES = {
    "phi3": {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    "gemma2": _GEMMA_NAMES,
    "gemma3": _GEMMA_NAMES,
    "gemma4": _GEMMA4_NAMES,
    "gpt-oss": {"ffn_gate_inp": "mlp.router", "attn_sinks.weight": "self_attn.sinks"},
    "qwen35": _QWEN35_NAMES,
    "qwen35moe": _QWEN35_NAMES,
}


def transformers_name(name: str, architecture: str, num_layers: int) -> str | None:
    """Return transformers' name for a tensor, or None if no family has such a tensor."""
    match = _LAYER_TENSOR.fullmatch(name)
    if match is None:
        return _look_up(name, _MODEL_NAMES)

    layer = int(match["layer"])
    prefix = f"model.layers.{layer}"
    if layer >= num_layers:
        prefix = f"{MTP_PREFIX}layers.{layer - num_layers}"

    name_in_layer = _look_up(match["name"], _LAYER_NAMES | _OWN_LAYER_NAMES.get(architecture, {}))
    if name_in_layer is None:
        return _look_up(match["name"], _MTP_NAMES)
    return f"{prefix}.{name_in_layer}"


def _look_up(name: str, names: dict[str, str]) -> str | None:
    module, _, suffix = name.rpartition(".")
    if module in names and suffix in ("weight", "bias"):
        return f"{names[module]}.{suffix}"
    return names.get(name)
