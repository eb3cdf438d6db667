"""Checks new weights against a model that is serving, and gives them as safetensors files."""

import dataclasses
import difflib
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import Parameter

from rayspec.errors import ModelError
from rayspec.models.hub.folder import ADAPTER_CONFIG
from rayspec.models.hub.locate import weight_files
from rayspec.models.hub.preflight import text_name
from rayspec.models.loading.block_config import describe_block_drafter
from rayspec.models.loading.description import describe
from rayspec.models.loading.eagle_config import describe_head
from rayspec.models.specs.leftovers import DECODER_PARTS, is_leftover
from rayspec.models.specs.manifest import TensorManifest
from rayspec.models.specs.model_spec import Attention, ModelSpec
from rayspec.models.weights.checkpoint import Checkpoint, is_finite

NamedTensors = Iterator[tuple[str, Tensor]]

_FILE_BYTES = 256 << 20  # of named tensors, which are held in memory until their file is written
_FLOATS = {"float64", "float32", "float16", "bfloat16"}  # any of them can stand for another
_EMBEDDING, _HEAD = _TIED = "model.embed_tokens.weight", "lm_head.weight"
# What DDP, torch.compile, FSDP and activation checkpointing add to a name, in whichever order they wrap the model.
_WRAPPER = r"(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
_WRAPPERS = re.compile(rf"^(module\.|{_WRAPPER})+|{_WRAPPER}")
_ONE_EXPERT = re.compile(r"(?P<prefix>.+\.experts)\.(?P<expert>\d+)\.(?P<matrix>gate|up|down)_proj\.weight")
_PEFT_NAME = re.compile(r"^base_model\.|\.(base_layer|lora_\w+|modules_to_save|original_module)\.")
_TEXT_PARTS = ("model.layers.", "model.embed_tokens", "model.norm", "model.per_layer_", "lm_head.")
# What a config can change without changing what the weights compute.
_INCIDENTAL = {"source", "revision", "config_digest", "updates", "superseded", "max_positions", "mtp_layers"}
_INCIDENTAL |= {"multimodal", "dtype"}


