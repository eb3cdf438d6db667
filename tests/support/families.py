"""Tiny shapes of every family that runs natively, with each of its options in one of them."""

_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
_FACTORS = {"embedding_multiplier": 3.0, "residual_multiplier": 0.3, "attention_multiplier": 0.1, "logits_scaling": 2.0}
_ALTERNATE = ["sliding_attention", "full_attention"]
_GEMMA = {"sliding_window": 9, "layer_types": _ALTERNATE, "final_logit_softcapping": 6.0}
_GEMMA4 = _GEMMA | {"family": "gemma4_text", "global_head_dim": 32, "hidden_size_per_layer_input": 0}
_LONG = {"rope_type": "longrope", "short_factor": [1.0 + n / 9 for n in range(9)], "long_factor": [3.0] * 9}
_PHI = {"family": "phi3", "pad_token_id": 0}
_QWEN35 = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 16,
}
EXPERTS = {"family": "qwen3_moe", "num_experts": 5, "num_experts_per_tok": 2}
SHAPES = {
    "plain": {},
    "tied": {"tie_word_embeddings": True},
    "biased": {"attention_bias": True, "mlp_bias": True},
    "two_kv_heads": {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 8},
    "llama3_rope": {"rope_parameters": _LLAMA3 | {"original_max_position_embeddings": 64, "rope_theta": 5e5}},
    "yarn_rope": {"rope_parameters": _YARN},
    "mistral": {"family": "mistral", "sliding_window": 9},
    "qwen2": {"family": "qwen2", "use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    "qwen3": {"family": "qwen3"},
    "qwen3_moe": EXPERTS | {"moe_intermediate_size": 20, "norm_topk_prob": True},
    "qwen3_moe_mixed": EXPERTS | {"moe_intermediate_size": 20, "mlp_only_layers": [0]},
}
NEWER = {
    "granite3": _FACTORS | {"family": "granite", "attention_bias": True},
    "granite4": _FACTORS
    | {
        "family": "granitemoehybrid",
        "layer_types": ["attention"] * 2,
        "num_local_experts": 0,
        "shared_intermediate_size": 77,
        "position_embedding_type": "rope",
        "mamba_n_heads": 9,
    },
    "smollm3": {"family": "smollm3", "no_rope_layers": [1, 0], "pad_token_id": 0},
    "phi3": _PHI | {"sliding_window": 20},
    "phi4_mini": _PHI
    | {
        "hidden_size": 144,
        "num_attention_heads": 6,
        "original_max_position_embeddings": 128,
        "rope_parameters": _LONG | {"partial_rotary_factor": 0.75},
    },
    "gemma2": _GEMMA | {"family": "gemma2", "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 7},
    "gemma3": _GEMMA | {"family": "gemma3_text", "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gemma4_edge": _GEMMA4
    | {
        "layer_types": _ALTERNATE * 2,
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 10,
        "vocab_size_per_layer_input": 331,
    },
    "gemma4_moe": _GEMMA4
    | {
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 2,
        "moe_intermediate_size": 20,
    },
    "gemma4_unified": _GEMMA | {"family": "gemma4_unified_text", "global_head_dim": 32},
    "gpt_oss": {
        "family": "gpt_oss",
        "sliding_window": 9,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "swiglu_limit": 1.5,
        "intermediate_size": 100,
        "rope_parameters": _YARN | {"truncate": False},
    },
    "qwen3_5": _QWEN35 | {"family": "qwen3_5_text"},
    "qwen3_5_moe": _QWEN35
    | EXPERTS
    | {"family": "qwen3_5_moe_text", "moe_intermediate_size": 20, "shared_expert_intermediate_size": 28},
}
SHAPES |= NEWER
