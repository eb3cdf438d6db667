"""Tiny EAGLE-3 heads in each published layout, and a plain implementation of one."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.nn import functional

H = 72
HEADS = 4
KV = 2
SIZE = 18
INNER = 50
VOCABULARY = 331
TARGET = {"num_hidden_layers": 8}
LAYER = {
    "model_type": "llama",
    "hidden_size": H,
    "intermediate_size": INNER,
    "num_hidden_layers": 1,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV,
    "vocab_size": VOCABULARY,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 16,
}
SPECFORGE = LAYER | {"architectures": ["LlamaForCausalLMEagle3"], "head_dim": SIZE, "rope_theta": 5e5}
SPECULATORS = {"speculators_model_type": "eagle3", "transformer_layer_config": LAYER}
# Each config, and what its makers mean by it.
LAYOUTS = {
    "safeailab": (LAYER | {"architectures": ["LlamaForCausalLM"]}, {"pickled": True}),
    "specforge": (
        SPECFORGE | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 6]}},
        {"theta": 5e5, "taps": [1, 3, 7]},
    ),
    "specforge_norms": (
        SPECFORGE | {"fc_norm": True, "norm_output": False},
        {"theta": 5e5, "each": True},
    ),
    "flat_norms": (
        SPECFORGE | {"norm_output": True, "norm_before_fc": True, "norm_before_residual": True},
        {"theta": 5e5, "normed_state": True, "all": True, "normed_residual": True},
    ),
    "speculators": (
        SPECULATORS
        | {"eagle_aux_hidden_state_layer_ids": [1, 3, 7], "norm_before_residual": True, "norm_before_fc": True},
        {"prefix": "layers.0", "taps": [1, 3, 7], "normed_residual": True, "all": True, "embedding": True},
    ),
    "speculators_qwen3": (
        SPECULATORS
        | {
            "transformer_layer_config": LAYER | {"model_type": "qwen3", "head_dim": SIZE},
            "norm_output": True,
            "fc_norm": True,
        },
        {"prefix": "layers.0", "qk": True, "normed_state": True, "each": True},
    ),
}


def save_head(folder, layout):
    config, meaning = LAYOUTS[layout]
    folder = Path(folder)
    prefix = meaning.get("prefix", "midlayer")
    ids = torch.randperm(VOCABULARY)[:200].sort().values
    matrices = {
        "q_proj": (HEADS * SIZE, 2 * H),
        "k_proj": (KV * SIZE, 2 * H),
        "v_proj": (KV * SIZE, 2 * H),
        "o_proj": (H, HEADS * SIZE),
    }
    shapes = {f"{prefix}.self_attn.{name}": shape for name, shape in matrices.items()}
    shapes |= {
        f"{prefix}.mlp.gate_proj": (INNER, H),
        f"{prefix}.mlp.up_proj": (INNER, H),
        f"{prefix}.mlp.down_proj": (H, INNER),
    }
    shapes |= {f"{prefix}.{name}": (H,) for name in ("hidden_norm", "input_layernorm", "post_attention_layernorm")}
    shapes |= {"fc": (H, 3 * H), "norm": (H,), "lm_head": (200, H)}
    optional = {
        "qk": {f"{prefix}.self_attn.{name}_norm": (SIZE,) for name in "qk"},
        "each": {f"fc_norm.{n}": (H,) for n in range(3)},
        "all": {"input_norm": (3 * H,)},
        "embedding": {"embed_tokens": (VOCABULARY, H)},
    }
    shapes |= {name: shape for key, more in optional.items() if meaning.get(key) for name, shape in more.items()}
    weights = {
        f"{name}.weight": torch.randn(s) * (0.3 if len(s) == 1 else s[1] ** -0.5) + (len(s) == 1)
        for name, s in shapes.items()
    }
    weights |= {"d2t": ids - torch.arange(200), "t2d": torch.isin(torch.arange(VOCABULARY), ids)}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config | {"draft_vocab_size": 200}))
    torch.save(weights, folder / "pytorch_model.bin") if meaning.get("pickled") else save_file(
        weights, folder / "model.safetensors"
    )
    return weights


@torch.no_grad()
def plain_logits(target, weights, meaning, tokens, drafts):
    """The logits, over the target's ids, for the token after `tokens` and after each of the drafts."""
    prefix = meaning.get("prefix", "midlayer")

    def norm(x, name):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weights[f"{name}.weight"]

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T

    def heads(x, name):
        x = linear(x, f"{prefix}.self_attn.{name}_proj").view(len(x), -1, SIZE).transpose(0, 1)
        if name == "v":
            return x
        x = norm(x, f"{prefix}.self_attn.{name}_norm") if meaning.get("qk") else x
        angles = torch.arange(x.shape[1])[:, None] * meaning.get("theta", 1e4) ** (-torch.arange(0, SIZE, 2) / SIZE)
        turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([turned.real, turned.imag], -1)

    hidden = target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
    features = [hidden[layer][0] for layer in meaning.get("taps", [2, 4, 5])]
    features = torch.cat([norm(f, f"fc_norm.{n}") if meaning.get("each") else f for n, f in enumerate(features)], -1)
    states = linear(norm(features, "input_norm") if meaning.get("all") else features, "fc").bfloat16().float()
    embedding = weights.get("embed_tokens.weight", target.model.embed_tokens.weight)
    results = []
    for count in range(len(drafts) + 1):
        normed = norm(states, f"{prefix}.hidden_norm")
        x = torch.cat([norm(embedding[tokens[1:] + drafts[:count]], f"{prefix}.input_layernorm"), normed], -1)
        attended = functional.scaled_dot_product_attention(
            *(heads(x, n) for n in "qkv"), is_causal=True, enable_gqa=True
        )
        h = (normed if meaning.get("normed_residual") else states) + linear(
            attended.transpose(0, 1).flatten(1), f"{prefix}.self_attn.o_proj"
        )
        x = norm(h, f"{prefix}.post_attention_layernorm")
        h = (
            h
            + linear(
                functional.silu(linear(x, f"{prefix}.mlp.gate_proj")) * linear(x, f"{prefix}.mlp.up_proj"),
                f"{prefix}.mlp.down_proj",
            )
        )[-1]
        results.append(torch.full((VOCABULARY,), -torch.inf))
        results[-1][weights["t2d"]] = linear(norm(h, "norm"), "lm_head")
        states = torch.cat([states, (norm(h, "norm") if meaning.get("normed_state") else h)[None]])
    return torch.stack(results)
