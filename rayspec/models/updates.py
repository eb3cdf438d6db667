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
from rayspec.models.checkpoint import Checkpoint
from rayspec.models.description import describe
from rayspec.models.heads.block_config import describe_block_drafter
from rayspec.models.heads.eagle_config import describe_head
from rayspec.models.hub import ADAPTER_CONFIG, weight_files
from rayspec.models.outline import Outline
from rayspec.models.preflight import text_name
from rayspec.models.spec import Attention, ModelSpec
from rayspec.models.weights import HARMLESS

Named = Iterator[tuple[str, Tensor]]

_FILE_BYTES = 256 << 20  # of named tensors, which are held in memory until their file is written
_FLOATS = {"float64", "float32", "float16", "bfloat16"}  # any of them can stand for another
_EMBEDDING, _HEAD = _TIED = "model.embed_tokens.weight", "lm_head.weight"
_WRAPPERS = re.compile(r"^(module\.)+|(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")  # torch's
_ONE_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")
_TEXT_PARTS = ("model.layers.", "model.embed_tokens", "model.norm", "model.per_layer_", "lm_head.")
# What a config can change without changing what the weights compute.
_INCIDENTAL = {"source", "revision", "config_digest", "updates", "superseded", "max_positions", "mtp_layers"}
_INCIDENTAL |= {"multimodal", "dtype"}


class Update:
    """New values for a model's tensors. Nothing of it may be used unless `files` has ended without an error."""

    def __init__(self, spec: ModelSpec, outline: Outline, uses_mtp: bool) -> None:
        self._spec, self._outline, self._uses_mtp = spec, outline, uses_mtp
        self._seen: set[str] = set()

    @property
    def is_whole(self) -> bool:
        """Whether it has replaced every tensor that is in use."""
        mtp = {name for name in self._outline.tensors if name.startswith("mtp.") and self._uses_mtp}
        return not self._missing() and mtp <= self._seen

    def files(self, source: Any, scratch: Path) -> Iterator[Path]:
        """Yield files with the tensors of a folder, or with named tensors. Those are written in `scratch`."""
        if not isinstance(source, str | os.PathLike):
            yield from _written(self._checked(self._in_own_layout(_named(source))), scratch)
            if not self._seen:
                raise ModelError("The update has no tensors. A generator of them can be used only once.")
            return
        paths = self._files_in(folder := Path(source).expanduser())
        tensors = dict(Checkpoint(str(folder), paths).items())
        names, stored = {*map(text_name, tensors)}, self._outline.tensors.keys()
        as_stored = names <= stored and stored & _TIED <= names and all(e.suffix == ".safetensors" for e in paths)
        if as_stored:  # so that they have the fingerprint of an engine that starts from this folder
            yield from paths
            for name, tensor in tensors.items():
                self._check(text_name(name), tensor)
        else:
            yield from _written(self._checked(self._in_own_layout(_named(tensors))), scratch)
        if missing := self._missing():
            raise ModelError(f"{folder} lacks {len(missing)} tensors, such as {missing[0]}. Save the whole model.")

    def _files_in(self, folder: Path) -> list[Path]:
        if not folder.is_dir():
            raise ModelError(f"{folder} is not a folder. Give one that save_pretrained wrote, or named tensors.")
        if (folder / ADAPTER_CONFIG).is_file() and not (folder / "config.json").is_file():
            raise ModelError(f"{folder} is a LoRA adapter. Load it with add_lora, or merge it into its base model.")
        if (folder / "config.json").is_file():
            _require_same_architecture(self._spec, str(folder))
        return weight_files(str(folder), None)

    def _in_own_layout(self, tensors: Named) -> Named:
        """Tie the embedding, and stack or split the experts, as the model's own checkpoint does."""
        stored, embedding = self._outline.tensors, None
        experts: defaultdict[str, dict[tuple[int, bool], Tensor]] = defaultdict(dict)
        for name, tensor in tensors:
            prefix, _, kind = name.rpartition(".")
            if name in _TIED and self._outline.tied:
                if embedding is None:
                    embedding = tensor
                    yield from ((each, tensor) for each in _TIED if each in stored)
                elif not _same(embedding, tensor):
                    raise ModelError(f"{_HEAD} differs from {_EMBEDDING}, and the model ties them. Give equal ones.")
            elif name in stored:
                yield name, tensor
            elif kind in ("gate_up_proj", "down_proj") and f"{prefix}.0.down_proj.weight" in stored:
                halves = zip(("gate", "up"), tensor.chunk(2, 1), strict=True) if "up" in kind else [("down", tensor)]
                for half, stack in halves:
                    yield from ((f"{prefix}.{n}.{half}_proj.weight", each) for n, each in enumerate(stack))
            elif (found := _ONE_EXPERT.fullmatch(name)) and f"{found[1]}.down_proj" in stored:
                parts = experts[name := f"{found[1]}.{'down' if found[3] == 'down' else 'gate_up'}_proj"]
                parts[int(found[2]), found[3] == "up"], count = tensor, stored[name][0][0]
                if len(parts) == count * (1 if found[3] == "down" else 2):
                    yield name, _stacked(name, [each for _, each in sorted(experts.pop(name).items())], count)
            elif not name.endswith(HARMLESS) and self._is_text(name):
                near = difflib.get_close_matches(name, stored, 1, 0.8)
                advice = f"Did you mean {near[0]}?" if near else f"Its names are like {max(stored)}."
                raise ModelError(f"{self._spec.source} has no tensor {name!r:.200}. {advice}")
        for name in experts:
            raise ModelError(f"The model holds all the experts in {name}, and the update has only some. Give them all.")

    def _checked(self, tensors: Named) -> Named:
        for name, tensor in tensors:
            self._check(name, tensor)
            yield name, tensor

    def _check(self, name: str, tensor: Tensor) -> None:
        (shape, dtype), given = self._outline.tensors[name], str(tensor.dtype).removeprefix("torch.")
        if name in self._seen:
            raise ModelError(f"The update has {name} twice. Give each tensor once.")
        if tensor.shape != shape:
            raise ModelError(
                f"{name} has the shape {list(tensor.shape)} in the update, and {list(shape)} in {self._spec.source}. "
                "Give whole tensors, of the same architecture."
            )
        if given != dtype and not {given, dtype} <= _FLOATS:
            raise ModelError(f"{name} is {given} in the update, and {dtype} in {self._spec.source}. Convert it.")
        if given in _FLOATS and not is_finite(tensor):
            raise ModelError(f"{name} has values that are not finite. Check the training run that made it.")
        self._seen.add(name)

    def _is_text(self, name: str) -> bool:
        return not self._spec.multimodal or name.startswith(_TEXT_PARTS) or not name.startswith("model.")

    def _missing(self) -> list[str]:
        """The tensors that the model needs and the update lacks. Trainers leave out an MTP head and other parts."""
        mixers = enumerate(each.mixer for each in self._spec.stack)
        borrowing = [index for index, each in mixers if isinstance(each, Attention) and each.source is not None]
        unused = ("mtp.", *(f"model.layers.{index}.self_attn.{kind}_" for index in borrowing for kind in "kv"))
        return [
            name
            for name in sorted(self._outline.tensors.keys() - self._seen)
            if not (name.startswith(unused) or name.endswith(HARMLESS))
            if name.startswith(_TEXT_PARTS) or not self._spec.multimodal
        ]


