"""The headers of all of a GGUF model's files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy

from rayspec.errors import ModelError
from rayspec.models.hub.gguf.header import Header, TensorInfo, damaged_error, read_header


@dataclass(slots=True, frozen=True)
class GgufModel:
    """A model in one file or in several. The first file has the metadata, and each file has some of the tensors."""

    headers: list[Header]
    tensors: dict[str, TensorInfo]

    @classmethod
    def open(cls, paths: list[Path]) -> "GgufModel":
        for path in paths:
            if not path.exists():
                raise ModelError(f"{path} is missing on this node. Put all of the model's files on shared storage.")
        headers = [read_header(path) for path in paths]

        first = headers[0]
        num_parts = first.get("split.count") or 1
        if num_parts != len(paths):
            raise ModelError(
                f"{first.path} is one of {num_parts!r:.20} parts. Keep their names, like x-00001-of-00003.gguf."
            )
        for number, header in enumerate(headers):
            if header.get("split.no", number) != number:
                raise damaged_error(header.path, "it is another part than its name says")

        tensors = {tensor.name: tensor for header in headers for tensor in header.tensors}
        if len(tensors) != first.get("split.tensors.count", len(tensors)):
            raise damaged_error(first.path, "its parts come from different models")
        return cls(headers, tensors)

    @property
    def header(self) -> Header:
        return self.headers[0]

    @property
    def architecture(self) -> str:
        return str(self.header.require("general.architecture"))

    def get(self, key: str, default: Any = None) -> Any:
        """Return the value of one of the architecture's keys, such as `rope.freq_base`."""
        return self.header.get(f"{self.architecture}.{key}", default)

    def require(self, key: str) -> Any:
        return self.header.require(f"{self.architecture}.{key}")

    def read_floats(self, name: str) -> list[float]:
        """Read a small float32 tensor that belongs to the config, such as RoPE's factors."""
        tensor = self.tensors[name]
        path = next(header.path for header in self.headers if tensor in header.tensors)
        if tensor.type_name != "F32":
            raise damaged_error(path, f"{name} is not float32")
        return numpy.fromfile(path, numpy.float32, tensor.shape[-1], offset=tensor.offset).tolist()
