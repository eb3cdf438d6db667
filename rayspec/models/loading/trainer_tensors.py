"""Takes named tensors from a trainer, and gives them the names and the layout of a model's checkpoint."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor
from torch.nn import Parameter

from rayspec.errors import ModelError
from rayspec.models.hub.preflight import text_name
from rayspec.models.specs.manifest import TensorManifest
from rayspec.models.specs.model_spec import ModelSpec

NamedTensors = Iterator[tuple[str, Tensor]]

# DDP, torch.compile, FSDP and activation checkpointing add these parts to a name, in whichever order they wrap a model.
_WRAPPER = r"(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
_WRAPPERS = re.compile(rf"^(module\.|{_WRAPPER})+|{_WRAPPER}")
_ONE_EXPERT = re.compile(r"(?P<prefix>.+\.experts)\.(?P<expert>\d+)\.(?P<matrix>gate|up|down)_proj\.weight")
# A stacked tensor [experts, outputs, inputs] of each of these names holds these matrices of every expert, in order.
_STACKED_MATRICES = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}
_ADVICE = "Give a folder, a model's state_dict(), or pairs of a name and a tensor, as named_parameters() yields."


def read_trainer_tensors(source: object) -> NamedTensors:
    """Yield a trainer's tensors whole and on the CPU, under the names that a checkpoint gives them."""
    if not isinstance(source, Iterable):
        raise ModelError(f"Cannot read weights from a {type(source).__name__}. {_ADVICE}")

    pairs: Iterable[object] = source
    if isinstance(source, Mapping):
        pairs = source.items()

    for pair in pairs:
        match pair:
            case (str(name), Tensor() as tensor) if not tensor.is_meta:
                # A generator may yield one buffer again and again, so its tensors are copied.
                is_stable = isinstance(source, dict | list) or isinstance(tensor, Parameter)
                yield checkpoint_name(name), _unsharded(tensor).detach().to("cpu", copy=not is_stable)
            case _:
                raise ModelError(f"The update holds {pair!r:.100}, which is no named tensor with values. {_ADVICE}")


def checkpoint_name(name: str) -> str:
    """Return the name that a text-only checkpoint has for a trainer's tensor."""
    return text_name(_WRAPPERS.sub("", name))


def _unsharded(tensor: Tensor) -> Tensor:
    """Gather the shards of FSDP's DTensor. It is known by its method, because its module is slow to import."""
    full_tensor = getattr(tensor, "full_tensor", None)
    if full_tensor is None:
        return tensor
    return full_tensor()


class ExpertConverter:
    """Splits or stacks experts, where a trainer and the model's checkpoint hold them in different ways.

    The experts of a layer can be a module each, or be stacked in the two tensors `gate_up_proj` and `down_proj`.
    """

    def __init__(self, spec: ModelSpec, manifest: TensorManifest) -> None:
        self._spec = spec
        self._manifest = manifest
        # For each stacked tensor that is still incomplete, this has its matrices by (expert, "gate", "up" or "down").
        self._incomplete: defaultdict[str, dict[tuple[int, str], Tensor]] = defaultdict(dict)

    def convert(self, name: str, tensor: Tensor) -> NamedTensors | None:
        """Return the checkpoint's tensors that this tensor gives or completes, or None if it belongs to no expert."""
        prefix, _, suffix = name.rpartition(".")
        if suffix in _STACKED_MATRICES and f"{prefix}.0.down_proj.weight" in self._manifest.tensors:
            return self._split(name, tensor)

        match = _ONE_EXPERT.fullmatch(name)
        if match is not None and f"{match['prefix']}.down_proj" in self._manifest.tensors:
            return self._stack(match, tensor)
        return None

    def require_complete(self) -> None:
        if self._incomplete:
            name = min(self._incomplete)
            raise ModelError(f"The model holds all the experts in {name}, and the update has only some. Give them all.")

    def _split(self, name: str, stacked: Tensor) -> NamedTensors:
        """Yield each expert's matrices from a layer's `gate_up_proj` or `down_proj`."""
        num_experts = 0
        if self._spec.experts is not None:
            num_experts = self._spec.experts.count
        if stacked.dim() != 3 or len(stacked) != num_experts:
            raise ModelError(
                f"{name} has the shape {list(stacked.shape)} in the update, and {self._spec.source} has {num_experts} "
                "experts. Give all their matrices, whole."
            )

        prefix, _, suffix = name.rpartition(".")
        matrix_names = _STACKED_MATRICES[suffix]
        parts = stacked.tensor_split(len(matrix_names), dim=1)
        for matrix_name, matrix_by_expert in zip(matrix_names, parts, strict=True):
            for expert_index, matrix in enumerate(matrix_by_expert):
                yield f"{prefix}.{expert_index}.{matrix_name}_proj.weight", matrix

    def _stack(self, match: re.Match[str], matrix: Tensor) -> NamedTensors:
        """Keep one expert's matrix, and yield its stacked tensor if that is now complete."""
        suffix = "gate_up_proj"
        if match["matrix"] == "down":
            suffix = "down_proj"
        stacked_name = f"{match['prefix']}.{suffix}"
        num_experts = self._manifest.tensors[stacked_name].shape[0]

        expert_index = int(match["expert"])
        key = (expert_index, match["matrix"])
        matrices = self._incomplete[stacked_name]
        if expert_index >= num_experts:
            raise ModelError(f"The update has {match[0]}, and the model has {num_experts} experts. Number them from 0.")
        if key in matrices:
            raise ModelError(f"The update has {match[0]} twice. Give each tensor once.")

        matrices[key] = matrix
        if len(matrices) < num_experts * len(_STACKED_MATRICES[suffix]):
            return
        del self._incomplete[stacked_name]

        ordered = [matrices[key] for key in sorted(matrices)]  # This sorts by expert, and then "gate" before "up".
        shapes = {part.shape for part in ordered}
        if len(shapes) > 1 or matrix.dim() != 2:
            raise ModelError(
                f"The experts of {stacked_name} have unlike shapes. Give whole matrices, of the same architecture."
            )
        yield stacked_name, torch.stack(ordered).view(num_experts, -1, matrix.shape[1])