class Update:
    """New values for a model's tensors. Nothing of it may be used unless `files` has ended without an error."""

    def __init__(self, spec: ModelSpec, manifest: TensorManifest, uses_mtp: bool) -> None:
        self._spec, self._manifest, self._uses_mtp = spec, manifest, uses_mtp
        self._seen: set[str] = set()

    @property
    def is_whole(self) -> bool:
        """Whether it has replaced every tensor that is in use."""
        mtp = {name for name in self._manifest.tensors if name.startswith("mtp.") and self._uses_mtp}
        return not self._missing() and mtp <= self._seen

    def files(self, source: Any, scratch: Path) -> Iterator[Path]:
        """Yield safetensors files that hold `source`, a folder or named tensors. New files are written in `scratch`."""
        if isinstance(source, str | os.PathLike):
            yield from self._from_folder(Path(os.path.expanduser(source)), scratch)
            return
        yield from self._from_tensors(source, scratch)
        if not self._seen:
            raise ModelError("The update has no tensors. A generator of them can be used only once.")

    def _from_folder(self, folder: Path, scratch: Path) -> Iterator[Path]:
        paths = self._files_in(folder)
        tensors = dict(Checkpoint(str(folder), paths).items())
        names, stored = {*map(text_name, tensors)}, self._manifest.tensors.keys()
        same_layout = names <= stored and stored & _TIED <= names
        if same_layout and all(path.suffix == ".safetensors" for path in paths):
            yield from paths  # unchanged, so that they have the fingerprint of an engine that starts from this folder
            for name, tensor in tensors.items():
                self._check(text_name(name), tensor)
        else:
            used = {name: each for name, each in tensors.items() if not self._is_foreign(_stored_name(name))}
            yield from self._from_tensors(used, scratch)
        if missing := self._missing():
            raise ModelError(f"{folder} lacks {len(missing)} tensors, such as {missing[0]}. Save the whole model.")

    def _from_tensors(self, source: Any, scratch: Path) -> Iterator[Path]:
        return _write_files(self._checked(self._in_own_layout(_named_tensors(source))), scratch)

    def _files_in(self, folder: Path) -> list[Path]:
        if not folder.is_dir():
            raise ModelError(f"{folder} is not a folder. Give one that save_pretrained wrote, or named tensors.")
        if (folder / ADAPTER_CONFIG).is_file() and not (folder / "config.json").is_file():
            raise ModelError(f"{folder} is a LoRA adapter. Load it with add_lora, or merge it into its base model.")
        if (folder / "config.json").is_file():
            _require_same_architecture(self._spec, str(folder))
        return weight_files(str(folder), None)

    def _in_own_layout(self, tensors: NamedTensors) -> NamedTensors:
        """Tie the embedding, and stack or split the experts, as the model's own checkpoint does."""
        stored, embedding = self._manifest.tensors, None
        stacker = _ExpertStacker(self._manifest)
        for name, tensor in tensors:
            prefix, _, kind = name.rpartition(".")
            if name in _TIED and self._manifest.tied:
                if embedding is None:
                    embedding = tensor
                    yield from ((each, tensor) for each in _TIED if each in stored)
                elif not _same(embedding, tensor):
                    raise ModelError(f"{_HEAD} differs from {_EMBEDDING}, and the model ties them. Give equal ones.")
            elif name in stored:
                yield name, tensor
            elif kind in ("gate_up_proj", "down_proj") and f"{prefix}.0.down_proj.weight" in stored:
                yield from self._split_experts(name, tensor)
            elif (found := _ONE_EXPERT.fullmatch(name)) and f"{found['prefix']}.down_proj" in stored:
                yield from stacker.add(found, tensor)
            elif _PEFT_NAME.search(name):
                raise ModelError(
                    f"The update has {name!r:.200}, so it comes from a PEFT model. Save the adapter with "
                    "save_pretrained and load it with add_lora, or update with the merged weights: "
                    "copy.deepcopy(model).merge_and_unload().state_dict()."
                )
            elif not is_leftover(name) and self._is_text(name):
                near = difflib.get_close_matches(name, stored, 1, 0.8)
                advice = f"Did you mean {near[0]}?" if near else f"Its names are like {max(stored)}."
                raise ModelError(f"{self._spec.source} has no tensor {name!r:.200}. {advice}")
        stacker.require_complete()

    def _split_experts(self, name: str, stack: Tensor) -> NamedTensors:
        """Split a layer's `gate_up_proj` or `down_proj` [experts, outputs, inputs] into each expert's matrices."""
        prefix, _, kind = name.rpartition(".")
        count = self._spec.experts.count if self._spec.experts else 0
        if stack.dim() != 3 or len(stack) != count:
            raise ModelError(
                f"{name} has the shape {list(stack.shape)} in the update, and {self._spec.source} has {count} experts. "
                "Give all their matrices, whole."
            )
        matrices = kind.removesuffix("_proj").split("_")
        for matrix, part in zip(matrices, stack.tensor_split(len(matrices), 1), strict=True):
            for expert, tensor in enumerate(part):
                yield f"{prefix}.{expert}.{matrix}_proj.weight", tensor

    def _checked(self, tensors: NamedTensors) -> NamedTensors:
        for name, tensor in tensors:
            self._check(name, tensor)
            yield name, tensor

    def _check(self, name: str, tensor: Tensor) -> None:
        (shape, dtype), given = self._manifest.tensors[name], str(tensor.dtype).removeprefix("torch.")
        if name in self._seen:
            raise ModelError(f"The update has {name} twice. Give each tensor once.")
        self._seen.add(name)
        if is_leftover(name):
            return
        if tensor.shape != shape:
            raise ModelError(
                f"{name} has the shape {list(tensor.shape)} in the update, and {list(shape)} in {self._spec.source}. "
                "Give whole tensors, of the same architecture."
            )
        if given != dtype and not {given, dtype} <= _FLOATS:
            raise ModelError(f"{name} is {given} in the update, and {dtype} in {self._spec.source}. Convert it.")
        if not is_finite(tensor, getattr(torch, self._spec.dtype)):
            raise ModelError(
                f"{name} has values that are not finite in {self._spec.dtype}. Check the training run that made it."
            )

    def _is_text(self, name: str) -> bool:
        """False for a tensor of a multimodal model's other parts, such as its vision tower, which is dropped."""
        return not self._spec.multimodal or name.startswith(_TEXT_PARTS) or not name.startswith("model.")

    def _is_foreign(self, name: str) -> bool:
        """Whether a folder's tensor belongs to a module that loading ignores, such as a value head."""
        return name not in self._manifest.tensors and not self._is_in_model(name) and not _PEFT_NAME.search(name)

    def _is_in_model(self, name: str) -> bool:
        """Whether a tensor belongs to the text decoder. All of a draft head's tensors do."""
        if self._spec.multimodal:
            return name.startswith(_TEXT_PARTS)
        return self._spec.target is not None or name.startswith(DECODER_PARTS)

    def _missing(self) -> list[str]:
        """The tensors that the model needs and the update lacks. Trainers leave out an MTP head and other parts."""
        mixers = enumerate(each.mixer for each in self._spec.stack)
        borrowing = [index for index, each in mixers if isinstance(each, Attention) and each.source is not None]
        unused = tuple(f"model.layers.{index}.self_attn.{kind}_" for index in borrowing for kind in "kv")
        return [
            name
            for name in sorted(self._manifest.tensors.keys() - self._seen)
            if self._is_in_model(name) and not (name.startswith(unused) or is_leftover(name))
        ]


