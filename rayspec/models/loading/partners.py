"""The drafter to suggest for a target. docs/drafters.md lists the same pairs."""

import re

from rayspec.models.heads.mtp import has_mtp
from rayspec.models.hub.sources.source import ModelSource
from rayspec.models.specs.model_spec import ModelSpec

# Each key is a target's name in lower case, without its owner or its quantisation.
PARTNERS = {
    "qwen3-4b": "deepseek-ai/dspark_qwen3_4b_block7",
    "qwen3-8b": "deepseek-ai/dspark_qwen3_8b_block7",
    "qwen3-14b": "deepseek-ai/dspark_qwen3_14b_block7",
    "qwen3-32b": "Qwen/Qwen3-1.7B",
    "qwen3-coder-30b-a3b-instruct": "z-lab/Qwen3-Coder-30B-A3B-DFlash",
    "gpt-oss-20b": "z-lab/gpt-oss-20b-DFlash",
    "gpt-oss-120b": "z-lab/gpt-oss-120b-DFlash",
    "gemma-4-26b-a4b-it": "z-lab/gemma-4-26B-A4B-it-DFlash",
    "gemma-4-31b-it": "z-lab/gemma-4-31B-it-DFlash",
    "gemma-3-12b-it": "google/gemma-3-1b-it",
    "gemma-3-27b-it": "google/gemma-3-1b-it",
    "llama-3.1-8b-instruct": "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat",
    "llama-3.1-70b-instruct": "meta-llama/Llama-3.2-1B-Instruct",
    "llama-3.3-70b-instruct": "meta-llama/Llama-3.2-1B-Instruct",
    "granite-4.0-micro": "ibm-granite/granite-4.0-350m",
    "smollm2-1.7b-instruct": "HuggingFaceTB/SmolLM2-135M-Instruct",
}

# This matches the parts of a name that do not change the drafter: the prefix "meta-", and a quantisation suffix.
_NAME_DECORATIONS = re.compile(
    r"^meta-|[-.](fp8|awq|gptq|int[48]|w[48]a\d+|quantized|ud|i?q\d\w*|b?f16|mxfp4|gguf)\b.*"
)


def partner_of(target: ModelSpec, source: ModelSource) -> str | None:
    """Suggest a `draft.model` for a target, without calling the hub."""
    if has_mtp(target, source):
        return "mtp"

    name = re.split("[/:]", target.source)[-1].lower()  # A GGUF file on the hub is named owner/repo:file.
    return PARTNERS.get(_NAME_DECORATIONS.sub("", name))
