import asyncio
import contextlib
import os
from types import SimpleNamespace

import pytest
import ray

from rayspec import ResourceError
from rayspec.actors.replica.worker_group import WorkerGroup
from rayspec.actors.router.pool_supervisor import PoolSupervisor
from rayspec.actors.worker.messages import WorkerLocation
from rayspec.cluster import session as cluster
from rayspec.cluster.ray_internals import free_resources_by_node
from rayspec.cluster.session import free_nodes
from rayspec.config.parsing import read_settings
from rayspec.config.settings import build_config
from rayspec.models.loading.description import describe
from rayspec.models.specs.plan import Drafter, Models
from rayspec.planning.model_state import ModelState
from rayspec.planning.nodes import count_gpus, gpu_resources
from rayspec.planning.topology import plan_topology
from tests.support.fake_models import PLAIN
from tests.support.nodes import node_of, nodes
from tests.support.waiting import eventually


@pytest.mark.slow
def test_four_ranks_share_a_node_and_the_drafter_takes_the_fifth_gpu():
    config = build_config(read_settings("actors/qwen3-32b-tp4.yaml"))
    target, draft = (describe(f"examples/models/qwen3-{size}").spec for size in ("32b", "1.7b"))
    models = Models(target, Drafter(draft, PLAIN), 151669)
    with nodes({"num_cpus": 1}, {"num_cpus": 2, "num_gpus": 1}, {"num_cpus": 8, "num_gpus": 4}) as (
        _,
        (_, small, large),
    ):
        group = WorkerGroup(config, plan_topology(config, models, free_nodes(), embedded=False))
        asyncio.run(group.start())
        actors = [*group.ranks, group.drafter]
        locations = ray.get([actor.location.remote() for actor in actors])
        assert locations == [WorkerLocation(large.node_id, gpu) for gpu in "0123"] + [
            WorkerLocation(small.node_id, "0")
        ]
        seen = [each.__ray_call__.remote(lambda own: (os.environ["CUDA_VISIBLE_DEVICES"], own._gpu)) for each in actors]
        assert ray.get(seen) == [("0,1,2,3", rank) for rank in range(4)] + [("0", None)]
        group.stop()
        eventually(lambda: ray.available_resources().get("GPU") == 5)


@pytest.mark.slow
def test_the_pool_takes_the_cheaper_kind_of_gpu_and_the_ranks_do_not():
    config = build_config({"target.accelerator_type": "H100", "draft": {"accelerator_type": "L4", "placement": "pool"}})
    target, draft = (describe(f"examples/models/qwen3-{size}").spec for size in ("32b", "1.7b"))
    kinds = "L4", "H100", "A10G"
    gpus = [{"num_cpus": 1, "num_gpus": 1, "resources": {f"accelerator_type:{kind}": 1}} for kind in kinds]
    with nodes({"num_cpus": 0}, *gpus) as (_, (_, cheap, dear, _)):
        topology = plan_topology(config, Models(target, Drafter(draft, PLAIN), 151669), free_nodes(), embedded=False)
        router = SimpleNamespace(config=config, wanted=ModelState(topology), vocabulary=None, store=None)
        group = WorkerGroup(config, topology)
        drafter = PoolSupervisor(router, None)
        asyncio.run(group.start())
        with contextlib.suppress(ResourceError):  # the GPU is only counted
            asyncio.run(drafter.start_actor())
        assert [node_of(group.ranks[0]), node_of(drafter.actor.handle)] == [dear.node_id, cheap.node_id]


@pytest.mark.slow
def test_the_free_gpus_of_a_partly_used_node_keep_their_kind():
    node = {"num_cpus": 8, "num_gpus": 8, "resources": {"accelerator_type:H100": 1}}
    with nodes(node):
        ray.get(ray.util.placement_group([gpu_resources("H100")]).ready(), timeout=60)
        eventually(lambda: count_gpus(free_nodes()) == 7)
        (free,) = free_resources_by_node()
    for reverse in False, True:  # Ray lists a node's resources in no fixed order.
        resources = dict(sorted(free.items(), reverse=reverse))
        assert count_gpus([cluster.node_of(resources)], "H100") == 7