class _ExpertStacker:
    """Collects experts' matrices one by one, for a checkpoint that holds each layer's experts in two tensors."""

    def __init__(self, manifest: TensorManifest) -> None:
        self._manifest = manifest
        self._pending: defaultdict[str, dict[tuple[int, str], Tensor]] = defaultdict(dict)  # by the stacked name

    def add(self, found: re.Match[str], tensor: Tensor) -> NamedTensors:
        """Take the matrix whose name matched `_ONE_EXPERT`, and yield its stack if that is now complete."""
        expert, matrix = int(found["expert"]), found["matrix"]
        name = f"{found['prefix']}.{'down' if matrix == 'down' else 'gate_up'}_proj"
        (count, *_), _ = self._manifest.tensors[name]
        parts = self._pending[name]
        if expert >= count:
            raise ModelError(f"The update has {found[0]}, and the model has {count} experts. Number them from 0.")
        if (expert, matrix) in parts:
            raise ModelError(f"The update has {found[0]} twice. Give each tensor once.")
        parts[expert, matrix] = tensor
        if len(parts) < count * (1 if matrix == "down" else 2):
            return
        del self._pending[name]
        ordered = [parts[key] for key in sorted(parts)]  # by expert, and then gate before up
        if len({each.shape for each in ordered}) > 1 or tensor.dim() != 2:
            raise ModelError(
                f"The experts of {name} have unlike shapes. Give whole matrices, of the same architecture."
            )
        yield name, torch.stack(ordered).view(count, -1, tensor.shape[1])

    def require_complete(self) -> None:
        if self._pending:
            name = min(self._pending)
            raise ModelError(f"The model holds all the experts in {name}, and the update has only some. Give them all.")


def require_native(spec: ModelSpec, feature: str) -> None:
    if spec.fallback:
        raise ModelError(
            f"{spec.source} runs through transformers, and only the native families take {feature}. "
            "Save the changed model to a folder, and start an engine from that."
        )


def _named_tensors(source: Any) -> NamedTensors:
    """Yield a trainer's tensors whole and on the CPU, under the names that a checkpoint gives them."""
    advice = "Give a folder, a model's state_dict(), or pairs of a name and a tensor, as named_parameters() yields."
    if not isinstance(source, Iterable):
        raise ModelError(f"Cannot read weights from a {type(source).__name__}. {advice}")
    for pair in source.items() if isinstance(source, Mapping) else source:
        match pair:
            case (str(name), Tensor() as tensor) if not tensor.is_meta:
                whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor  # FSDP's DTensor
                # A generator may yield one buffer again and again, so its tensors are copied.
                stable = isinstance(source, dict | list) or isinstance(tensor, Parameter)
                yield _stored_name(name), whole.detach().to("cpu", copy=not stable)
            case _:
                raise ModelError(f"The update holds {pair!r:.100}, which is no named tensor with values. {advice}")


def _stored_name(name: str) -> str:
    return text_name(_WRAPPERS.sub("", name))


def _same(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and (one.data_ptr() == other.data_ptr() or torch.equal(one, other.to(one)))


def _write_files(tensors: NamedTensors, folder: Path) -> Iterator[Path]:
    for number in itertools.count():
        held, storages, size = {}, set(), 0
        for name, tensor in tensors:
            storage = tensor.untyped_storage().data_ptr()  # safetensors refuses two tensors that share memory
            held[name] = (tensor.clone() if storage in storages else tensor).contiguous()
            storages.add(storage)
            if (size := size + tensor.nbytes) >= _FILE_BYTES:
                break
        if not held:
            return
        save_file(held, path := folder / f"{number}.safetensors")
        yield path


def _require_same_architecture(spec: ModelSpec, folder: str) -> None:
    if spec.target:
        other = (describe_block_drafter if spec.block else describe_head)(folder, spec.target, None)
    else:
        other = describe(folder, spec.dtype, context=spec.max_positions).spec
    for name in (each.name for each in dataclasses.fields(spec) if each.name not in _INCIDENTAL):
        if other is None or getattr(other, name) != getattr(spec, name):
            part = "its layers, such as their sizes or their RoPE" if name == "stack" else name
            raise ModelError(
                f"The config.json of {folder} differs from that of {spec.source} in {part}. "
                "An update changes only the weights: start a new engine for this model."
            )
