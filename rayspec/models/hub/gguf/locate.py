"""Finds a GGUF model's files: on a local disk, in the hub's cache, or else on the hub."""

import os
import re
from pathlib import Path

from rayspec.errors import ModelError
from rayspec.models.hub.downloads import cached_snapshot, download_file, list_files
from rayspec.models.hub.folder import CONFIG_FILE
from rayspec.models.hub.gguf.types import unsupported_type_error
from rayspec.models.hub.locate import Location, is_local_path

_SUFFIX = ".gguf"
_PART = re.compile(r"(?P<stem>.+)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
# Repositories keep these files beside their models: vision towers, importance matrices and draft heads.
_HELPER_FILE = re.compile(r"mmproj|^imatrix|[-._]imatrix\.gguf$|^(mtp|eagle3|dflash|dspark)-", re.IGNORECASE)
# A file with such a name is refused before it is downloaded.
_TOO_FEW_BITS = re.compile(r"(?<![a-z0-9])(?P<type>[IT]?Q[123]_[0-9A-Z]+)", re.IGNORECASE)
_DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
_MAX_LISTED_FILES = 30


def is_gguf_name(model: str) -> bool:
    """Return whether a name is a GGUF file, a folder of them, `owner/repo:TAG`, or a repository named for GGUF."""
    path = Path(os.path.expanduser(model))
    if path.is_dir():
        return not (path / CONFIG_FILE).is_file() and bool(_model_files(os.listdir(path)))
    if path.is_file():
        return model.lower().endswith(_SUFFIX) or _starts_as_gguf(path)

    repository, colon, _ = model.partition(":")
    if is_local_path(repository):
        return model.lower().endswith(_SUFFIX)
    return bool(colon) or model.lower().endswith((_SUFFIX, "-gguf", "_gguf"))


def locate_gguf(model: str, revision: str | None) -> Location:
    """Find the model that a user names, and download it if this node lacks it.

    The location's name is the path of the model's first file or, on the hub, `owner/repo:` and that file's path.
    """
    repository, colon, tag = model.partition(":")
    path = Path(os.path.expanduser(model))
    is_file_name = not colon and model.lower().endswith(_SUFFIX)
    if path.exists() or is_local_path(repository) or is_file_name:
        return _locate_on_disk(model, path, revision)

    # A cached model stays at its commit. So a warm start needs no network, and the answers do not change.
    folder = cached_snapshot(repository, revision)
    cached_names = []
    if folder is not None:
        cached_names = [str(file.relative_to(folder)) for file in folder.rglob("*")]
    matches = _files_with_tag(_model_files(cached_names), tag or _DEFAULT_TAGS[0])

    if folder is not None and len(matches) == 1:
        return gguf_on_this_node(f"{repository}:{matches[0]}", folder.name)

    name = _choose_on_hub(repository, tag, revision)
    download_file(repository, name, revision or "main", progress=True)
    folder = cached_snapshot(repository, revision)
    if folder is None:
        raise ModelError(f"{repository} lost {name} while it was being downloaded. Try again.")
    return gguf_on_this_node(f"{repository}:{name}", folder.name)


def gguf_on_this_node(name: str, commit: str | None) -> Location:
    """Return the location of a model that has been located already, and download the files that this node lacks."""
    if commit is None:
        return Location(name, commit=None, folder=Path(name).parent)

    repository, _, first_file = name.partition(":")
    for file in part_names(first_file):
        folder = cached_snapshot(repository, commit)
        is_cached = folder is not None and (folder / file).is_file()
        if not is_cached and not download_file(repository, file, commit, progress=True):
            raise ModelError(
                f"{repository} lacks {file}, which is a part of the model. Use another file or repository."
            )

    folder = cached_snapshot(repository, commit)
    assert folder is not None
    return Location(name, commit, (folder / first_file).parent)


def part_names(name: str) -> list[str]:
    """Return the names of all the files of a model, given the name of any one of them."""
    match = _PART.fullmatch(name)
    if match is None:
        return [name]
    numbers = range(1, max(1, int(match["count"])) + 1)
    return [f"{match['stem']}-{number:05}-of-{match['count']}{match['suffix']}" for number in numbers]


def _locate_on_disk(model: str, path: Path, revision: str | None) -> Location:
    if not path.exists():
        raise ModelError(f"There is no file {model}. Give a GGUF file's path, or a hub name like owner/repo:Q4_K_M.")
    if revision is not None:
        raise ModelError(f"{model} is on a local disk, and only a hub model has a revision. Remove the revision.")

    if path.is_dir():
        names = _model_files(os.listdir(path))
        if len(names) > 1:
            raise ModelError(f"The folder {model} has several GGUF models. Give one of them: {_listed(names)}.")
        path = path / names[0]

    # The file may be a link into a cache, where the parts have other names. So only its folder is resolved.
    first_file = path.parent.resolve() / part_names(path.name)[0]
    return gguf_on_this_node(str(first_file), commit=None)


def _choose_on_hub(repository: str, tag: str, revision: str | None) -> str:
    """Return the first file of the repository's model that has this tag, or of its default model if there is no tag."""
    names = _model_files(list_files(repository, revision))
    if not names:
        raise ModelError(f"{repository} has no GGUF files. Name a repository that has, or remove the part after ':'.")

    matches: list[str] = []
    for wanted in [tag] if tag else _DEFAULT_TAGS:
        matches = matches or _files_with_tag(names, wanted)
    if not tag and not matches:
        matches = names

    if len(matches) != 1:
        problem = "several such files" if matches else f"no file for {tag!r:.60}"
        raise ModelError(f"{repository} has {problem}. Put one of these after the ':': {_listed(matches or names)}.")

    too_few_bits = _TOO_FEW_BITS.search(Path(matches[0]).name)
    if too_few_bits:
        raise unsupported_type_error(f"{repository}:{matches[0]}", too_few_bits["type"].upper())
    return matches[0]


def _model_files(names: list[str]) -> list[str]:
    """Return the name of each model's first file."""
    first_files = set()
    for name in names:
        file_name = Path(name).name
        is_hidden = file_name.startswith(".")  # macOS leaves such files beside others.
        if name.lower().endswith(_SUFFIX) and not is_hidden and not _HELPER_FILE.search(file_name):
            first_files.add(part_names(name)[0])
    return sorted(first_files)


def _files_with_tag(names: list[str], tag: str) -> list[str]:
    """Return the files that have this path, or whose names end with this tag, in any case.

    So F16 does not match BF16. Unsloth has a UD-Q4_K_M beside its Q4_K_M, so only a tag that ends in XL, which no other
    recipe does, may leave out the "UD-".
    """
    not_unsloths = "" if tag.upper().endswith("_XL") else "(?<!UD-)"
    ending = re.compile(rf"(^|[-._/]){not_unsloths}{re.escape(tag)}(-\d{{5}}-of-\d{{5}})?\.gguf$", re.IGNORECASE)
    return [name for name in names if name == part_names(tag)[0] or ending.search(name)]


def _starts_as_gguf(path: Path) -> bool:
    """Return whether a file begins as GGUF files do. Ollama keeps its models under names with no suffix."""
    try:
        with path.open("rb") as file:
            return file.read(4) == b"GGUF"
    except OSError:
        return False


def _listed(names: list[str]) -> str:
    return ", ".join(repr(name) for name in names[:_MAX_LISTED_FILES])
