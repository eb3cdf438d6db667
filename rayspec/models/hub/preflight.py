"""Gets a model's weight files, unless their headers show that they could not be loaded.

A quantised checkpoint can give each matrix its own format, which its config does not always say.
"""

import functools
import re
from pathlib import Path

from huggingface_hub.utils import TensorInfo  # type: ignore[attr-defined]

from rayspec.errors import ModelError
from rayspec.models.hub.locate import weight_files
from rayspec.models.specs.model_spec import Attention, ModelSpec

_TEXT_PREFIXES = ("model.language_model.", "language_model.model.")  # of a multimodal model's text decoder
_MEMBER = re.compile(r"model\.layers\.(\d+)\.(.+)\.(\w+)\.(\w+)")
# The matrices that the families load as one, as they do all of a layer's experts. A test keeps the two in step.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("down_proj",),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_CODINGS = {"F8_E4M3": "fp8", "I8": "int8"}


def files_of(spec: ModelSpec, *, progress: bool = False) -> list[Path]:
    """A model's weight files, downloaded if need be, and then those of its updates."""
    check = functools.partial(_require_loadable, spec) if spec.quantization else None
    own = [] if spec.superseded else weight_files(spec.source, spec.revision, progress=progress, check=check)
    return [*own, *map(Path, spec.updates)]


def text_name(key: str) -> str:
    """The name that a tensor of a multimodal model's text decoder would have by itself."""
    prefix = next((each for each in _TEXT_PREFIXES if key.startswith(each)), None)
    return f"model.{key.removeprefix(prefix)}" if prefix else key.removeprefix("language_model.")


def quantised_embedding(spec: ModelSpec) -> ModelError:
    return ModelError(f"{spec.source} has a quantised embedding. Use a checkpoint without one.")


def unlike_parts(spec: ModelSpec, name: str) -> ModelError:
    return ModelError(
        f"In {spec.source}, {name} and the matrices fused with it are quantised in different ways or orders. "
        "Use a checkpoint with one scheme for them, and without desc_act."
    )


def _require_loadable(spec: ModelSpec, tensors: dict[str, TensorInfo]) -> None:
    seen: dict[tuple[object, ...], object] = {}
    for key, tensor in tensors.items():
        if (name := text_name(key)).startswith("model.embed_tokens") and not name.endswith(".weight"):
            raise quantised_embedding(spec)
        if not (found := _MEMBER.fullmatch(name)) or int(found[1]) >= spec.layers:
            continue
        layer, module, matrix, kind = found.groups()
        fused, mixer = next((each for each in _FUSED if matrix in each), None), spec.stack[int(layer)].mixer
        if not fused or (module == "self_attn" and isinstance(mixer, Attention) and mixer.source is not None):
            continue
        inputs = spec.experts.intermediate_size if spec.experts and matrix == "down_proj" else spec.hidden_size
        for trait, value in _traits(kind, tensor, inputs).items():
            if seen.setdefault((layer, re.sub(r"\.\d+$", "", module), fused, trait), value) != value:
                raise unlike_parts(spec, name.removesuffix(f".{kind}"))


def _traits(kind: str, tensor: TensorInfo, inputs: int) -> dict[str, object]:
    """What one of a matrix's tensors tells of its format. See `formats`."""
    if kind == "weight":
        return {"quant_type": _CODINGS.get(tensor.dtype)}
    if kind in ("qweight", "weight_packed"):
        return {"quant_type": "int8" if kind == "weight_packed" and 4 * tensor.shape[-1] >= inputs else "int4"}
    if kind in ("weight_scale", "weight_scale_inv"):
        return {"groups": tensor.shape[1] if len(tensor.shape) > 1 else 1}
    return {}
