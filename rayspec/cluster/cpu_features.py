"""Finds out which instructions the CPUs of a cluster's nodes have."""

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rayspec.cluster.calls import result
from rayspec.files.cpu_info import cpu_features

_BFLOAT16_FEATURES = {"avx512_bf16", "amx_bf16"}


def all_nodes_have_bfloat16(embedded: bool, seconds: float) -> bool:
    """Return whether every node that could run a worker has instructions for bfloat16 products."""
    if embedded:
        return _has_bfloat16()

    calls = []
    for node in ray.nodes():
        if node["Alive"] and node["Resources"].get("CPU"):
            on_node = NodeAffinitySchedulingStrategy(node["NodeID"], soft=True)  # A node may die meanwhile.
            calls.append(ray.remote(_has_bfloat16).options(num_cpus=0, scheduling_strategy=on_node).remote())
    return all(result(calls, seconds, "asking the nodes for their CPUs' features, for target.activations=auto"))


def _has_bfloat16() -> bool:
    return not _BFLOAT16_FEATURES.isdisjoint(cpu_features())
