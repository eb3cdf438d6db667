"""Finds a model's files in a folder or on the Hugging Face Hub."""

import json
import os
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from huggingface_hub import errors, file_exists, hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.utils.tqdm import disable_progress_bars, tqdm

from rayspec.errors import ModelError

_DESCRIPTION_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_OTHER_FORMATS = ["*/*"]
_LOOKUP_SECONDS = 40
_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_PICKLED = "pytorch_model.bin"  # SafeAILab's EAGLE-3 heads and Skywork's reward models are published so
_LAYOUTS = (_SINGLE, _INDEX, _PICKLED, f"{_PICKLED}.index.json")


def is_eagle_config(config: dict[str, Any]) -> bool:
    return (
        "draft_vocab_size" in config
        or "eagle3" in str([config.get(key) for key in ("architectures", "speculators_model_type")]).lower()
    )


def locate(model: str) -> tuple[str, str | None, Path]:
    """A model's source and revision for `ModelSpec`, and a folder with its config and tokenizer.

    A cached model is used as it is: a warm start needs no network, and the answers do not change
    because the hub's copy did.
    """
    folder = Path(model).expanduser()
    if folder.is_dir():
        if not (folder / "config.json").is_file():
            raise ModelError(f"The folder {model} has no config.json. Give the folder that save_pretrained wrote.")
        return str(folder.resolve()), None, folder
    if folder.exists() or model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise ModelError(f"{model} is not a folder. Give a folder with config.json, or a hub name like owner/model.")
    folder = _cached(model) or _fetch_description(model)
    if not (folder / "config.json").is_file():
        raise ModelError(f"{model} has no config.json. Use a repository in the transformers format.")
    return model, folder.name, folder


def weight_files(source: str, revision: str | None, *, progress: bool = False) -> list[Path]:
    """The weight files of a located model, downloaded if need be."""
    folder = Path(source) if revision is None else _cached(source, revision) or _fetch_description(source, revision)
    if not folder.is_dir():
        raise ModelError(f"The folder {source} is missing on this node. Put the model on shared storage.")
    names = _weight_names(source, revision, folder)
    for name in names:
        if (folder / name).is_file():
            continue
        advice = "rayspec reads safetensors and torch files; convert other formats with save_pretrained."
        if revision is None:
            raise ModelError(f"{source} has no {name}. {advice}")
        try:
            hf_hub_download(source, name, revision=revision, tqdm_class=_Shown if progress else _Hidden)
        except errors.RemoteEntryNotFoundError as error:
            raise ModelError(f"{source} has no {name}. {advice}") from error
        except Exception as error:
            raise _explain(source, error) from error
    return [folder / name for name in names]


def _weight_names(source: str, revision: str | None, folder: Path) -> list[str]:
    """An index comes with the config, but weights only when they are asked for, so a hub may have to be asked."""
    layout = next((name for name in _LAYOUTS if (folder / name).is_file()), None)
    if revision and layout in (None, _LAYOUTS[-1]) and not any(folder.glob("pytorch_model-*.bin")):
        layout = _SINGLE if _on_hub(source, _SINGLE, revision) else layout or _PICKLED
    if not (layout and layout.endswith(".json")):
        return [layout or _SINGLE]
    try:
        return sorted(set(json.loads((folder / layout).read_bytes())["weight_map"].values()))
    except (ValueError, KeyError) as error:
        raise ModelError(f"{folder / layout} is damaged ({error}). Download the model again.") from error


def _cached(model: str, revision: str | None = None) -> Path | None:
    try:  # not hf_hub_download, which contacts the hub even with local_files_only
        config = try_to_load_from_cache(model, "config.json", revision=revision)
    except (OSError, ValueError):
        return None
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    has_tokenizer = any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))
    has_weights = any((folder / name).is_file() for name in _LAYOUTS)
    return folder if has_weights and (has_tokenizer or _is_head(folder)) else None


def _is_head(folder: Path) -> bool:
    try:
        return is_eagle_config(json.loads((folder / "config.json").read_bytes()))
    except (OSError, ValueError):
        return False


def _on_hub(model: str, name: str, revision: str) -> bool:
    try:
        return file_exists(model, name, revision=revision)
    except Exception as error:
        raise _explain(model, error) from error


def _fetch_description(model: str, revision: str | None = None) -> Path:
    found: Future[str] = Future()

    def look_up() -> None:
        try:
            found.set_result(hf_hub_download(model, "config.json", revision=revision, tqdm_class=_Hidden))
        except Exception as error:
            found.set_exception(error)

    # On a dead network the hub client retries for minutes, and offers no overall limit.
    threading.Thread(target=look_up, daemon=True).start()
    try:
        commit = Path(found.result(_LOOKUP_SECONDS)).parent.name
        with disable_progress_bars():
            patterns = {"allow_patterns": _DESCRIPTION_FILES, "ignore_patterns": _OTHER_FORMATS}
            return Path(snapshot_download(model, revision=commit, **patterns))  # type: ignore[call-overload]
    except Exception as error:
        raise _explain(model, error) from error


def _explain(model: str, error: Exception) -> ModelError:
    if isinstance(error, errors.GatedRepoError):
        page = f"https://huggingface.co/{model}"
        return ModelError(f"{model} is gated. Accept its terms at {page}, then run `hf auth login` or set HF_TOKEN.")
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return ModelError(f"{model} is no folder and no model on the hub. Check the name; if private, set HF_TOKEN.")
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return ModelError(f"{model} has no config.json. Use a repository in the transformers format.")
    cause = str(error.__cause__ or error).strip().splitlines() or ["no answer in time"]
    offline = ", unset HF_HUB_OFFLINE" if os.environ.get("HF_HUB_OFFLINE") else ""
    return ModelError(
        f"Could not get {model} from the hub ({cause[0][:160]}). "
        f"Check the name, HF_TOKEN and the network{offline}, or give a local folder."
    )


class _Shown(tqdm):
    """A download bar that also shows in logs, where it redraws seldom."""

    def __init__(self, *args: object, **options: object) -> None:
        super().__init__(*args, **options | {"disable": False, "mininterval": 0.2 if os.isatty(2) else 10})


class _Hidden(tqdm):
    def __init__(self, *args: object, **options: object) -> None:
        super().__init__(*args, **options | {"disable": True})
