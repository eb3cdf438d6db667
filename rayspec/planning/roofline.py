"""Estimates the cost of a forward pass from a model's shape and a device's data sheet."""

import math
from dataclasses import dataclass

from rayspec.models.specs.plan import ModelPlan
from rayspec.protocol import PassCost

# The constants below are assumed, not measured. Times are in seconds, and bandwidths are in bytes a second.

# Good kernels reach these shares of a data sheet's figures.
_BANDWIDTH_SHARE = 0.8
_FLOPS_SHARE = 0.6

# Launching the kernels of one layer in a CUDA graph, and starting one collective, take a fixed time.
_LAYER_SECONDS = 25e-6
_COLLECTIVE_SECONDS = 20e-6

# These describe a copy between one rank's KV cache and pageable host memory.
_COPY_SECONDS = 0.5e-3
_COPY_BANDWIDTH = 10e9

# These describe one rank's transfer through Ray's object store.
_NETWORK_SECONDS = 5e-3
_NETWORK_BANDWIDTH = 2e9


@dataclass(slots=True, frozen=True)
class Device:
    """A device's data sheet. Sizes are in bytes, and rates are for one second."""

    bandwidth: float
    flops: float  # These are dense 16-bit operations.
    memory: float
    link: float  # This is the bandwidth to another device, in one direction.


DATA_SHEETS = {
    "L4": Device(bandwidth=300e9, flops=121e12, memory=24e9, link=32e9),
    "L40": Device(bandwidth=864e9, flops=181e12, memory=48e9, link=32e9),
    "L40S": Device(bandwidth=864e9, flops=362e12, memory=48e9, link=32e9),
    "A100": Device(bandwidth=2039e9, flops=312e12, memory=80e9, link=300e9),
    "H100": Device(bandwidth=3350e9, flops=989e12, memory=80e9, link=450e9),
    "H200": Device(bandwidth=4800e9, flops=989e12, memory=141e9, link=450e9),
}


def estimate(plan: ModelPlan, device: Device) -> PassCost:
    """Estimate the cost of a model's forward pass, with each rank on one such device."""
    spec = plan.spec
    num_ranks = plan.ranks
    bandwidth = device.bandwidth * _BANDWIDTH_SHARE
    flops = device.flops * _FLOPS_SHARE

    # The input embedding is looked up and not multiplied, so its parameters are not active.
    head_parameters = spec.vocab_size * spec.hidden_size
    active_parameters = spec.layer_parameters(active=True) + head_parameters
    total_parameters = spec.layer_parameters() + spec.embedding_parameters
    active_weight_bytes = plan.weight_bytes() * active_parameters / total_parameters

    # Each layer has two all-reduces, whose traffic is counted as in a ring.
    num_collectives = 0
    if num_ranks > 1:
        num_collectives = 2 * spec.layers
    exchanged_bytes_per_row = num_collectives * 2 * (num_ranks - 1) / num_ranks * spec.hidden_size * spec.element_bytes
    launch_seconds = spec.layers * _LAYER_SECONDS + num_collectives * _COLLECTIVE_SECONDS

    flops_per_row = 2 * active_parameters / num_ranks
    return PassCost(
        floor=active_weight_bytes / bandwidth + launch_seconds,
        row=flops_per_row / flops + exchanged_bytes_per_row / device.link,
        context_token=plan.kv_bytes_per_token(0) / bandwidth,
        head_share=head_parameters / active_parameters,
    )


def first_estimate(plan: ModelPlan, gpu_type: str | None = None) -> PassCost:
    """Estimate the cost on a device that has not been timed yet. A GPU without a data sheet counts as an A100."""
    if plan.device != "cuda":
        return estimate(plan, _typical_cpu(plan.threads))
    if gpu_type is None or gpu_type not in DATA_SHEETS:
        gpu_type = "A100"
    return estimate(plan, DATA_SHEETS[gpu_type])


def copy_seconds(num_bytes: float) -> float:
    """Estimate the time for a rank to move this many bytes of KV to or from host memory."""
    return _COPY_SECONDS + num_bytes / _COPY_BANDWIDTH


def network_seconds(num_bytes: float) -> float:
    """Estimate the time for a rank to move this many bytes from its host's memory to another host's."""
    return _NETWORK_SECONDS + num_bytes / _NETWORK_BANDWIDTH


def min_tokens_to_swap(cost: PassCost, bytes_per_token: float) -> float:
    """Return the fewest tokens that are quicker to swap out and in than to recompute.

    `bytes_per_token` is the KV of one token on one rank.
    """
    recompute_seconds_per_token = cost.row * (1 - cost.head_share)
    swap_seconds_per_token = 2 * bytes_per_token / _COPY_BANDWIDTH
    saved_seconds_per_token = recompute_seconds_per_token - swap_seconds_per_token
    if saved_seconds_per_token <= 0:
        return math.inf
    return 2 * _COPY_SECONDS / saved_seconds_per_token


def _typical_cpu(num_threads: int) -> Device:
    """Return a data sheet for this many cores. Memory bandwidth grows more slowly than the cores, and has a limit."""
    bandwidth = min(150e9, 30e9 * num_threads**0.7)
    return Device(bandwidth=bandwidth, flops=250e9 * num_threads, memory=0, link=2e9)
