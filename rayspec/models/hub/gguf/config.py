"""Turns a GGUF model's metadata into the config.json that transformers would have for it.

The metadata leaves out what llama.cpp knows from the architecture's name, so those facts are stated here.
"""

from collections import Counter
from collections.abc import Callable

from rayspec.errors import ModelError
from rayspec.models.hub.folder import JsonObject
from rayspec.models.hub.gguf.header import damaged_error
from rayspec.models.hub.gguf.model import GgufModel
from rayspec.models.hub.gguf.types import FLOAT_TYPES

_DEFAULT_ROPE_THETA = 10000.0
_UNROTATED_FACTOR = 1e20  # A frequency that is divided by more than this does not rotate.
_FOUR_BIT_TYPES_ON_GPUS = ("Q4_0", "MXFP4")


def config_of(model: GgufModel) -> JsonObject:
    """Return the config. Refuse a model whose architecture, or whose variant of it, has no native family."""
    path = model.header.path
    if model.header.get("general.type", "model") != "model":
        raise ModelError(
            f"{path} holds no language model, but a GGUF {model.header.get('general.type')!r:.40}. "
            "Give the model's own file. LoRA adapters must be in PEFT's format."
        )
    if model.architecture not in _ARCHITECTURES:
        raise ModelError(
            f"{path} has the architecture {model.architecture!r:.60}. Use the model's safetensors checkpoint, "
            f"or a GGUF file of one of these: {', '.join(_ARCHITECTURES)}."
        )

    try:
        config = _common_config(model)
        _ARCHITECTURES[model.architecture](model, config)
        _require_sane_heads(model, config)
    except (TypeError, ValueError, LookupError, ArithmeticError) as error:
        raise damaged_error(path, f"its metadata makes no sense: {error}") from error
    return config | _storage_config(model)


