"""The families that run natively. To add one, write a `Family` in a file of its own and name it in `FAMILIES`."""

import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rayspec.models.families.llama import Family

# Each key is a `model_type` of transformers, and its value is MODULE:CLASS in this package.
FAMILIES = {
    "llama": "llama:Family",
    "mistral": "llama:Family",
    "qwen2": "llama:Family",
    "qwen3": "qwen3:Qwen3",
    "qwen3_moe": "qwen3:Qwen3Moe",
    "qwen3_5_text": "qwen3_5:Qwen35",
    "qwen3_5_moe_text": "qwen3_5:Qwen35Moe",
    "smollm3": "smollm3:SmolLM3",
    "granite": "granite:Granite",
    "granitemoehybrid": "granite:Granite4",
    "phi3": "phi3:Phi3",
    "gemma2": "gemma:Gemma2",
    "gemma3_text": "gemma:Gemma3",
    "gemma4_text": "gemma4:Gemma4",
    "gemma4_unified_text": "gemma4:Gemma4",
    "gpt_oss": "gpt_oss:GptOss",
}

# In these multimodal models, the text decoder treats text as a text-only model would, so it can be loaded alone.
MULTIMODAL = ("gemma3", "gemma4", "gemma4_unified", "mistral3", "qwen3_5", "qwen3_5_moe")


def family_class(name: str) -> "type[Family]":
    """Import the family of a `model_type`."""
    return pkgutil.resolve_name(f"{__name__}.{FAMILIES[name]}")
