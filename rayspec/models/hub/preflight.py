"""Gets a model's weight files, unless their headers show before the download that they could not be loaded.

A quantised checkpoint can give each matrix its own format, which its config does not always say.
"""

import functools
import re
from pathlib import Path

from huggingface_hub.utils import TensorInfo  # type: ignore[attr-defined]

from rayspec.errors import ModelError
from rayspec.models.hub.downloads import TensorHeaders
from rayspec.models.hub.sources import source_of
from rayspec.models.hub.weight_files import SafetensorsFile, WeightFile
from rayspec.models.specs.model_spec import ModelSpec
from rayspec.models.specs.tensor_names import EMBEDDING

# In a multimodal checkpoint, the names of the text decoder's tensors begin with one of these prefixes.
_TEXT_DECODER_PREFIXES = ("model.language_model.", "language_model.model.")
_EXPERT_TENSOR = re.compile(r"(?P<module>model\.layers\.\d+\..*experts)\.\d+\.(?P<matrix>\w+)\.(?P<suffix>\w+)")
_QUANT_TYPES = {"F8_E4M3": "fp8", "I8": "int8"}  # The keys are the dtypes in a safetensors header.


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
        f"In {spec.source}, {matrix_name} and the same matrix of other experts are quantised in different ways or "
        "orders. Use a checkpoint with one scheme for them, and without desc_act."
    )


def _require_loadable(spec: ModelSpec, headers: TensorHeaders) -> None:
    """Refuse a checkpoint with a quantised embedding, or in which a layer's experts differ in format."""
    formats: dict[tuple[str, str], dict[str, object]] = {}  # A key is a module of experts, with one of its matrices.

    for key, header in headers.items():
        name = text_name(key)
        if name.startswith(EMBEDDING) and not name.endswith(".weight"):
            raise quantized_embedding_error(spec)

        match = _EXPERT_TENSOR.fullmatch(name)
        if match is None or spec.experts is None:
            continue

        input_size = spec.hidden_size
        if match["matrix"] == "down_proj":
            input_size = spec.experts.intermediate_size

        known_format = formats.setdefault((match["module"], match["matrix"]), {})
        for trait, value in _format_traits(match["suffix"], header, input_size).items():
            if known_format.setdefault(trait, value) != value:
                raise mixed_formats_error(spec, name.removesuffix(f".{match['suffix']}"))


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
