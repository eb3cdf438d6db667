"""Switches an engine between two versions of its weights, and between two versions of an adapter."""

import json
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file

from rayspec.engine import Engine
from rayspec.models.hub.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from rayspec.models.weights.checkpoint import Checkpoint

ADAPTER = "rayspec-soak"

_FINAL_NORM = "model.norm.weight"  # Every native family has this tensor, and no format quantises it.
_RANK = 4
_FACTOR_SCALE = 0.05


class Swaps:
    """Each `swap_...` call loads the version that the engine does not have. The versions give different answers."""

    def __init__(self, engine: Engine, folder: Path) -> None:
        """The adapters are written in `folder`."""
        handle = engine._connection.handle
        manifest = handle.manifests["target"]
        shape, _ = manifest.tensors[_FINAL_NORM]
        norm = Checkpoint.of(handle.topology.target.spec).read(_FINAL_NORM, shape).clone()
        self._engine = engine
        self._norms = [norm, norm * torch.linspace(0.8, 1.2, len(norm), dtype=norm.dtype)]
        self._adapters = [_save_adapter(folder / str(seed), manifest.matrices, seed) for seed in range(2)]
        self.weights = 1  # The index of the version that is loaded.
        self.adapter = 1
        self.swap_weights()
        self.swap_adapter()

    @property
    def loaded(self) -> tuple[int, int]:
        return self.weights, self.adapter

    def swap_weights(self) -> None:
        self.weights = 1 - self.weights
        self._engine.update_weights({_FINAL_NORM: self._norms[self.weights]})

    def swap_adapter(self) -> None:
        self.adapter = 1 - self.adapter
        self._engine.add_lora(ADAPTER, self._adapters[self.adapter])

    def each_combination(self) -> Iterator[tuple[int, int]]:
        """Load each combination of the weights and the adapter in turn."""
        for swap in self.swap_weights, self.swap_adapter, self.swap_weights, self.swap_adapter:
            swap()
            yield self.loaded


def _save_adapter(folder: Path, matrices: dict[str, tuple[int, int]], seed: int) -> Path:
    """Write a random adapter of all these matrices, in PEFT's format."""
    generator = torch.Generator().manual_seed(seed)
    factors = {}
    for name, (outputs, inputs) in matrices.items():
        factors[f"{name}.lora_A.weight"] = _FACTOR_SCALE * torch.randn(_RANK, inputs, generator=generator)
        factors[f"{name}.lora_B.weight"] = _FACTOR_SCALE * torch.randn(outputs, _RANK, generator=generator)
    folder.mkdir()
    save_file(factors, folder / ADAPTER_WEIGHTS[0])
    (folder / ADAPTER_CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": _RANK, "lora_alpha": _RANK}))
    return folder
