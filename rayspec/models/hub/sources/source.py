"""The interface through which a model's config, tokenizer and tensors are read, wherever they come from."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Self

from rayspec.models.hub.folder import JsonObject
from rayspec.models.hub.locate import HeaderCheck
from rayspec.models.hub.weight_files import WeightFile
from rayspec.models.specs.hf_config import HfConfig

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


@dataclass(frozen=True)
class ModelSource(ABC):
    """A model's files in one format, presented as transformers would have them.

    A subclass's module must import neither torch nor transformers at its top, because the router imports it.
    """

    format: ClassVar[str]  # This is the subclass's key in `SOURCES`, and goes into `ModelSpec.source_format`.

    name: str  # This is a hub name or an absolute path, and goes into `ModelSpec.source`.
    revision: str | None  # This is the commit of a hub model, and goes into `ModelSpec.revision`.
    folder: Path  # The model's files lie in this folder on this node, once they have been downloaded.

    @classmethod
    @abstractmethod
    def recognises(cls, model: str) -> bool:
        """Return whether this class is the one to locate the model that a user names."""

    @classmethod
    @abstractmethod
    def locate(cls, model: str, revision: str | None) -> Self:
        """Find the model that a user names, and pin it to a commit. This downloads no weights that it need not."""

    @classmethod
    @abstractmethod
    def reopen(cls, name: str, revision: str | None) -> Self:
        """Find on this node the model to which `locate` gave this name and revision, perhaps on another node."""

    @abstractmethod
    def read_config(self) -> JsonObject:
        """Return the config, with the keys of transformers' config.json. The fingerprint has its digest."""

    @abstractmethod
    def load_hf_config(self) -> HfConfig:
        """Return the config as transformers reads it, with its defaults. This may raise any of transformers' errors."""

    @abstractmethod
    def read_generation_config(self) -> JsonObject | None:
        """Return any end tokens and sampling defaults, with the keys of generation_config.json."""

    @abstractmethod
    def load_tokenizer(self) -> "PreTrainedTokenizerFast":
        """Return the tokenizer, with its chat template. It must have a back end from the tokenizers library."""

    @abstractmethod
    def serialized_tokenizer(self) -> bytes | None:
        """Return the tokenizer as it is stored, or None if that is not quick. Equal bytes mean equal token ids."""

    @abstractmethod
    def weight_files(self, *, progress: bool = False, check: HeaderCheck | None = None) -> list[WeightFile]:
        """Return the files of the model's tensors, and download those that this node lacks.

        `check` sees the safetensors headers of the files that are to be downloaded, before the download starts.
        """

    @abstractmethod
    def tensor_names(self) -> list[str] | None:
        """List the model's tensors without the network, or return None if that needs the weights to be downloaded."""

    @abstractmethod
    def transformers_folder(self) -> Path:
        """Return a folder from which transformers can load the whole model, or raise ModelError if there is none.

        This downloads any weights that the node lacks.
        """

    def has_same_tokenizer_as(self, other: "ModelSource") -> bool:
        """Return whether two models are known to have the same tokenizer, without the time of loading either."""
        serialized = self.serialized_tokenizer()
        return serialized is not None and serialized == other.serialized_tokenizer()
