"""The files in a Hugging Face folder, and what they tell without the network or torch."""

import json
from pathlib import Path
from typing import Any

from rayspec.errors import ModelError

JsonObject = dict[str, Any]

CONFIG_FILE = "config.json"
GENERATION_CONFIG_FILE = "generation_config.json"
FAST_TOKENIZER_FILE = "tokenizer.json"
TOKENIZER_FILES = (FAST_TOKENIZER_FILE, "tokenizer.model", "vocab.json")  # Any one of these files is enough.

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
# SafeAILab's EAGLE-3 heads and Skywork's reward models are published as torch files.
TORCH_FILE = "pytorch_model.bin"
TORCH_INDEX_FILE = "pytorch_model.bin.index.json"
# Each of these files either holds a model's weights or lists the files that do. An earlier one is preferred.
WEIGHT_ENTRY_FILES = (SINGLE_FILE, INDEX_FILE, TORCH_FILE, TORCH_INDEX_FILE)


def read_json(path: Path) -> JsonObject:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise ModelError(f"Cannot read {path} ({error}). Repair it or download the model again.") from error


def has_any_file(folder: Path, names: tuple[str, ...]) -> bool:
    return any((folder / name).is_file() for name in names)


def is_eagle_config(config: JsonObject) -> bool:
    return "draft_vocab_size" in config or "eagle3" in _architecture_names(config)


def is_block_config(config: JsonObject) -> bool:
    """Return whether a config is that of a block drafter: DFlash or DSpark."""
    names = _architecture_names(config)
    return "dflash" in names or "dspark" in names


def is_draft_head(folder: Path) -> bool:
    """Return whether a folder holds a draft head, which needs no tokenizer. Loading reports a damaged config."""
    try:
        config = json.loads((folder / CONFIG_FILE).read_bytes())
    except (OSError, ValueError):
        return False
    return is_eagle_config(config) or is_block_config(config)


def _architecture_names(config: JsonObject) -> str:
    """Return all the names that a config gives its architecture, as one string in lower case."""
    return f"{config.get('architectures')} {config.get('speculators_model_type')}".lower()
