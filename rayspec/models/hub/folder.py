"""The files in a model's folder, and what they tell without the network or torch."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from rayspec.errors import ModelError

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")  # any one of them will do
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
PICKLED_FILE = "pytorch_model.bin"  # SafeAILab's EAGLE-3 heads and Skywork's reward models are published so
PICKLED_INDEX_FILE = "pytorch_model.bin.index.json"
WEIGHT_LAYOUTS = (SINGLE_FILE, INDEX_FILE, PICKLED_FILE, PICKLED_INDEX_FILE)  # in order of preference


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise ModelError(f"Cannot read {path} ({error}). Repair it or download the model again.") from error


def has_any(folder: Path, names: tuple[str, ...]) -> bool:
    return any((folder / name).is_file() for name in names)


def listed_tensors(folder: Path) -> list[str] | None:
    """The names of a model's tensors, or None if they cannot be known before its weights are downloaded."""
    try:
        if (folder / SINGLE_FILE).is_file():
            with safe_open(folder / SINGLE_FILE, framework="numpy") as file:
                return list(file.keys())
        return list(json.loads((folder / INDEX_FILE).read_bytes())["weight_map"])
    except (OSError, ValueError, KeyError, SafetensorError):  # loading will say what is wrong with a damaged file
        return None


def is_eagle_config(config: dict[str, Any]) -> bool:
    return (
        "draft_vocab_size" in config
        or "eagle3" in str([config.get(key) for key in ("architectures", "speculators_model_type")]).lower()
    )


def is_block_config(config: dict[str, Any]) -> bool:
    kinds = str([config.get(key) for key in ("architectures", "speculators_model_type")]).lower()
    return "dflash" in kinds or "dspark" in kinds


def is_draft_head(folder: Path) -> bool:
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError):
        return False
    return is_eagle_config(config) or is_block_config(config)
