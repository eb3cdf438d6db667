"""Checks new weights against a model that is serving, and gives them as safetensors files."""

import dataclasses
import difflib
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from rayspec.errors import ModelError
from rayspec.models.hub.folder import ADAPTER_CONFIG, CONFIG_FILE
from rayspec.models.hub.preflight import text_name
from rayspec.models.hub.sources.hugging_face import HuggingFaceSource
from rayspec.models.hub.weight_files import WeightFile
from rayspec.models.loading.block_config import describe_block_drafter
from rayspec.models.loading.description import describe
from rayspec.models.loading.eagle_config import describe_head
from rayspec.models.loading.trainer_tensors import ExpertConverter, NamedTensors, checkpoint_name, read_trainer_tensors
from rayspec.models.specs.manifest import TensorManifest
from rayspec.models.specs.model_spec import ModelSpec
from rayspec.models.specs.tensor_names import (
    DECODER_PREFIXES,
    EMBEDDING_WEIGHT,
    LM_HEAD_WEIGHT,
    MTP_PREFIX,
    is_ignored_tensor,
)
from rayspec.models.weights.checkpoint import Checkpoint, dtype_name, is_finite

_FILE_BYTES = 256 << 20  # Named tensors are kept in memory until they fill a file of this size.
_FLOAT_DTYPES = {"float64", "float32", "float16", "bfloat16"}  # Any of these dtypes can stand for another.
_TIED_WEIGHTS = (EMBEDDING_WEIGHT, LM_HEAD_WEIGHT)
_PEFT_NAME = re.compile(r"^base_model\.|\.(base_layer|lora_\w+|modules_to_save|original_module)\.")
# In a multimodal model, the names of the text decoder's tensors begin with these prefixes.
_TEXT_PREFIXES = ("model.layers.", "model.embed_tokens", "model.norm", "model.per_layer_", "lm_head.")
# These fields of a `ModelSpec` can change without changing what the weights compute.
_INCIDENTAL_FIELDS = {
    "source",
    "source_format",
    "revision",
    "config_digest",
    "updates",
    "superseded",
    "max_positions",
    "mtp_layers",
    "multimodal",
    "dtype",
    "quantized_kv",
}


