"""Writes a trained drafter as a checkpoint that the engine can load."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from rayspec.models.hub.folder import SINGLE_FILE


def save_drafter(folder: Path, config: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Write the config, and the weights in bfloat16. The weights' file appears last, and only once it is whole."""
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    stored = {
        name: each.detach().to("cpu", torch.bfloat16 if each.is_floating_point() else each.dtype)
        for name, each in tensors.items()
    }
    save_file(stored, unfinished := folder / "model.part", {"format": "pt", "rayspec_version": "1"})
    unfinished.replace(folder / SINGLE_FILE)
