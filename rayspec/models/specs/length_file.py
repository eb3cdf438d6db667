"""Finds and checks a trained length head, without loading its weights."""

import os
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from rayspec.errors import ModelError
from rayspec.models.specs.model_spec import ModelSpec

FORMAT = "rayspec-length-head"
FORMAT_VERSION = 1
# The key is the model whose hidden state the length head in the file reads.
FILES = {"draft": "length_head.safetensors", "target": "probe.safetensors"}

_ADVICE = "Give routing.predictor the folder that `rayspec train` wrote, or a head in it."


@dataclass(slots=True, frozen=True)
class LengthFile:
    """The file of a length head that fits the engine's models."""

    path: str
    reads: str  # The length head reads the hidden state of this model: "draft" or "target".


@dataclass(slots=True, frozen=True)
class _Header:
    """What the header of a length head's file says."""

    reads: str
    hidden_size: int
    trained_for: str  # This is the name of the target.


def find_length_head(name: str, target: ModelSpec, head: ModelSpec | None) -> LengthFile:
    """Find the length head that `name` names, and check that it fits the models.

    `name` is a file, or a folder from `rayspec train`. `head` is the draft model, if the draft model reads the
    target's hidden states. A folder's length head for that draft model is preferred to its probe of the target.
    """
    path = Path(os.path.expanduser(name)).resolve()
    if path.is_dir():
        if head is not None and (path / FILES["draft"]).is_file():
            path /= FILES["draft"]
        else:
            path /= FILES["target"]

    header = _read_header(path)
    model = target
    if header.reads == "draft":
        if head is None:
            raise ModelError(
                f"{path} reads an EAGLE-3 head's state. Set draft.model to that head, or use {FILES['target']}."
            )
        model = head

    if header.hidden_size != model.hidden_size:
        raise ModelError(f"{path} was trained for {header.trained_for}. Train one for {target.source}.")
    return LengthFile(str(path), header.reads)


def _read_header(path: Path) -> _Header:
    try:
        with safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise ModelError(f"{path} is not a length head. {_ADVICE}")
            hidden_size = file.get_slice("centre").get_shape()[0]
    except (OSError, SafetensorError) as error:
        raise ModelError(f"Cannot read the length head {path} ({error}). {_ADVICE}") from None

    if metadata["version"] != str(FORMAT_VERSION):
        raise ModelError(f"{path} has version {metadata['version']} of its format. Upgrade rayspec.")
    return _Header(reads=metadata["reads"], hidden_size=hidden_size, trained_for=metadata["target"])