class Update:
    """New values for a model's tensors. No file of the update may be used unless `files` ends without an error."""

    def __init__(self, spec: ModelSpec, manifest: TensorManifest, uses_mtp: bool) -> None:
        self._spec = spec
        self._manifest = manifest
        self._uses_mtp = uses_mtp
        self._updated_names: set[str] = set()

    @property
    def is_whole(self) -> bool:
        """Whether the update has replaced every tensor that is in use."""
        if self._missing_names():
            return False
        if not self._uses_mtp:
            return True
        mtp_names = {name for name in self._manifest.tensors if name.startswith(MTP_PREFIX)}
        return mtp_names <= self._updated_names

    def files(self, source: object, scratch: Path) -> Iterator[Path]:
        """Yield safetensors files that hold `source`, a folder or named tensors. New files are written in `scratch`."""
        if isinstance(source, str | os.PathLike):
            yield from self._files_from_folder(Path(os.path.expanduser(source)), scratch)
            return

        yield from self._files_from_tensors(source, scratch)
        if not self._updated_names:
            raise ModelError("The update has no tensors. A generator of them can be used only once.")

    def _files_from_folder(self, folder: Path, scratch: Path) -> Iterator[Path]:
        files = self._open_folder(folder)
        tensors = dict(Checkpoint(str(folder), files).items())

        is_safetensors = all(file.path.suffix == ".safetensors" for file in files)
        if is_safetensors and self._is_checkpoint_layout({text_name(key) for key in tensors}):
            # The files are used unchanged, so that they have the fingerprint of an engine that starts from this folder.
            yield from (file.path for file in files)
            for key, tensor in tensors.items():
                self._check_and_record(text_name(key), tensor)
        else:
            used = {key: tensor for key, tensor in tensors.items() if not self._is_foreign(checkpoint_name(key))}
            yield from self._files_from_tensors(used, scratch)

        missing = self._missing_names()
        if missing:
            raise ModelError(f"{folder} lacks {len(missing)} tensors, such as {missing[0]}. Save the whole model.")

    def _open_folder(self, folder: Path) -> list[WeightFile]:
        """Return the weight files of a folder from `save_pretrained`, which need not have a config."""
        if not folder.is_dir():
            raise ModelError(f"{folder} is not a folder. Give one that save_pretrained wrote, or named tensors.")

        if (folder / CONFIG_FILE).is_file():
            _require_same_architecture(self._spec, str(folder))
        elif (folder / ADAPTER_CONFIG).is_file():
            raise ModelError(f"{folder} is a LoRA adapter. Load it with add_lora, or merge it into its base model.")
        return HuggingFaceSource.reopen(str(folder), revision=None).weight_files()

    def _is_checkpoint_layout(self, names: set[str]) -> bool:
        """Return whether the model's checkpoint has all these tensors, and no embedding or output head besides them."""
        stored_names = self._manifest.tensors.keys()
        stored_embeddings = stored_names & _TIED_WEIGHTS
        return names <= stored_names and stored_embeddings <= names

    def _files_from_tensors(self, source: object, scratch: Path) -> Iterator[Path]:
        tensors = self._to_checkpoint_layout(read_trainer_tensors(source))
        return _write_files(self._checked(tensors), scratch)

    def _to_checkpoint_layout(self, tensors: NamedTensors) -> NamedTensors:
        """Tie the embedding, and stack or split the experts, as the model's own checkpoint does."""
        stored = self._manifest.tensors
        experts = ExpertConverter(self._spec, self._manifest)
        tied_tensor = None

        for name, tensor in tensors:
            if name in _TIED_WEIGHTS and self._manifest.tied:
                if tied_tensor is None:
                    tied_tensor = tensor
                    yield from ((tied_name, tensor) for tied_name in _TIED_WEIGHTS if tied_name in stored)
                elif not _has_equal_values(tied_tensor, tensor):
                    raise ModelError(
                        f"{LM_HEAD_WEIGHT} differs from {EMBEDDING_WEIGHT}, and the model ties them. Give equal ones."
                    )
                continue

            if name in stored:
                yield name, tensor
                continue

            expert_tensors = experts.convert(name, tensor)
            if expert_tensors is None:
                self._require_droppable(name)
            else:
                yield from expert_tensors

        experts.require_complete()

    def _require_droppable(self, name: str) -> None:
        """Refuse a tensor that the model lacks, unless loading would ignore that tensor too."""
        if _PEFT_NAME.search(name):
            raise ModelError(
                f"The update has {name!r:.200}, so it comes from a PEFT model. Save the adapter with "
                "save_pretrained and load it with add_lora, or update with the merged weights: "
                "copy.deepcopy(model).merge_and_unload().state_dict()."
            )
        if is_ignored_tensor(name) or self._is_in_other_modality(name):
            return

        stored_names = self._manifest.tensors
        similar_names = difflib.get_close_matches(name, stored_names, n=1, cutoff=0.8)
        advice = f"Its names are like {max(stored_names)}."
        if similar_names:
            advice = f"Did you mean {similar_names[0]}?"
        raise ModelError(f"{self._spec.source} has no tensor {name!r:.200}. {advice}")

    def _checked(self, tensors: NamedTensors) -> NamedTensors:
        for name, tensor in tensors:
            self._check_and_record(name, tensor)
            yield name, tensor

    def _check_and_record(self, name: str, tensor: Tensor) -> None:
        """Refuse a tensor that cannot replace the model's tensor of this name, or else count it as replaced."""
        if name in self._updated_names:
            raise ModelError(f"The update has {name} twice. Give each tensor once.")
        self._updated_names.add(name)
        if is_ignored_tensor(name):
            return

        model = self._spec.source
        stored = self._manifest.tensors[name]
        if tensor.shape != stored.shape:
            raise ModelError(
                f"{name} has the shape {list(tensor.shape)} in the update, and {list(stored.shape)} in {model}. "
                "Give whole tensors, of the same architecture."
            )

        dtype = dtype_name(tensor.dtype)
        are_both_floats = dtype in _FLOAT_DTYPES and stored.dtype in _FLOAT_DTYPES
        if dtype != stored.dtype and not are_both_floats:
            raise ModelError(f"{name} is {dtype} in the update, and {stored.dtype} in {model}. Convert it.")

        if not is_finite(tensor, getattr(torch, self._spec.dtype)):
            raise ModelError(
                f"{name} has values that are not finite in {self._spec.dtype}. Check the training run that made it."
            )

    def _is_in_other_modality(self, name: str) -> bool:
        """Return whether a tensor belongs to a part of a multimodal model that is not loaded, like a vision tower."""
        return self._spec.multimodal and name.startswith("model.") and not name.startswith(_TEXT_PREFIXES)

    def _is_foreign(self, name: str) -> bool:
        """Return whether a folder's tensor belongs to a module that loading ignores, such as a value head."""
        if name in self._manifest.tensors or self._is_in_decoder(name):
            return False
        return _PEFT_NAME.search(name) is None

    def _is_in_decoder(self, name: str) -> bool:
        """Return whether a tensor belongs to the text decoder. All of a draft head's tensors do."""
        if self._spec.multimodal:
            return name.startswith(_TEXT_PREFIXES)
        return self._spec.target is not None or name.startswith(DECODER_PREFIXES)

    def _missing_names(self) -> list[str]:
        """List the tensors that the model needs and the update lacks. Trainers omit an MTP head and other parts."""
        # A checkpoint can have keys and values for the layers that share another layer's KV.
        unused_prefixes: tuple[str, ...] = ()
        for layer_index, attention in self._spec.attention_layers.items():
            if attention.shares_kv:
                prefix = f"model.layers.{layer_index}.self_attn"
                unused_prefixes += (f"{prefix}.k_", f"{prefix}.v_")

        missing = []
        for name in sorted(self._manifest.tensors.keys() - self._updated_names):
            is_unused = name.startswith(unused_prefixes) or is_ignored_tensor(name)
            if self._is_in_decoder(name) and not is_unused:
                missing.append(name)
        return missing