def _common_config(model: GgufModel) -> JsonObject:
    num_layers = model.require("block_count") - model.get("nextn_predict_layers", 0)
    if f"blk.{num_layers - 1}.attn_norm.weight" not in model.tensors or num_layers > len(model.tensors):
        raise ValueError(f"it does not have the tensors of {num_layers} layers")

    vocab_size, hidden_size = model.tensors["token_embd.weight"].shape
    num_heads = _first(model.require("attention.head_count"))
    num_kv_heads = _first(model.get("attention.head_count_kv", num_heads))
    if num_heads % num_kv_heads:
        raise ValueError(f"{num_heads} heads cannot share {num_kv_heads} KV heads")

    return {
        "model_type": model.architecture,
        "vocab_size": vocab_size,
        "hidden_size": hidden_size,
        "num_hidden_layers": num_layers,
        "intermediate_size": _first(model.get("feed_forward_length", 0)),
        "num_attention_heads": num_heads,
        "num_key_value_heads": num_kv_heads,
        "head_dim": model.get("attention.key_length", hidden_size // num_heads),
        "max_position_embeddings": model.require("context_length"),
        "rms_norm_eps": model.require("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope_parameters(model),
        "tie_word_embeddings": "output.weight" not in model.tensors,
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": None,
    }


def _require_sane_heads(model: GgufModel, config: JsonObject) -> None:
    """Refuse heads that no tensor is wide enough for, before anything is computed from their size."""
    widest = max(max(tensor.shape) for tensor in model.tensors.values())
    for head_size in config["head_dim"], config.get("global_head_dim", 1):
        if not 0 < head_size * config["num_attention_heads"] <= widest:
            raise ValueError(f"no tensor has {config['num_attention_heads']} heads of the size {head_size}")


def _storage_config(model: GgufModel) -> JsonObject:
    """Return the dtype and, if any tensor is quantised, a made-up `quantization_config`."""
    bytes_by_type: Counter[str] = Counter()
    for tensor in model.tensors.values():
        if len(tensor.shape) > 1:
            bytes_by_type[tensor.type_name] += tensor.num_bytes
    ((commonest_type, _),) = bytes_by_type.most_common(1)
    if bytes_by_type.keys() <= FLOAT_TYPES.keys():
        return {"dtype": FLOAT_TYPES[commonest_type]}

    quantization = {
        "quant_method": "gguf",
        "bits": 4 if commonest_type in _FOUR_BIT_TYPES_ON_GPUS else 8,
        "stored_bytes": bytes_by_type.total(),
    }
    # A GPU keeps activations in the dtype, and some models' activations overflow float16.
    return {"dtype": "bfloat16", "quantization_config": quantization}


def _first(value: int | list[int]) -> int:
    """Return the first layer's number. A key can have one number, or one for each layer."""
    if isinstance(value, list):
        return value[0]
    return value


def _rope_parameters(model: GgufModel) -> JsonObject:
    parameters = {"rope_type": "default", "rope_theta": model.get("rope.freq_base", _DEFAULT_ROPE_THETA)}
    scaling = model.get("rope.scaling.type", "linear")
    factor = model.get("rope.scaling.factor") or model.get("rope.scale_linear")
    if scaling == "linear" and factor:
        return parameters | {"rope_type": "linear", "factor": factor}

    if scaling == "yarn":
        original_length = model.get("rope.scaling.original_context_length", model.require("context_length"))
        parameters |= {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original_length}
        optional_keys = {"attention_factor": "attn_factor", "beta_fast": "beta_fast", "beta_slow": "beta_slow"}
        for name, key in optional_keys.items():
            if model.get(f"rope.scaling.yarn_{key}"):
                parameters[name] = model.get(f"rope.scaling.yarn_{key}")
    return parameters


def _layer_types(model: GgufModel, config: JsonObject, usual_period: int) -> list[str]:
    """List each layer's kind of attention. The last layer of each period has full attention."""
    is_sliding = model.get("attention.sliding_window_pattern", usual_period)
    if not isinstance(is_sliding, list):
        period = is_sliding
        is_sliding = [(layer + 1) % period != 0 for layer in range(config["num_hidden_layers"])]
    return ["sliding_attention" if sliding else "full_attention" for sliding in is_sliding]


def _refuse_variant(model: GgufModel, feature: str) -> None:
    raise ModelError(
        f"{model.header.path} is a {model.architecture} model with {feature}, which rayspec cannot run from a GGUF "
        "file. Use the model's safetensors checkpoint."
    )


def _llama(model: GgufModel, config: JsonObject) -> None:
    if model.get("expert_count"):
        _refuse_variant(model, "experts")
    if model.get("attention.temperature_scale") or model.get("rope.scaling.yarn_log_multiplier"):
        _refuse_variant(model, "attention that is scaled by position")
    if model.get("rope.dimension_count", config["head_dim"]) != config["head_dim"]:
        _refuse_variant(model, "RoPE on a part of each head")

    # Llama 3's scaling is stored as a divisor for each frequency. transformers has such divisors only for LongRoPE.
    if "rope_freqs.weight" in model.tensors:
        divisors = model.read_floats("rope_freqs.weight")
        config["rope_parameters"] |= _long_rope(divisors, divisors, config["max_position_embeddings"], config)


def _long_rope(short: list[float], long: list[float], original_length: int, config: JsonObject) -> JsonObject:
    return {
        "rope_type": "longrope",
        "short_factor": short,
        "long_factor": long,
        "original_max_position_embeddings": original_length,
        "factor": config["max_position_embeddings"] / original_length,
    }


def _mistral3(model: GgufModel, config: JsonObject) -> None:
    _llama(model, config)
    config["model_type"] = "llama"


def _smollm3(model: GgufModel, config: JsonObject) -> None:
    _llama(model, config)
    config["no_rope_layer_interval"] = 4


def _granite(model: GgufModel, config: JsonObject) -> None:
    """Granite 4 without Mamba layers is stored as Granite 3 is."""
    _llama(model, config)
    if not model.get("rope.scaling.finetuned", True):  # In this architecture, the key says whether there is RoPE.
        _refuse_variant(model, "no position embedding")

    _, intermediate_size = model.tensors["blk.0.ffn_down.weight"].shape
    config["intermediate_size"] = intermediate_size
    config["embedding_multiplier"] = model.get("embedding_scale", 1.0)
    config["residual_multiplier"] = model.get("residual_scale", 1.0)
    config["attention_multiplier"] = model.get("attention.scale", config["head_dim"] ** -0.5)
    config["logits_scaling"] = model.get("logit_scale", 1.0)


def _experts(model: GgufModel) -> JsonObject:
    return {
        "num_experts": model.require("expert_count"),
        "num_experts_per_tok": model.require("expert_used_count"),
        "moe_intermediate_size": model.require("expert_feed_forward_length"),
    }


def _qwen3_moe(model: GgufModel, config: JsonObject) -> None:
    config |= _experts(model)
    config["model_type"] = "qwen3_moe"
    config["norm_topk_prob"] = True


def _qwen3_5(model: GgufModel, config: JsonObject) -> None:
    layer_types = []
    for layer in range(config["num_hidden_layers"]):
        is_recurrent = f"blk.{layer}.ssm_a" in model.tensors
        layer_types.append("linear_attention" if is_recurrent else "full_attention")

    num_value_heads = model.require("ssm.time_step_rank")
    config["model_type"] = "qwen3_5_text"
    config["layer_types"] = layer_types
    config["linear_conv_kernel_dim"] = model.require("ssm.conv_kernel")
    config["linear_num_key_heads"] = model.require("ssm.group_count")
    config["linear_num_value_heads"] = num_value_heads
    config["linear_key_head_dim"] = model.require("ssm.state_size")
    config["linear_value_head_dim"] = model.require("ssm.inner_size") // num_value_heads
    config["mtp_num_hidden_layers"] = model.get("nextn_predict_layers", 0)
    config["rope_parameters"]["partial_rotary_factor"] = model.require("rope.dimension_count") / config["head_dim"]


def _qwen3_5_moe(model: GgufModel, config: JsonObject) -> None:
    _qwen3_5(model, config)
    config |= _experts(model)
    config["model_type"] = "qwen3_5_moe_text"
    config["shared_expert_intermediate_size"] = model.require("expert_shared_feed_forward_length")


def _phi3(model: GgufModel, config: JsonObject) -> None:
    rope = config["rope_parameters"]
    rope["partial_rotary_factor"] = model.require("rope.dimension_count") / config["head_dim"]
    original_length = model.get("rope.scaling.original_context_length", config["max_position_embeddings"])
    config["original_max_position_embeddings"] = original_length
    config["sliding_window"] = model.get("attention.sliding_window") or None

    if "rope_factors_long.weight" in model.tensors:
        short = model.read_floats("rope_factors_short.weight")
        long = model.read_floats("rope_factors_long.weight")
        rope |= _long_rope(short, long, original_length, config)


def _gemma(model: GgufModel, config: JsonObject, usual_period: int, layers_of_27b: int) -> None:
    """Add what Gemma 2 and 3 share. In each, the 27B model scales its queries by another size than the others do."""
    config["query_pre_attn_scalar"] = config["head_dim"]
    if config["num_hidden_layers"] == layers_of_27b:
        config["query_pre_attn_scalar"] = config["hidden_size"] // config["num_attention_heads"]

    config["final_logit_softcapping"] = model.get("final_logit_softcapping")
    config["sliding_window"] = model.get("attention.sliding_window")
    config["layer_types"] = _layer_types(model, config, usual_period if config["sliding_window"] else 1)


def _gemma2(model: GgufModel, config: JsonObject) -> None:
    _gemma(model, config, usual_period=2, layers_of_27b=46)
    config["attn_logit_softcapping"] = model.get("attn_logit_softcapping")


def _rope_by_layer_type(model: GgufModel, of_full_attention: JsonObject) -> JsonObject:
    sliding_theta = model.get("rope.freq_base_swa", _DEFAULT_ROPE_THETA)
    return {
        "full_attention": of_full_attention,
        "sliding_attention": {"rope_type": "default", "rope_theta": sliding_theta},
    }


def _gemma3(model: GgufModel, config: JsonObject) -> None:
    _gemma(model, config, usual_period=6, layers_of_27b=62)
    config["model_type"] = "gemma3_text"
    config["rope_parameters"] = _rope_by_layer_type(model, config["rope_parameters"])


def _gemma4(model: GgufModel, config: JsonObject) -> None:
    layer_types = _layer_types(model, config, usual_period=6)
    first_sliding = layer_types.index("sliding_attention")
    first_full = layer_types.index("full_attention")
    config["model_type"] = "gemma4_text"
    config["layer_types"] = layer_types
    config["sliding_window"] = model.require("attention.sliding_window")
    config["final_logit_softcapping"] = model.get("final_logit_softcapping")
    config["global_head_dim"] = config["head_dim"]
    config["head_dim"] = model.require("attention.key_length_swa")

    num_kv_heads = model.require("attention.head_count_kv")
    if isinstance(num_kv_heads, list):
        config["num_key_value_heads"] = num_kv_heads[first_sliding]
        config["num_global_key_value_heads"] = num_kv_heads[first_full]
    config["attention_k_eq_v"] = f"blk.{first_full}.attn_v.weight" not in model.tensors
    config["num_kv_shared_layers"] = model.get("attention.shared_kv_layers", 0)
    if config["num_hidden_layers"] - config["num_kv_shared_layers"] <= max(first_sliding, first_full):
        raise ValueError("some layers would share the KV of no layer")

    mlp_sizes = model.require("feed_forward_length")
    config["use_double_wide_mlp"] = isinstance(mlp_sizes, list) and mlp_sizes[-1] > mlp_sizes[0]
    config["hidden_size_per_layer_input"] = model.get("embedding_length_per_layer_input", 0)
    config["vocab_size_per_layer_input"] = config["vocab_size"]
    if model.get("expert_count"):
        config |= _experts(model)
        config["top_k_experts"] = config.pop("num_experts_per_tok")
        config["enable_moe_block"] = True

    # The frequencies that do not rotate are stored with huge divisors.
    divisors = model.read_floats("rope_freqs.weight")
    rotated_share = sum(divisor < _UNROTATED_FACTOR for divisor in divisors) / len(divisors)
    proportional = config["rope_parameters"] | {"rope_type": "proportional", "partial_rotary_factor": rotated_share}
    config["rope_parameters"] = _rope_by_layer_type(model, proportional)


def _gpt_oss(model: GgufModel, config: JsonObject) -> None:
    config["model_type"] = "gpt_oss"
    config["num_local_experts"] = model.require("expert_count")
    config["num_experts_per_tok"] = model.require("expert_used_count")
    config["sliding_window"] = model.require("attention.sliding_window")
    config["layer_types"] = _layer_types(model, config, usual_period=2)
    if config["rope_parameters"]["rope_type"] == "yarn":
        config["rope_parameters"]["truncate"] = False


# Each key is a value of `general.architecture`. Its function completes the common config in place.
_ARCHITECTURES: dict[str, Callable[[GgufModel, JsonObject], None]] = {
    "llama": _llama,
    "mistral3": _mistral3,
    "smollm3": _smollm3,
    "granite": _granite,
    "qwen2": _llama,
    "qwen3": _llama,
    "qwen3moe": _qwen3_moe,
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5_moe,
    "phi3": _phi3,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
}
