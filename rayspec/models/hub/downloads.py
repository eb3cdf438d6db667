"""Downloads from the Hugging Face Hub.

A model's metadata files are all that it has besides its weights: the configs, the tokenizer and the chat template.
They are downloaded first, so that a model that cannot run is refused before its weights are downloaded.
"""

import logging
import math
import os
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import (
    constants,
    errors,
    file_exists,
    get_cached_repo_tree,
    hf_hub_download,
    list_repo_files,
    parse_safetensors_file_metadata,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import TensorInfo  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import disable_progress_bars, tqdm

from rayspec.errors import ModelError
from rayspec.models.hub.calls import call_hub
from rayspec.models.hub.folder import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG_FILE,
    GENERATION_CONFIG_FILE,
    has_any_file,
    is_draft_head,
)
from rayspec.models.hub.hub_errors import explaining_hub_errors

logger = logging.getLogger("rayspec")

TensorHeaders = dict[str, TensorInfo]  # This maps each tensor's name to its dtype and shape.

_METADATA_PATTERNS = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_SUBFOLDER_PATTERNS = ["*/*"]  # Subfolders hold the model in other formats.
_LOOKUP_SECONDS = 40
_METADATA_SECONDS = 600
_HEADER_THREADS = 8
_STDERR = 2


def download_metadata(model: str, revision: str | None = None) -> Path:
    """Download a model's metadata files, and return their folder, whose name is the commit."""

    def download_config() -> str:
        return hf_hub_download(model, CONFIG_FILE, revision=revision, tqdm_class=_NoProgressBar)

    with explaining_hub_errors(model):
        config_path = call_hub(model, _LOOKUP_SECONDS, download_config)
        commit = Path(config_path).parent.name
        return _download_metadata_files(model, commit, _METADATA_SECONDS)


def download_missing_metadata(model: str, folder: Path) -> None:
    """Download the metadata files that a cached commit lacks. Another program may have taken only some of them."""
    missing_names = _missing_metadata_files(model, folder)
    if not missing_names:
        return

    try:
        with explaining_hub_errors(model):
            _download_metadata_files(model, folder.name, _LOOKUP_SECONDS)
        # With the hub out of reach, the hub's client returns the folder as it is.
        missing_names = _missing_metadata_files(model, folder)
    except ModelError as error:
        logger.debug("Cannot complete %s", model, exc_info=error)

    if missing_names:
        logger.warning(
            "The cached copy of %s lacks %s, and the hub is out of reach, so it runs without.",
            model,
            " and ".join(missing_names),
        )


def download_adapter(adapter: str) -> Path:
    """Download a PEFT adapter, unless it is cached, and return its folder."""

    def download_config() -> str:
        try:
            return hf_hub_download(adapter, ADAPTER_CONFIG, tqdm_class=_NoProgressBar)
        except errors.RemoteEntryNotFoundError as error:
            raise ModelError(f"{adapter} has no {ADAPTER_CONFIG}. Name a PEFT adapter.") from error

    with explaining_hub_errors(adapter):
        config_path = try_to_load_from_cache(adapter, ADAPTER_CONFIG)
        if not isinstance(config_path, str):
            config_path = call_hub(adapter, _LOOKUP_SECONDS, download_config)

    folder = Path(config_path).parent
    for name in ADAPTER_WEIGHTS:
        if not has_any_file(folder, ADAPTER_WEIGHTS):
            download_file(adapter, name, commit=folder.name)
    return folder


def download_file(model: str, name: str, commit: str, *, progress: bool = False) -> bool:
    """Download one file, for however long that takes. Returns False if the commit has no such file."""
    progress_bar: type[tqdm] = _NoProgressBar
    if progress:
        progress_bar = _ProgressBar

    def download() -> str:
        return hf_hub_download(model, name, revision=commit, tqdm_class=progress_bar)

    with explaining_hub_errors(model):
        try:
            call_hub(model, math.inf, download)
        except errors.RemoteEntryNotFoundError:
            return False
    return True


