"""Finds a model's files in a folder or on the Hugging Face Hub."""

import contextlib
import json
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import (
    errors,
    file_exists,
    get_cached_repo_tree,
    hf_hub_download,
    parse_safetensors_file_metadata,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.utils import TensorInfo  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import disable_progress_bars, tqdm
from safetensors import SafetensorError, safe_open

from rayspec.errors import ModelError

logger = logging.getLogger("rayspec")

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")  # any one of them will do
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
_DESCRIPTION_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_OTHER_FORMATS = ["*/*"]
_ADAPTER = "Give its base model as the target, and the adapter as --set lora.NAME=ADAPTER"
_GGUF = "is in the GGUF format, which rayspec does not support. Use the model's safetensors checkpoint"
_LOOKUP_SECONDS = 40
_DESCRIPTION_SECONDS = 600
_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_PICKLED = "pytorch_model.bin"  # SafeAILab's EAGLE-3 heads and Skywork's reward models are published so
_LAYOUTS = (_SINGLE, _INDEX, _PICKLED, f"{_PICKLED}.index.json")

_Result = TypeVar("_Result")


def is_eagle_config(config: dict[str, Any]) -> bool:
    return (
        "draft_vocab_size" in config
        or "eagle3" in str([config.get(key) for key in ("architectures", "speculators_model_type")]).lower()
    )


def is_block_config(config: dict[str, Any]) -> bool:
    kinds = str([config.get(key) for key in ("architectures", "speculators_model_type")]).lower()
    return "dflash" in kinds or "dspark" in kinds


def listed_tensors(folder: Path) -> list[str] | None:
    """The names of a model's tensors, or None if they cannot be known before its weights are downloaded."""
    try:
        if (folder / _SINGLE).is_file():
            with safe_open(folder / _SINGLE, framework="numpy") as file:
                return list(file.keys())
        return list(json.loads((folder / _INDEX).read_bytes())["weight_map"])
    except (OSError, ValueError, KeyError, SafetensorError):  # loading will say what is wrong with a damaged file
        return None


def locate(model: str, revision: str | None = None) -> tuple[str, str | None, Path]:
    """A model's source and hub commit for `ModelSpec`, and a folder with its config and tokenizer.

    A cached model stays at its commit: a warm start needs no network, and the answers do not change
    because the hub's copy did.
    """
    folder = Path(model).expanduser()
    if folder.is_dir():
        _require_model_folder(model, folder, revision)
        return str(folder.resolve()), None, folder
    if folder.suffix == ".gguf":
        raise ModelError(f"{model} {_GGUF}.")
    if folder.exists() or model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise ModelError(f"{model} is not a folder. Give a folder with config.json, or a hub name like owner/model.")
    if cached := _cached(model, revision):
        _complete_description(model, cached)
    folder = cached or _fetch_description(model, revision)
    if not (folder / "config.json").is_file():
        raise _no_config(model)
    return model, folder.name, folder


def locate_adapter(source: str) -> Path:
    """The folder of a PEFT adapter, downloaded if it is a hub name. A cached one stays at its commit."""
    folder = Path(source).expanduser()
    if not (folder.exists() or source.startswith(("/", ".", "~")) or source.count("/") != 1):
        try:
            folder = _fetch_adapter(source)
        except errors.RemoteEntryNotFoundError as error:
            raise ModelError(f"{source} has no {ADAPTER_CONFIG}. Name a PEFT adapter.") from error
        except Exception as error:
            raise _explain(source, error) from error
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
    folder = Path(source) if revision is None else _cached(source, revision) or _fetch_description(source, revision)
    if not folder.is_dir():
        raise ModelError(f"The folder {source} is missing on this node. Put the model on shared storage.")
    names = _weight_names(source, revision, folder)
    missing = [name for name in names if not (folder / name).is_file()]
    if check and revision and missing:
        check(_remote_tensors(source, revision, missing))
    for name in missing:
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


def _fetch_adapter(source: str) -> Path:
    if isinstance(cached := try_to_load_from_cache(source, ADAPTER_CONFIG), str):
        folder = Path(cached).parent
    else:
        folder = Path(
            _within(_LOOKUP_SECONDS, lambda: hf_hub_download(source, ADAPTER_CONFIG, tqdm_class=_Hidden))
        ).parent
    for name in ADAPTER_WEIGHTS:
        if not any((folder / each).is_file() for each in ADAPTER_WEIGHTS):
            with contextlib.suppress(errors.RemoteEntryNotFoundError):
                hf_hub_download(source, name, revision=folder.name, tqdm_class=_Hidden)
    return folder


def _remote_tensors(source: str, revision: str, names: list[str]) -> dict[str, TensorInfo]:
    """The tensors of a hub model's files, from their headers. Empty if the hub does not tell."""

    def header(name: str) -> dict[str, TensorInfo]:
        return parse_safetensors_file_metadata(source, name, revision=revision, timeout=_LOOKUP_SECONDS).tensors

    def headers() -> dict[str, TensorInfo]:
        with ThreadPoolExecutor(8) as pool:
            found = pool.map(header, (each for each in names if each.endswith(".safetensors")))
            return {name: tensor for each in found for name, tensor in each.items()}

    try:
        return _within(_LOOKUP_SECONDS, headers)
    except Exception as error:  # the download will say what is wrong
        logger.debug("Cannot read the headers of %s", source, exc_info=error)
        return {}


def _require_model_folder(model: str, folder: Path, revision: str | None) -> None:
    if revision is not None:
        raise ModelError(f"{model} is a folder, and only a hub model has a revision. Remove the revision.")
    if (folder / ADAPTER_CONFIG).is_file() and not any((folder / name).is_file() for name in _LAYOUTS):
        raise ModelError(f"{model} is a PEFT adapter. {_ADAPTER}.")
    if not (folder / "config.json").is_file():
        problem = _GGUF if any(folder.glob("*.gguf")) else "has no config.json. Give what save_pretrained wrote"
        raise ModelError(f"The folder {model} {problem}.")


def _complete_description(model: str, folder: Path) -> None:
    """Fetch the files that a cached commit lacks. Another program may have taken only those that it needs."""
    if not (missing := _missing_description(model, folder)):
        return
    try:
        _within(_LOOKUP_SECONDS, lambda: _fetch_description(model, folder.name))
        # With the hub out of reach, its client returns the folder as it is.
        missing = _missing_description(model, folder)
    except (ModelError, TimeoutError) as error:
        logger.debug("Cannot complete %s", model, exc_info=error)
    if missing:
        logger.warning(
            "The cached copy of %s lacks %s, and the hub is out of reach, so it runs without.",
            model,
            " and ".join(missing),
        )


def _missing_description(model: str, folder: Path) -> list[str]:
    try:
        listed = [each.path for each in get_cached_repo_tree(model, revision=folder.name) if "/" not in each.path]
        wanted = [name for name in listed if any(fnmatch(name, pattern) for pattern in _DESCRIPTION_FILES)]
    except errors.CachedRepoTreeNotFoundError:  # the hub's listing is unknown, so expect what a chat model has
        settings = folder / "tokenizer_config.json"
        inline = settings.is_file() and b'"chat_template"' in settings.read_bytes()
        wanted = [settings.name, "generation_config.json", *["chat_template.jinja"] * (not inline)]
        wanted = [] if _is_head(folder) else wanted
    return [name for name in wanted if try_to_load_from_cache(model, name, revision=folder.name) is None]


def _weight_names(source: str, revision: str | None, folder: Path) -> list[str]:
    """List the weight files.

    An index comes with the config, but weights only when they are asked for, so a hub may have to be asked.
    """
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
    has_tokenizer = any((folder / name).is_file() for name in TOKENIZER_FILES)
    has_weights = any((folder / name).is_file() for name in _LAYOUTS)
    return folder if has_weights and (has_tokenizer or _is_head(folder)) else None


def _is_head(folder: Path) -> bool:
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError):
        return False
    return is_eagle_config(config) or is_block_config(config)


