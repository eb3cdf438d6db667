"""A model in one GGUF file or several, on a local disk or on the Hugging Face Hub.

The modules that need the `gguf` package are imported only for such a model, so that gpucheck runs without it.
"""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

from rayspec.errors import ModelError
from rayspec.models.hub.folder import JsonObject
from rayspec.models.hub.gguf.locate import gguf_on_this_node, is_gguf_name, locate_gguf, part_names
from rayspec.models.hub.locate import HeaderCheck
from rayspec.models.hub.sources.source import ModelSource
from rayspec.models.hub.weight_files import WeightFile
from rayspec.models.specs.hf_config import HfConfig

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

    from rayspec.models.hub.gguf.model import GgufModel

# Each key of generation_config.json has this name under `general.sampling`.
_SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_FLOAT32_DIGITS = 6


@dataclass(frozen=True)
class GgufSource(ModelSource):
    """A GGUF file has its config and its tokenizer beside its tensors, so locating one downloads it whole."""

    format = "gguf"

    @classmethod
    def recognises(cls, model: str) -> bool:
        return is_gguf_name(model)

    @classmethod
    def locate(cls, model: str, revision: str | None) -> Self:
        source = cls(*locate_gguf(model, revision))
        source.weight_files()  # This refuses a file whose tensors could not be loaded.
        return source

    @classmethod
    def reopen(cls, name: str, revision: str | None) -> Self:
        return cls(*gguf_on_this_node(name, revision))

    def read_config(self) -> JsonObject:
        from rayspec.models.hub.gguf.config import config_of

        return config_of(self._model)

    def load_hf_config(self) -> HfConfig:
        from transformers import AutoConfig

        return AutoConfig.for_model(**self.read_config())

    def read_generation_config(self) -> JsonObject:
        from rayspec.models.hub.gguf.tokenizer import end_tokens_of

        header = self._model.header
        config: JsonObject = {"eos_token_id": end_tokens_of(header)}
        for name, key in _SAMPLING_KEYS.items():
            value = header.get(f"general.sampling.{key}")
            if isinstance(value, int | float):
                config[name] = round(value, _FLOAT32_DIGITS)  # The file has 0.7 as 0.699999988.
        return config

    def load_tokenizer(self) -> "PreTrainedTokenizerFast":
        from rayspec.models.hub.gguf.tokenizer import tokenizer_of

        return tokenizer_of(self._model.header)

    def serialized_tokenizer(self) -> bytes | None:
        tokens = self._model.header.metadata.get("tokenizer.ggml.tokens")
        return getattr(tokens, "data", None)

    def weight_files(self, *, progress: bool = False, check: HeaderCheck | None = None) -> list[WeightFile]:
        from rayspec.models.hub.gguf.views import views_of
        from rayspec.models.hub.gguf.weight_file import GgufFile

        model = self._model
        config = self.read_config()
        return [GgufFile(header.path, views_of(header, model.architecture, config)) for header in model.headers]

    def tensor_names(self) -> list[str]:
        return [name for file in self.weight_files() for name in file.names()]

    def transformers_folder(self) -> Path:
        raise ModelError(f"{self.name} is a GGUF file, and this needs transformers. Use its safetensors checkpoint.")

    @functools.cached_property
    def _model(self) -> "GgufModel":
        from rayspec.models.hub.gguf.model import GgufModel

        first_file = self.name
        if self.revision is not None:
            _, _, first_file = self.name.partition(":")
        return GgufModel.open([self.folder / name for name in part_names(Path(first_file).name)])
