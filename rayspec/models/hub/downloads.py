"""Downloads from the Hugging Face Hub, and turns its errors into advice.

A model's description is all that it has besides its weights: the configs, the tokenizer and the chat template.
"""

import contextlib
import errno
import logging
import math
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from huggingface_hub import (
    constants,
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

from rayspec.errors import ModelError
from rayspec.models.hub.calls import call_hub
from rayspec.models.hub.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, has_any, is_draft_head

logger = logging.getLogger("rayspec")

ADAPTER_ADVICE = "Give its base model as the target, and the adapter as --set lora.NAME=ADAPTER"
_DESCRIPTION_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_SUBFOLDERS = ["*/*"]  # they hold the model in other formats
_LOOKUP_SECONDS = 40
_DESCRIPTION_SECONDS = 600


def fetch_description(model: str, revision: str | None = None) -> Path:
    """Download a model's description, and return its folder, whose name is the commit."""

    def fetch_config() -> str:
        return Path(hf_hub_download(model, "config.json", revision=revision, tqdm_class=_NoProgressBar)).parent.name

    with _explained(model):
        commit = call_hub(model, _LOOKUP_SECONDS, fetch_config)
        return _fetch_description_files(model, commit, _DESCRIPTION_SECONDS)


def complete_description(model: str, folder: Path) -> None:
    """Fetch the files that a cached commit lacks. Another program may have taken only those that it needs."""
    if not (missing := _missing_description(model, folder)):
        return
    try:
        with _explained(model):
            _fetch_description_files(model, folder.name, _LOOKUP_SECONDS)
        # With the hub out of reach, its client returns the folder as it is.
        missing = _missing_description(model, folder)
    except ModelError as error:
        logger.debug("Cannot complete %s", model, exc_info=error)
    if missing:
        logger.warning(
            "The cached copy of %s lacks %s, and the hub is out of reach, so it runs without.",
            model,
            " and ".join(missing),
        )


def fetch_adapter(source: str) -> Path:
    """Download a PEFT adapter, unless it is cached, and return its folder."""

    def fetch_config() -> str:
        try:
            return hf_hub_download(source, ADAPTER_CONFIG, tqdm_class=_NoProgressBar)
        except errors.RemoteEntryNotFoundError as error:
            raise ModelError(f"{source} has no {ADAPTER_CONFIG}. Name a PEFT adapter.") from error

    with _explained(source):
        config = try_to_load_from_cache(source, ADAPTER_CONFIG)
        if not isinstance(config, str):
            config = call_hub(source, _LOOKUP_SECONDS, fetch_config)
    folder = Path(config).parent
    for name in ADAPTER_WEIGHTS:
        if not has_any(folder, ADAPTER_WEIGHTS):
            fetch_file(source, name, folder.name)
    return folder


def fetch_file(model: str, name: str, revision: str, *, progress: bool = False) -> bool:
    """Download one file, for however long it takes. Returns False if the commit has no such file."""
    bar = _ProgressBar if progress else _NoProgressBar
    with _explained(model):
        try:
            call_hub(model, math.inf, lambda: hf_hub_download(model, name, revision=revision, tqdm_class=bar))
        except errors.RemoteEntryNotFoundError:
            return False
    return True


def remote_tensors(source: str, revision: str, names: list[str]) -> dict[str, TensorInfo]:
    """The tensors of a hub model's files, from their headers. Empty if the hub does not tell."""

    def header(name: str) -> dict[str, TensorInfo]:
        return parse_safetensors_file_metadata(source, name, revision=revision, timeout=_LOOKUP_SECONDS).tensors

    def headers() -> dict[str, TensorInfo]:
        with ThreadPoolExecutor(8) as pool:
            found = pool.map(header, (each for each in names if each.endswith(".safetensors")))
            return {name: tensor for each in found for name, tensor in each.items()}

    try:
        return call_hub(source, _LOOKUP_SECONDS, headers)
    except Exception as error:  # the download will say what is wrong
        logger.debug("Cannot read the headers of %s", source, exc_info=error)
        return {}


def exists_on_hub(model: str, name: str, revision: str) -> bool:
    with _explained(model):
        return call_hub(model, _LOOKUP_SECONDS, lambda: file_exists(model, name, revision=revision))


def no_config_error(model: str) -> ModelError:
    return ModelError(
        f"{model} has no config.json. Use a whole model in the transformers format, which GGUF files are not. "
        f"Is it a PEFT adapter? {ADAPTER_ADVICE}."
    )


def _missing_description(model: str, folder: Path) -> list[str]:
    try:
        listed = [each.path for each in get_cached_repo_tree(model, revision=folder.name) if "/" not in each.path]
        wanted = [name for name in listed if any(fnmatch(name, pattern) for pattern in _DESCRIPTION_FILES)]
    except errors.CachedRepoTreeNotFoundError:  # the hub's listing is unknown, so expect what a chat model has
        settings = folder / "tokenizer_config.json"
        inline = settings.is_file() and b'"chat_template"' in settings.read_bytes()
        wanted = [settings.name, "generation_config.json", *["chat_template.jinja"] * (not inline)]
        wanted = [] if is_draft_head(folder) else wanted
    return [name for name in wanted if try_to_load_from_cache(model, name, revision=folder.name) is None]


def _fetch_description_files(model: str, commit: str, seconds: float) -> Path:
    patterns: dict[str, Any] = {"allow_patterns": _DESCRIPTION_FILES, "ignore_patterns": _SUBFOLDERS}
    with disable_progress_bars():
        return Path(call_hub(model, seconds, lambda: snapshot_download(model, revision=commit, **patterns)))


@contextlib.contextmanager
def _explained(model: str) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except Exception as error:
        raise _model_error(model, error) from error


def _model_error(model: str, error: Exception) -> ModelError:
    if isinstance(error, errors.GatedRepoError):
        page = f"https://huggingface.co/{model}"
        return ModelError(f"{model} is gated. Accept its terms at {page}, then run `hf auth login` or set HF_TOKEN.")
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return ModelError(f"{model} is no folder and no model on the hub. Check the name; if private, set HF_TOKEN.")
    if isinstance(error, errors.RevisionNotFoundError):
        return ModelError(f"{model} has no such revision. Give a branch, a tag or a whole commit id from its hub page.")
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return no_config_error(model)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return ModelError(
            f"Cannot store {model} in {constants.HF_HUB_CACHE} ({error.strerror}). "
            "Make room there, or set HF_HOME to a folder on another disk."
        )
    cause = str(error.__cause__ or error).strip().splitlines() or ["no answer in time"]
    offline = ", unset HF_HUB_OFFLINE" if os.environ.get("HF_HUB_OFFLINE") else ""
    return ModelError(
        f"Could not get {model} from the hub ({cause[0][:160]}). "
        f"Check the name, HF_TOKEN and the network{offline}, or give a local folder."
    )


class _ProgressBar(tqdm):
    """A download bar that also shows in logs, where it redraws seldom."""

    def __init__(self, *args: object, **options: object) -> None:
        super().__init__(*args, **options | {"disable": False, "mininterval": 0.2 if os.isatty(2) else 10})


class _NoProgressBar(tqdm):
    def __init__(self, *args: object, **options: object) -> None:
        super().__init__(*args, **options | {"disable": True})
