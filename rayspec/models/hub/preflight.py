"""Gets a model's weight files, unless their headers show before the download that they could not be loaded.

A quantised checkpoint can give each matrix its own format, which its config does not always say.
"""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub.utils import TensorInfo  # type: ignore[attr-defined]

from rayspec.errors import ModelError
from rayspec.models.hub.downloads import TensorHeaders
from rayspec.models.hub.sources import source_of
from rayspec.models.hub.weight_files import SafetensorsFile, WeightFile
from rayspec.models.specs.model_spec import Attention, ModelSpec
from rayspec.models.specs.tensor_names import EMBEDDING

# In a multimodal checkpoint, the names of the text decoder's tensors begin with one of these prefixes.
_TEXT_DECODER_PREFIXES = ("model.language_model.", "language_model.model.")
_LAYER_TENSOR = re.compile(r"model\.layers\.(?P<layer>\d+)\.(?P<module>.+)\.(?P<matrix>\w+)\.(?P<suffix>\w+)")
_EXPERT_NUMBER = re.compile(r"\.\d+$")

# The families load each of these sets of matrices as one matrix, together with those of a layer's other experts.
# A test keeps this table in step with the families.
_FUSED_MATRICES = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("down_proj",),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_QUANT_TYPES = {"F8_E4M3": "fp8", "I8": "int8"}  # The keys are the dtypes in a safetensors header.


@dataclass(slots=True, frozen=True)
class _FusedMatrix:
    """Identifies one matrix of the loaded model, into which several stored matrices go."""

    layer_index: int
    module: str
    members: tuple[str, ...]


def weight_files_of(spec: ModelSpec, *, progress: bool = False) -> list[WeightFile]:
    """Return a model's own weight files, which are downloaded if need be, and then the files of its updates."""
    files: list[WeightFile] = []
    if not spec.superseded:
        check = None
        if spec.quantization is not None:
            check = functools.partial(_require_loadable, spec)
        files += source_of(spec).weight_files(progress=progress, check=check)

    files += [SafetensorsFile(Path(path)) for path in spec.updates]
    return files


def files_of(spec: ModelSpec, *, progress: bool = False) -> list[Path]:
    """Return the paths of `weight_files_of`."""
    return [file.path for file in weight_files_of(spec, progress=progress)]


def text_name(key: str) -> str:
    """Return the name that a tensor of a multimodal model's text decoder would have in a text-only model."""
    for prefix in _TEXT_DECODER_PREFIXES:
        if key.startswith(prefix):
            return "model." + key.removeprefix(prefix)
    return key.removeprefix("language_model.")


def quantized_embedding_error(spec: ModelSpec) -> ModelError:
    return ModelError(f"{spec.source} has a quantised embedding. Use a checkpoint without one.")


def mixed_formats_error(spec: ModelSpec, matrix_name: str) -> ModelError:
    return ModelError(
        f"In {spec.source}, {matrix_name} and the matrices fused with it are quantised in different ways or orders. "
        "Use a checkpoint with one scheme for them, and without desc_act."
    )


def _require_loadable(spec: ModelSpec, headers: TensorHeaders) -> None:
    """Refuse a checkpoint with a quantised embedding, or in which the parts of a fused matrix differ in format."""
    formats: dict[_FusedMatrix, dict[str, object]] = {}

    for key, header in headers.items():
        name = text_name(key)
        if name.startswith(EMBEDDING) and not name.endswith(".weight"):
            raise quantized_embedding_error(spec)

        match = _LAYER_TENSOR.fullmatch(name)
        if match is None:
            continue
        fused_matrix = _fused_matrix_of(spec, match)
        if fused_matrix is None:
            continue

        input_size = spec.hidden_size
        if spec.experts is not None and match["matrix"] == "down_proj":
            input_size = spec.experts.intermediate_size

        known_format = formats.setdefault(fused_matrix, {})
        for trait, value in _format_traits(match["suffix"], header, input_size).items():
            if known_format.setdefault(trait, value) != value:
                raise mixed_formats_error(spec, name.removesuffix(f".{match['suffix']}"))


def _fused_matrix_of(spec: ModelSpec, match: re.Match[str]) -> _FusedMatrix | None:
    """Return the fused matrix into which a layer's tensor is loaded, or None if the tensor is not fused."""
    layer_index = int(match["layer"])
    if layer_index >= spec.layers:
        return None

    # A layer that shares another layer's KV loads q_proj alone.
    mixer = spec.stack[layer_index].mixer
    if match["module"] == "self_attn" and isinstance(mixer, Attention) and mixer.shares_kv:
        return None

    for members in _FUSED_MATRICES:
        if match["matrix"] in members:
            return _FusedMatrix(layer_index, _EXPERT_NUMBER.sub("", match["module"]), members)
    return None


def _format_traits(suffix: str, header: TensorInfo, input_size: int) -> dict[str, object]:
    """Return what one tensor tells of its matrix's format. The modules in `weights/formats` describe the tensors."""
    if suffix == "weight":
        return {"quant_type": _QUANT_TYPES.get(header.dtype)}

    if suffix == "qweight":
        return {"quant_type": "int4"}

    if suffix == "weight_packed":
        # A 32-bit word holds four int8 weights, or eight int4 weights.
        if 4 * header.shape[-1] >= input_size:
            return {"quant_type": "int8"}
        return {"quant_type": "int4"}

    if suffix in ("weight_scale", "weight_scale_inv"):
        if len(header.shape) > 1:
            return {"num_groups": header.shape[1]}
        return {"num_groups": 1}

    return {}
