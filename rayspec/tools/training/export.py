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

    stored = {}
    for name, tensor in tensors.items():
        dtype = torch.bfloat16 if tensor.is_floating_point() else tensor.dtype
        stored[name] = tensor.detach().to("cpu", dtype)

    unfinished = folder / "model.part"
    save_file(stored, unfinished, {"format": "pt", "rayspec_version": "1"})
    unfinished.replace(folder / SINGLE_FILE)
