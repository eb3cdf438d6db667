"""Finds a model's files: in a folder, in the Hugging Face Hub's cache, or else on the hub."""

import json
import os
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.utils import TensorInfo  # type: ignore[attr-defined]

from rayspec.errors import ModelError
from rayspec.models.hub.downloads import (
    ADAPTER_ADVICE,
    complete_description,
    exists_on_hub,
    fetch_adapter,
    fetch_description,
    fetch_file,
    no_config_error,
    remote_tensors,
)
from rayspec.models.hub.folder import (
    ADAPTER_CONFIG,
    PICKLED_FILE,
    PICKLED_INDEX_FILE,
    SINGLE_FILE,
    TOKENIZER_FILES,
    WEIGHT_LAYOUTS,
    has_any,
    is_draft_head,
)

_GGUF = "is in the GGUF format, which rayspec does not support. Use the model's safetensors checkpoint"


def locate(model: str, revision: str | None = None) -> tuple[str, str | None, Path]:
    """A model's source and hub commit for `ModelSpec`, and a folder with its config and tokenizer.

    A cached model stays at its commit: a warm start needs no network, and the answers do not change
    because the hub's copy did.
    """
    folder = Path(os.path.expanduser(model))
    if folder.is_dir():
        _require_model_folder(model, folder, revision)
        return str(folder.resolve()), None, folder
    if folder.suffix == ".gguf":
        raise ModelError(f"{model} {_GGUF}.")
    if folder.exists() or model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise ModelError(f"{model} is not a folder. Give a folder with config.json, or a hub name like owner/model.")
    if cached := _cached_folder(model, revision):
        complete_description(model, cached)
    folder = cached or fetch_description(model, revision)
    if not (folder / "config.json").is_file():
        raise no_config_error(model)
    return model, folder.name, folder


def locate_adapter(source: str) -> Path:
    """The folder of a PEFT adapter, downloaded if it is a hub name. A cached one stays at its commit."""
    folder = Path(os.path.expanduser(source))
    if not (folder.exists() or source.startswith(("/", ".", "~")) or source.count("/") != 1):
        folder = fetch_adapter(source)
    if not (folder / ADAPTER_CONFIG).is_file():
        raise ModelError(f"{source} is no folder with {ADAPTER_CONFIG}. Give what PEFT's save_pretrained wrote.")
    return folder


def weight_files(
    source: str,
    revision: str | None,
    *,
    progress: bool = False,
    check: Callable[[dict[str, TensorInfo]], None] | None = None,
) -> list[Path]:
    """The weight files of a located model, downloaded if need be. `check` first sees the tensors that are to come."""
    folder = (
        Path(source) if revision is None else _cached_folder(source, revision) or fetch_description(source, revision)
    )
    if not folder.is_dir():
        raise ModelError(f"The folder {source} is missing on this node. Put the model on shared storage.")
    names = _weight_names(source, revision, folder)
    missing = [name for name in names if not (folder / name).is_file()]
    if check and revision and missing:
        check(remote_tensors(source, revision, missing))
    for name in missing:
        if revision is None or not fetch_file(source, name, revision, progress=progress):
            raise ModelError(
                f"{source} has no {name}. "
                "rayspec reads safetensors and torch files; convert other formats with save_pretrained."
            )
    return [folder / name for name in names]


def _require_model_folder(model: str, folder: Path, revision: str | None) -> None:
    if revision is not None:
        raise ModelError(f"{model} is a folder, and only a hub model has a revision. Remove the revision.")
    if (folder / ADAPTER_CONFIG).is_file() and not has_any(folder, WEIGHT_LAYOUTS):
        raise ModelError(f"{model} is a PEFT adapter. {ADAPTER_ADVICE}.")
    if not (folder / "config.json").is_file():
        problem = _GGUF if any(folder.glob("*.gguf")) else "has no config.json. Give what save_pretrained wrote"
        raise ModelError(f"The folder {model} {problem}.")


def _weight_names(source: str, revision: str | None, folder: Path) -> list[str]:
    """List the weight files.

    An index comes with the config, but weights only when they are asked for, so a hub may have to be asked.
    """
    layout = next((name for name in WEIGHT_LAYOUTS if (folder / name).is_file()), None)
    if revision and layout in (None, PICKLED_INDEX_FILE) and not any(folder.glob("pytorch_model-*.bin")):
        layout = SINGLE_FILE if exists_on_hub(source, SINGLE_FILE, revision) else layout or PICKLED_FILE
    if not (layout and layout.endswith(".json")):
        return [layout or SINGLE_FILE]
    try:
        return sorted(set(json.loads((folder / layout).read_bytes())["weight_map"].values()))
    except (ValueError, KeyError) as error:
        raise ModelError(f"{folder / layout} is damaged ({error}). Download the model again.") from error


def _cached_folder(model: str, revision: str | None = None) -> Path | None:
    try:  # not hf_hub_download, which contacts the hub even with local_files_only
        config = try_to_load_from_cache(model, "config.json", revision=revision)
    except (OSError, ValueError):
        return None
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    usable = has_any(folder, WEIGHT_LAYOUTS) and (has_any(folder, TOKENIZER_FILES) or is_draft_head(folder))
    return folder if usable else None
