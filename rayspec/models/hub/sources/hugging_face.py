"""A folder as `save_pretrained` writes it, on a local disk or on the Hugging Face Hub."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

from rayspec.errors import ModelError
from rayspec.models.hub.folder import (
    CONFIG_FILE,
    FAST_TOKENIZER_FILE,
    GENERATION_CONFIG_FILE,
    INDEX_FILE,
    SINGLE_FILE,
    TOKENIZER_FILES,
    JsonObject,
    has_any_file,
    read_json,
)
from rayspec.models.hub.locate import HeaderCheck, Location, download_weights, folder_on_this_node, locate
from rayspec.models.hub.sources.source import ModelSource
from rayspec.models.hub.weight_files import SafetensorsFile, WeightFile, open_weight_file
from rayspec.models.specs.hf_config import HfConfig

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_TOKENIZER_ADVICE = "Save the tokenizer beside the weights, with its tokenizer.json."


@dataclass(frozen=True)
class HuggingFaceSource(ModelSource):
    """A config.json, a tokenizer's files, and weights in safetensors or torch files."""

    format = "huggingface"

    @classmethod
    def recognises(cls, model: str) -> bool:
        """This source takes every name that no other source does, so its errors say what a model's name can be."""
        return True

    @classmethod
    def locate(cls, model: str, revision: str | None) -> Self:
        location = locate(model, revision)
        return cls(location.name, location.commit, location.folder)

    @classmethod
    def reopen(cls, name: str, revision: str | None) -> Self:
        return cls(name, revision, folder_on_this_node(name, revision))

    def read_config(self) -> JsonObject:
        return read_json(self.folder / CONFIG_FILE)

    def load_hf_config(self) -> HfConfig:
        from transformers import AutoConfig

        return AutoConfig.from_pretrained(self.folder, trust_remote_code=False)

    def read_generation_config(self) -> JsonObject | None:
        path = self.folder / GENERATION_CONFIG_FILE
        if not path.is_file():
            return None
        return read_json(path)

    def load_tokenizer(self) -> "PreTrainedTokenizerFast":
        from transformers import AutoTokenizer

        if not has_any_file(self.folder, TOKENIZER_FILES):
            raise ModelError(f"{self.name} has no tokenizer. {_TOKENIZER_ADVICE}")

        try:
            tokenizer = AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
        except Exception as error:
            message = f"Cannot load the tokenizer of {self.name} ({error!s:.200}). {_TOKENIZER_ADVICE}"
            raise ModelError(message) from error

        if getattr(tokenizer, "backend_tokenizer", None) is None:
            raise ModelError(f"The tokenizer of {self.name} is not one of the tokenizers library. {_TOKENIZER_ADVICE}")
        return tokenizer

    def serialized_tokenizer(self) -> bytes | None:
        path = self.folder / FAST_TOKENIZER_FILE
        if not path.is_file():
            return None
        return path.read_bytes()

    def weight_files(self, *, progress: bool = False, check: HeaderCheck | None = None) -> list[WeightFile]:
        location = Location(self.name, self.revision, self.folder)
        paths = download_weights(location, progress=progress, check=check)
        return [open_weight_file(path) for path in paths]

    def tensor_names(self) -> list[str] | None:
        try:
            if (self.folder / SINGLE_FILE).is_file():
                return SafetensorsFile(self.folder / SINGLE_FILE).names()
            return list(read_json(self.folder / INDEX_FILE)["weight_map"])
        except (ModelError, KeyError):
            return None  # If a file is damaged, loading the weights will say what is wrong.

    def transformers_folder(self) -> Path:
        self.weight_files()
        return self.folder


def load_tokenizer_of(name: str) -> "PreTrainedTokenizerFast":
    """Load the tokenizer of a hub model or in a folder, which need not hold a model."""
    folder = Path(os.path.expanduser(name))
    if folder.is_dir():
        return HuggingFaceSource(name, revision=None, folder=folder).load_tokenizer()
    return HuggingFaceSource.locate(name, revision=None).load_tokenizer()
