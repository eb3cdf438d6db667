"""A pass's cost, estimated from a model's shape and a device's data sheet."""

import math
from dataclasses import dataclass

from rayspec.models.specs.plan import ModelPlan
from rayspec.protocol import PassCost

# Assumed, not measured: the share of the data sheet's figures that good kernels reach, and fixed costs in seconds.
_BANDWIDTH_SHARE = 0.8
_ARITHMETIC_SHARE = 0.6
_LAYER_SECONDS = 25e-6  # the launches of one layer, in a CUDA graph
_COLLECTIVE_SECONDS = 20e-6
_COPY_SECONDS, _COPY_BANDWIDTH = 0.5e-3, 10e9  # between one rank's cache and pageable host memory
_NETWORK_SECONDS, _NETWORK_BANDWIDTH = 5e-3, 2e9  # for each rank, through Ray's object store


@dataclass(slots=True, frozen=True)
class Device:
    bandwidth: float  # bytes a second
    flops: float  # dense, 16-bit
    memory: float  # bytes
    link: float  # bytes a second to another device, one way


DATA_SHEETS = {
    "L4": Device(300e9, 121e12, 24e9, 32e9),
    "L40": Device(864e9, 181e12, 48e9, 32e9),
    "L40S": Device(864e9, 362e12, 48e9, 32e9),
    "A100": Device(2039e9, 312e12, 80e9, 300e9),
    "H100": Device(3350e9, 989e12, 80e9, 450e9),
    "H200": Device(4800e9, 989e12, 141e9, 450e9),
}


def estimate(plan: ModelPlan, device: Device) -> PassCost:
    spec, ranks, bandwidth = plan.spec, plan.ranks, device.bandwidth * _BANDWIDTH_SHARE
    head = spec.vocab_size * spec.hidden_size
    used = spec.layer_parameters(active=True) + head  # an embedding is looked up, not multiplied
    collectives = 2 * spec.layers * (ranks > 1)
    fixed = spec.layers * _LAYER_SECONDS + collectives * _COLLECTIVE_SECONDS
    exchanged = collectives * 2 * (ranks - 1) / ranks * spec.hidden_size * spec.element_bytes  # bytes a row, in a ring
    return PassCost(
        floor=plan.weight_bytes() * used / (spec.layer_parameters() + spec.embedding_parameters) / bandwidth + fixed,
        row=2 * used / ranks / (device.flops * _ARITHMETIC_SHARE) + exchanged / device.link,
        context_token=plan.kv_bytes_per_token(0) / bandwidth,
        head_share=head / used,
    )


def copy_seconds(size: float) -> float:
    """Estimate the time for a rank to move this many bytes of KV to or from host memory."""
    return _COPY_SECONDS + size / _COPY_BANDWIDTH


def network_seconds(size: float) -> float:
    """Estimate the time for a rank to move this many bytes from its host's memory to another's."""
    return _NETWORK_SECONDS + size / _NETWORK_BANDWIDTH


def least_swap(cost: PassCost, token_bytes: float) -> float:
    """The fewest tokens that are quicker to swap out and in than to compute again. `token_bytes` is one rank's."""
    saved = cost.row * (1 - cost.head_share) - 2 * token_bytes / _COPY_BANDWIDTH
    return 2 * _COPY_SECONDS / saved if saved > 0 else math.inf


def first_estimate(plan: ModelPlan, gpu: str | None = None) -> PassCost:
    """Estimate the cost on a device that has not been timed yet. A GPU without a data sheet is taken for an A100."""
    cores = Device(min(150e9, 30e9 * plan.threads**0.7), 250e9 * plan.threads, 0, 2e9)
    return estimate(plan, DATA_SHEETS.get(gpu or "", DATA_SHEETS["A100"]) if plan.device == "cuda" else cores)
