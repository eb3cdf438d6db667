"""Finds a Hugging Face folder and its weight files: on a local disk, in the hub's cache, or else on the hub."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import try_to_load_from_cache

from rayspec.errors import ModelError
from rayspec.models.hub.downloads import (
    TensorHeaders,
    download_adapter,
    download_file,
    download_metadata,
    download_missing_metadata,
    download_tensor_headers,
    exists_on_hub,
)
from rayspec.models.hub.folder import (
    ADAPTER_CONFIG,
    CONFIG_FILE,
    INDEX_FILE,
    SINGLE_FILE,
    TOKENIZER_FILES,
    TORCH_FILE,
    TORCH_INDEX_FILE,
    WEIGHT_ENTRY_FILES,
    has_any_file,
    is_draft_head,
)
from rayspec.models.hub.hub_errors import ADAPTER_ADVICE, no_config_error

HeaderCheck = Callable[[TensorHeaders], None]  # It raises ModelError if the tensors could not be loaded.


class Location(NamedTuple):
    name: str  # This is a hub name or an absolute path.
    commit: str | None  # Only a hub model has a commit.
    folder: Path  # The folder is on this node, and has the config and the tokenizer.


def locate(model: str, revision: str | None = None) -> Location:
    """Find the model that a user names, and download its metadata files if they are not on this node.

    A cached model stays at its commit. So a warm start needs no network, and the answers do not change because the
    hub's copy did.
    """
    path = Path(os.path.expanduser(model))
    if path.is_dir():
        _require_model_folder(model, path, revision)
        return Location(name=str(path.resolve()), commit=None, folder=path)

    if is_local_path(model):
        raise ModelError(
            f"{model} is not a folder. Give a folder with config.json, a GGUF file, or a hub name like owner/model."
        )

    folder = _find_cached_folder(model, revision)
    if folder is None:
        folder = download_metadata(model, revision)
    else:
        download_missing_metadata(model, folder)

    if not (folder / CONFIG_FILE).is_file():
        raise no_config_error(model)
    return Location(name=model, commit=folder.name, folder=folder)


def locate_adapter(source: str) -> Path:
    """Return the folder of a PEFT adapter, which is downloaded if need be. A cached adapter stays at its commit."""
    folder = Path(os.path.expanduser(source))
    is_hub_name = "/" in source and not is_local_path(source)
    if is_hub_name:
        folder = download_adapter(source)

    if not (folder / ADAPTER_CONFIG).is_file():
        raise ModelError(f"{source} is no folder with {ADAPTER_CONFIG}. Give what PEFT's save_pretrained wrote.")
    return folder


def folder_on_this_node(name: str, commit: str | None) -> Path:
    """Return the folder of a model that has been located already, perhaps on another node."""
    folder = Path(name)
    if commit is not None:
        folder = _find_cached_folder(name, commit) or download_metadata(name, commit)

    if not folder.is_dir():
        raise ModelError(f"The folder {name} is missing on this node. Put the model on shared storage.")
    return folder


def download_weights(location: Location, *, progress: bool = False, check: HeaderCheck | None = None) -> list[Path]:
    """Return the paths of a model's weight files, and download those that this node lacks.

    `check` sees the headers of the files that are to be downloaded, before the download starts.
    """
    model, commit, folder = location
    names = _weight_file_names(location)
    missing_names = [name for name in names if not (folder / name).is_file()]

    if missing_names and commit is not None and check is not None:
        check(download_tensor_headers(model, commit, missing_names))

    for name in missing_names:
        if commit is None or not download_file(model, name, commit, progress=progress):
            raise ModelError(
                f"{model} has no {name}. "
                "For a GGUF file, give its path or add its tag, as in owner/repo:Q4_K_M. Convert other formats with "
                "save_pretrained."
            )
    return [folder / name for name in names]


def is_local_path(name: str) -> bool:
    """Return whether a name stands for a path on this node, whether or not the path exists."""
    if Path(os.path.expanduser(name)).exists():
        return True
    return name.startswith(("/", ".", "~")) or name.count("/") > 1


def _require_model_folder(model: str, folder: Path, revision: str | None) -> None:
    if revision is not None:
        raise ModelError(f"{model} is a folder, and only a hub model has a revision. Remove the revision.")
    if (folder / ADAPTER_CONFIG).is_file() and not has_any_file(folder, WEIGHT_ENTRY_FILES):
        raise ModelError(f"{model} is a PEFT adapter. {ADAPTER_ADVICE}.")

    if not (folder / CONFIG_FILE).is_file():
        raise ModelError(f"The folder {model} has no config.json. Give what save_pretrained wrote.")


def _weight_file_names(location: Location) -> list[str]:
    entry_name = _weight_entry_file(location)
    if entry_name not in (INDEX_FILE, TORCH_INDEX_FILE):
        return [entry_name]

    index_path = location.folder / entry_name
    try:
        weight_map = json.loads(index_path.read_bytes())["weight_map"]
    except (ValueError, KeyError) as error:
        raise ModelError(f"{index_path} is damaged ({error}). Download the model again.") from error
    return sorted(set(weight_map.values()))


def _weight_entry_file(location: Location) -> str:
    """Choose the file that holds or lists a model's weights.

    An index is downloaded with the config, but weights only when they are needed. So the hub may have to be asked
    whether it has a single safetensors file, which is preferred to torch files that have not been downloaded yet.
    """
    model, commit, folder = location
    local_name = next((name for name in WEIGHT_ENTRY_FILES if (folder / name).is_file()), None)

    has_torch_shards = any(folder.glob("pytorch_model-*.bin"))
    if commit is not None and local_name in (None, TORCH_INDEX_FILE) and not has_torch_shards:
        if exists_on_hub(model, SINGLE_FILE, commit):
            return SINGLE_FILE
        return local_name or TORCH_FILE

    return local_name or SINGLE_FILE


def _find_cached_folder(model: str, revision: str | None) -> Path | None:
    """Return a model's folder in the hub's cache, if that has weights and any tokenizer that the model needs."""
    try:
        # hf_hub_download would contact the hub, even with local_files_only.
        config_path = try_to_load_from_cache(model, CONFIG_FILE, revision=revision)
    except (OSError, ValueError):
        return None
    if not isinstance(config_path, str):
        return None

    folder = Path(config_path).parent
    if not has_any_file(folder, WEIGHT_ENTRY_FILES):
        return None
    if not (has_any_file(folder, TOKENIZER_FILES) or is_draft_head(folder)):
        return None
    return folder