def require_native(spec: ModelSpec, feature: str) -> None:
    if spec.fallback:
        raise ModelError(
            f"{spec.source} runs through transformers, and only the native families take {feature}. "
            "Save the changed model to a folder, and start an engine from that."
        )


def is_finite(tensor: Tensor) -> bool:
    return not tensor.numel() or all(each.isfinite() for each in tensor.aminmax())  # it makes no mask


def _named(source: Any) -> Named:
    advice = "Give a folder, a model's state_dict(), or pairs of a name and a tensor, as named_parameters() yields."
    if not isinstance(source, Iterable):
        raise ModelError(f"Cannot read weights from a {type(source).__name__}. {advice}")
    for pair in source.items() if isinstance(source, Mapping) else source:
        match pair:
            case (str(name), Tensor() as tensor) if not tensor.is_meta:
                whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor  # FSDP's DTensor
                lasts = isinstance(source, dict | list) or isinstance(tensor, Parameter)  # a buffer may be used again
                yield text_name(_WRAPPERS.sub("", name)), whole.detach().to("cpu", copy=not lasts)
            case _:
                raise ModelError(f"The update holds {pair!r:.100}, which is no named tensor with values. {advice}")


def _same(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and (one.data_ptr() == other.data_ptr() or torch.equal(one, other.to(one)))


def _stacked(name: str, parts: list[Tensor], count: int) -> Tensor:
    if len({each.shape for each in parts}) > 1 or parts[0].dim() != 2:
        raise ModelError(f"The experts of {name} have unlike shapes. Give whole matrices, of the same architecture.")
    return torch.stack(parts).view(count, -1, parts[0].shape[1])


def _written(tensors: Named, folder: Path) -> Iterator[Path]:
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