def _on_hub(model: str, name: str, revision: str) -> bool:
    try:
        return file_exists(model, name, revision=revision)
    except Exception as error:
        raise _explain(model, error) from error


def _fetch_description(model: str, revision: str | None = None) -> Path:
    def fetch_config() -> str:
        return Path(hf_hub_download(model, "config.json", revision=revision, tqdm_class=_Hidden)).parent.name

    def fetch_rest(commit: str) -> Path:
        patterns: dict[str, Any] = {"allow_patterns": _DESCRIPTION_FILES, "ignore_patterns": _OTHER_FORMATS}
        return Path(snapshot_download(model, revision=commit, **patterns))

    try:
        commit = _within(_LOOKUP_SECONDS, fetch_config)
        with disable_progress_bars():
            return _within(_DESCRIPTION_SECONDS, lambda: fetch_rest(commit))
    except Exception as error:
        raise _explain(model, error) from error


def _within(seconds: float, work: Callable[[], _Result]) -> _Result:
    """Call the hub under a time limit.

    On a dead network the hub client retries for minutes, and offers no overall limit.
    """
    found: Future[_Result] = Future()

    def run() -> None:
        try:
            found.set_result(work())
        except Exception as error:
            found.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return found.result(seconds)


def _explain(model: str, error: Exception) -> ModelError:
    if isinstance(error, errors.GatedRepoError):
        page = f"https://huggingface.co/{model}"
        return ModelError(f"{model} is gated. Accept its terms at {page}, then run `hf auth login` or set HF_TOKEN.")
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return ModelError(f"{model} is no folder and no model on the hub. Check the name; if private, set HF_TOKEN.")
    if isinstance(error, errors.RevisionNotFoundError):
        return ModelError(f"{model} has no such revision. Give a branch, a tag or a whole commit id from its hub page.")
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return _no_config(model)
    cause = str(error.__cause__ or error).strip().splitlines() or ["no answer in time"]
    offline = ", unset HF_HUB_OFFLINE" if os.environ.get("HF_HUB_OFFLINE") else ""
    return ModelError(
        f"Could not get {model} from the hub ({cause[0][:160]}). "
        f"Check the name, HF_TOKEN and the network{offline}, or give a local folder."
    )


def _no_config(model: str) -> ModelError:
    return ModelError(
        f"{model} has no config.json. Use a whole model in the transformers format, which GGUF files are not. "
        f"Is it a PEFT adapter? {_ADAPTER}."
    )


class _Shown(tqdm):
    """A download bar that also shows in logs, where it redraws seldom."""

    def __init__(self, *args: object, **options: object) -> None:
        super().__init__(*args, **options | {"disable": False, "mininterval": 0.2 if os.isatty(2) else 10})


class _Hidden(tqdm):
    def __init__(self, *args: object, **options: object) -> None:
        super().__init__(*args, **options | {"disable": True})
