"""Finds and checks a trained length head, without loading it."""

import os
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from rayspec.errors import ModelError
from rayspec.models.specs.model_spec import ModelSpec

FORMAT = "rayspec-length-head"
FORMAT_VERSION = 1
FILES = {"draft": "length_head.safetensors", "target": "probe.safetensors"}  # by whose state it reads


@dataclass(slots=True, frozen=True)
class LengthFile:
    path: str
    reads: str


def find_length_head(name: str, target: ModelSpec, head: ModelSpec | None) -> LengthFile:
    """Find the length head that `name` names, and check that it fits the models.

    `name` is a file, or a folder from `rayspec train`. `head` is the draft model, if it reads the target's hidden
    states. A folder's length head for that draft model is preferred to its probe of the target.
    """
    path = Path(os.path.expanduser(name)).resolve()
    if path.is_dir():
        path /= FILES["draft" if head and (path / FILES["draft"]).is_file() else "target"]
    advice = "Give routing.predictor the folder that `rayspec train` wrote, or a head in it."
    try:
        with safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            width = file.get_slice("centre").get_shape()[0] if metadata.get("format") == FORMAT else None
    except (OSError, SafetensorError) as error:
        raise ModelError(f"Cannot read the length head {path} ({error}). {advice}") from None
    if width is None:
        raise ModelError(f"{path} is not a length head. {advice}")
    if metadata["version"] != str(FORMAT_VERSION):
        raise ModelError(f"{path} has version {metadata['version']} of its format. Upgrade rayspec.")
    if metadata["reads"] == "draft" and not head:
        raise ModelError(
            f"{path} reads an EAGLE-3 head's state. Set draft.model to that head, or use {FILES['target']}."
        )
    if width != (head if head and metadata["reads"] == "draft" else target).hidden_size:
        raise ModelError(f"{path} was trained for {metadata['target']}. Train one for {target.source}.")
    return LengthFile(str(path), metadata["reads"])
