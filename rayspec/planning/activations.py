"""Resolves `target.activations`, the type to which activations are rounded as they multiply a weight on the CPU."""

from collections.abc import Callable

from rayspec.config.settings import TargetConfig
from rayspec.errors import ConfigError
from rayspec.models.specs.model_spec import ModelSpec


def rounded_activations(target: TargetConfig, spec: ModelSpec) -> str | None:
    """Return the type besides float32 that the target's weights can multiply, if there is one."""
    if target.quantize != "none":
        return "int8"
    if spec.quantization is None:
        return "bfloat16" if spec.dtype == "bfloat16" else None
    return "int8" if spec.quantization.is_integer else None


def choose_activations(target: TargetConfig, spec: ModelSpec, device: str, has_bfloat16: Callable[[], bool]) -> str:
    """Return the target's activations. `has_bfloat16` asks whether every node has instructions for that type."""
    if target.activations != "auto":
        _require_usable(target, spec, device)
        return target.activations

    rounded = rounded_activations(target, spec)
    if device != "cpu" or rounded is None:
        return "float32"
    if rounded == "bfloat16" and not has_bfloat16():
        return "float32"
    return rounded


def other_auto_activations(target: TargetConfig, spec: ModelSpec, device: str, chosen: str) -> str | None:
    """Return what else `auto` may have meant for an earlier run, on other nodes or in an earlier release."""
    if target.activations != "auto" or device != "cpu":
        return None
    if chosen == "float32":
        return rounded_activations(target, spec)
    return "float32"


def drafter_activations(spec: ModelSpec, device: str, of_target: str) -> str:
    """Return the activations of a drafter that cannot change an answer. A draft head borrows its target's matrices."""
    for model in spec, spec.target:
        if device == "cpu" and model and model.quantization and model.quantization.is_integer:
            return "int8"
    return of_target


def _require_usable(target: TargetConfig, spec: ModelSpec, device: str) -> None:
    if target.activations == "int8" and device != "cpu":
        raise ConfigError("target.activations=int8 is for CPUs, and the target would run on a GPU. Remove it.")
    if target.activations in ("float32", rounded_activations(target, spec)):
        return

    fix = "Remove it."
    stored_type: str
    if target.quantize != "none":
        stored_type = target.quantize
    elif spec.quantization is not None:
        stored_type = "integer" if spec.quantization.is_integer else "FP8"
    else:
        stored_type = spec.dtype
        fix = "Remove it, or set target.dtype=bfloat16."
        if target.activations == "int8":
            fix = "Remove it, or set target.quantize=int8."

    wanted_type = "integer" if target.activations == "int8" else "bfloat16"
    raise ConfigError(
        f"target.activations={target.activations} needs {wanted_type} weights, and {spec.source} would have "
        f"{stored_type} ones. {fix}"
    )