def require_native(spec: ModelSpec, feature: str) -> None:
    """Refuse a feature, such as updates or adapters, for a model that runs through transformers."""
    if spec.fallback:
        raise ModelError(
            f"{spec.source} runs through transformers, and only the native families take {feature}. "
            "Save the changed model to a folder, and start an engine from that."
        )


def require_updatable(spec: ModelSpec) -> None:
    """Refuse an update of a quantised GGUF model, whose blocks no trainer has."""
    if spec.quantization is not None and spec.quantization.layout == "gguf":
        raise ModelError(
            f"{spec.source} is a quantised GGUF file, whose weights cannot be updated. Start the engine from the "
            "model's 16-bit checkpoint, with target.quantize if it should be quantised."
        )


def _has_equal_values(tensor: Tensor, other: Tensor) -> bool:
    if tensor.shape != other.shape:
        return False
    return tensor.data_ptr() == other.data_ptr() or torch.equal(tensor, other.to(tensor))


def _write_files(tensors: NamedTensors, folder: Path) -> Iterator[Path]:
    """Write the tensors to numbered files, and yield each file as soon as it is full."""
    for file_number in itertools.count():
        file_tensors = _take_one_file(tensors)
        if not file_tensors:
            return
        path = folder / f"{file_number}.safetensors"
        save_file(file_tensors, path)
        del file_tensors  # The tensors are freed before the next file's tensors are collected.
        yield path


def _take_one_file(tensors: NamedTensors) -> dict[str, Tensor]:
    """Take tensors from the iterator until they fill a file, or until the iterator ends."""
    file_tensors = {}
    storages = set()
    num_bytes = 0

    for name, tensor in tensors:
        # safetensors refuses two tensors that share memory.
        storage = tensor.untyped_storage().data_ptr()
        if storage in storages:
            tensor = tensor.clone()
        storages.add(storage)

        file_tensors[name] = tensor.contiguous()
        num_bytes += tensor.nbytes
        if num_bytes >= _FILE_BYTES:
            break
    return file_tensors


def _require_same_architecture(spec: ModelSpec, folder: str) -> None:
    """Refuse a folder whose config describes another model than `spec` does."""
    if spec.target is None:
        new_spec: ModelSpec | None = describe(folder, spec.dtype, context=spec.max_positions).spec
    elif spec.block is not None:
        new_spec = describe_block_drafter(folder, spec.target)
    else:
        new_spec = describe_head(folder, spec.target)

    for field in dataclasses.fields(spec):
        if field.name in _INCIDENTAL_FIELDS:
            continue
        if new_spec is not None and getattr(new_spec, field.name) == getattr(spec, field.name):
            continue

        difference = field.name
        if field.name == "stack":
            difference = "its layers, such as their sizes or their RoPE"
        raise ModelError(
            f"The config.json of {folder} differs from that of {spec.source} in {difference}. "
            "An update changes only the weights: start a new engine for this model."
        )
