"""Which devices an engine takes, on test clusters whose GPUs are only counted."""

import threading

import pytest
import ray
import torch

from rayspec import ResourceError
from rayspec.cluster import devices
from rayspec.cluster.session import node_of
from rayspec.config.settings import build_config
from rayspec.models.loading.description import describe
from rayspec.models.specs.plan import Models
from rayspec.planning.nodes import Node
from tests.support.nodes import nodes
from tests.support.waiting import eventually


@pytest.fixture
def choose(models):
    def chosen(seconds=1, embedded=False, **target):
        config = build_config({"target": target, "timeouts": {"placement": seconds}})
        topology, reason = devices.await_topology(config, Models(describe(models.target).spec, None, 331), embedded)
        return topology.target.device, reason

    return chosen


@pytest.mark.slow
def test_it_asks_for_the_gpus_that_a_cluster_may_add_and_waits_for_them(choose):
    with nodes({"num_cpus": 1, "labels": {"ray.io/node-group": "head"}}) as (cluster, _):
        assert choose() == ("cpu", "no GPU came in 1 s")
        with pytest.raises(ResourceError, match=r"could not reserve 1 x .*GPU.* timeouts.placement"):
            choose(device="cuda")

        def autoscale():
            def pending():
                return [each for each in ray.util.placement_group_table().values() if each["state"] == "PENDING"]

            (demand,) = eventually(pending)
            gpus = sum(bundle["GPU"] for bundle in demand["bundles"].values())
            cluster.add_node(num_cpus=2, num_gpus=int(gpus), node_ip_address="127.0.0.1", object_store_memory=100 << 20)

        (autoscaler := threading.Thread(target=autoscale)).start()
        assert choose(90, tensor_parallel=2) == ("cuda", "a GPU is free")
        autoscaler.join()


@pytest.mark.parametrize(
    ("kind", "usable"), [("AMD-Instinct-MI300X-OAM", 0), ("M2-Pro", 0), ("M4", 0), ("M60", 2), ("H100", 2)]
)
def test_only_nvidias_gpus_count(kind, usable):
    node = node_of({"CPU": 8, "GPU": 2, f"accelerator_type:{kind}": 1})
    assert node.gpus == usable and (kind in (node.unusable_gpus or "")) == (not usable)


@pytest.mark.parametrize(("cuda", "reason"), [(None, "is not a CUDA build"), ("13.0", "a driver for CUDA 13.0")])
def test_a_gpu_that_this_torch_cannot_use_leaves_the_cpu_and_says_why(choose, monkeypatch, cuda, reason):
    monkeypatch.setattr(devices, "remove_orphaned_groups", lambda: None)
    monkeypatch.setattr(devices, "free_nodes", lambda: [Node(2, 1)])
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda is None)  # as with AMD's build
    device, why = choose(embedded=True)
    assert device == "cpu" and reason in why
    with pytest.raises(ResourceError, match=reason):
        choose(embedded=True, device="cuda")


@pytest.mark.parametrize("kind", ["H100", "AMD-Instinct-MI300X-OAM"])
def test_a_placement_groups_resources_are_not_taken_for_the_kind_of_gpu(kind):
    group = "0123456789abcdef0123456789abcdef0123"
    reserved = {f"accelerator_type:{kind}_group_{group}": 0.001, f"accelerator_type:{kind}_group_0_{group}": 0.001}
    free = {"CPU": 7, "GPU": 3, f"accelerator_type:{kind}": 0.999}
    assert node_of(reserved | free) == node_of(free)