def download_tensor_headers(model: str, commit: str, names: list[str]) -> TensorHeaders:
    """Read the headers of these weight files on the hub. The result is empty if the hub does not give the headers."""
    safetensors_names = [name for name in names if name.endswith(".safetensors")]

    def download_header(name: str) -> TensorHeaders:
        return parse_safetensors_file_metadata(model, name, revision=commit, timeout=_LOOKUP_SECONDS).tensors

    def download_all_headers() -> TensorHeaders:
        headers: TensorHeaders = {}
        with ThreadPoolExecutor(_HEADER_THREADS) as pool:
            for header in pool.map(download_header, safetensors_names):
                headers.update(header)
        return headers

    try:
        return call_hub(model, _LOOKUP_SECONDS, download_all_headers)
    except Exception as error:  # The download of the weights will say what is wrong.
        logger.debug("Cannot read the headers of %s", model, exc_info=error)
        return {}


def list_files(model: str, revision: str | None) -> list[str]:
    with explaining_hub_errors(model):
        return call_hub(model, _LOOKUP_SECONDS, lambda: list_repo_files(model, revision=revision))


def cached_snapshot(model: str, revision: str | None) -> Path | None:
    """Return the folder in which the hub's cache has its files of this revision. The folder's name is the commit."""
    with explaining_hub_errors(model):
        storage = Path(constants.HF_HUB_CACHE) / repo_folder_name(repo_id=model, repo_type="model")
        commit = revision or "main"
        reference = storage / "refs" / commit
        if reference.is_file():
            commit = reference.read_text().strip()

    folder = storage / "snapshots" / commit
    return folder if folder.is_dir() else None


def exists_on_hub(model: str, name: str, commit: str) -> bool:
    with explaining_hub_errors(model):
        return call_hub(model, _LOOKUP_SECONDS, lambda: file_exists(model, name, revision=commit))


def _download_metadata_files(model: str, commit: str, timeout_seconds: float) -> Path:
    def download() -> str:
        return snapshot_download(
            model, revision=commit, allow_patterns=_METADATA_PATTERNS, ignore_patterns=_SUBFOLDER_PATTERNS
        )

    with disable_progress_bars():
        return Path(call_hub(model, timeout_seconds, download))


def _missing_metadata_files(model: str, folder: Path) -> list[str]:
    """List the metadata files of which the cache has neither a copy nor a note that the commit lacks them."""
    commit = folder.name
    try:
        listing = get_cached_repo_tree(model, revision=commit)
        expected_names = [entry.path for entry in listing if _is_metadata_file(entry.path)]
    except errors.CachedRepoTreeNotFoundError:
        expected_names = _usual_metadata_files(folder)
    return [name for name in expected_names if try_to_load_from_cache(model, name, revision=commit) is None]


def _is_metadata_file(path: str) -> bool:
    if "/" in path:
        return False
    return any(fnmatch(path, pattern) for pattern in _METADATA_PATTERNS)


def _usual_metadata_files(folder: Path) -> list[str]:
    """List the files that a chat model usually has, for a cached commit whose listing on the hub is unknown."""
    if is_draft_head(folder):
        return []

    tokenizer_config = folder / "tokenizer_config.json"
    names = [tokenizer_config.name, GENERATION_CONFIG_FILE]
    has_inline_template = tokenizer_config.is_file() and b'"chat_template"' in tokenizer_config.read_bytes()
    if not has_inline_template:
        names.append("chat_template.jinja")
    return names


class _ProgressBar(tqdm):
    """A download bar that also shows in logs, where it is redrawn seldom."""

    def __init__(self, *args: object, **options: object) -> None:
        options["disable"] = False
        options["mininterval"] = 0.2 if os.isatty(_STDERR) else 10
        super().__init__(*args, **options)


class _NoProgressBar(tqdm):
    def __init__(self, *args: object, **options: object) -> None:
        options["disable"] = True
        super().__init__(*args, **options)
