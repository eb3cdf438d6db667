"""How a replica's ranks start on GPUs."""

import asyncio
import dataclasses
import os
import threading

import pytest
import ray
import torch

from rayspec import ConfigError, EngineError, ResourceError
from rayspec.actors.replica import worker_group as groups
from rayspec.actors.replica.model_loader import ModelLoader
from rayspec.actors.replica.worker_group import WorkerGroup
from rayspec.actors.worker.actor import WorkerActor
from rayspec.actors.worker.messages import Rendezvous, WorkerLocation
from rayspec.cluster.step_socket import Channel
from rayspec.config.settings import build_config
from rayspec.frontend.pairing import read_pair
from rayspec.models.loading.build import arithmetic_of
from rayspec.planning.kv_sizing import Memory, require_room
from rayspec.planning.nodes import Node
from rayspec.planning.topology import plan_topology
from rayspec.protocol import BLOCK_SIZE
from tests.deploy.sizing import topology_on
from tests.support.local_handle import LocalHandle
from tests.support.mock_gpu import MockGpuActor, WrongActivation
from tests.support.rig import Rig, answer
from tests.workers.test_exactness import PARAMS, PROMPTS

QWEN = {"target.model": "qwen3-32b", "draft.model": "qwen3-1.7b", "target.tensor_parallel": 4}


class RankAt:
    """Stands in for a worker on one GPU of a node."""

    def __init__(self, node_id, gpu_id):
        self.place = WorkerLocation(node_id, gpu_id)
        self.visible_gpus = None

    async def location(self):
        return self.place

    async def set_visible_gpus(self, gpu_ids):
        self.visible_gpus = gpu_ids


def test_ranks_are_in_gpu_order_and_those_of_a_node_see_one_list():
    ranks = [RankAt("b", "10"), RankAt("a", "1"), RankAt("b", "2"), RankAt("a", "0")]
    group = WorkerGroup(build_config(), topology=None)
    group.ranks = [LocalHandle(rank) for rank in ranks]

    asyncio.run(group._order_ranks_by_gpu())

    ordered = [handle.actor for handle in group.ranks]
    assert ordered == [ranks[2], ranks[0], ranks[3], ranks[1]]
    assert [rank.visible_gpus for rank in ordered] == [["2", "10"], ["2", "10"], ["0", "1"], ["0", "1"]]


def test_a_rank_uses_its_own_gpu_on_the_thread_that_runs_steps(monkeypatch):
    actor = WorkerActor()
    chosen = []
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5")
    monkeypatch.setattr(actor, "location", lambda: WorkerLocation("node", "5"))
    monkeypatch.setattr(torch.cuda, "set_device", lambda gpu: chosen.append((threading.get_ident(), gpu)))
    actor.step = lambda _: repr(chosen == [(threading.get_ident(), 1)]).encode()
    actor.set_visible_gpus(["4", "5", "7"])

    async def step():
        channel = await Channel.connect(actor.open_channel())
        try:
            return await asyncio.wait_for(channel.call(0, b""), 30)
        finally:
            channel.close()

    assert asyncio.run(step()) == b"True" and os.environ["CUDA_VISIBLE_DEVICES"] == "4,5,7"


def test_replicas_on_other_gpu_models_have_other_identities(monkeypatch):
    plan = topology_on(build_config(QWEN), [Node(9, 5)]).target
    found = set()
    for name in "NVIDIA H100 80GB HBM3", "NVIDIA L40S":
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda name=name: name)
        found |= {arithmetic_of(each, "triton") for each in (plan, dataclasses.replace(plan, kernels="one_tile"))}
    assert len(found) == 4


def test_a_dedicated_drafters_gpu_does_not_limit_the_targets_cache():
    config = build_config(QWEN | {"draft.placement": "dedicated"})
    group = WorkerGroup(config, topology_on(config, [Node(9, 5)]))
    group.ranks = [*"0123"]
    group.drafter = "drafter"
    loader = ModelLoader(group, config, None)
    loader.num_blocks = loader._count_blocks([Memory(str(n), 60 << 30, measured=True) for n in range(5)])
    tokens = [loader._blocks_of(actor) * BLOCK_SIZE for actor in ("0", "drafter")]
    assert tokens == pytest.approx([0.85 * (60 << 30) / (size << 10) for size in (64, 112)], rel=0.001)
    with pytest.raises(ResourceError, match="does not fit: 0 has no room for a KV cache"):
        loader._count_blocks([Memory(str(n), 1000 if n == 0 else 60 << 30, measured=True) for n in range(5)])


@pytest.mark.parametrize("gpus", [0, 5])
def test_the_choice_of_kernels_reaches_every_model_or_is_refused(gpus):
    topology = topology_on(build_config(QWEN | {"target.kernels": "torch"}), [Node(9, gpus)])
    assert topology.target.kernels == topology.draft.kernels == "torch"
    with pytest.raises(ConfigError, match=r"target.kernels=one_tile needs a GPU"):
        topology_on(build_config(QWEN | {"target.kernels": "one_tile"}), [Node(9, 0)])
    with pytest.raises(ConfigError, match="has a matmul of its own"):
        build_config({"target.kernels": "torch", "target.matmul": "cublas"})


def test_a_later_replica_may_use_some_of_its_margin():
    require_room(1050, 1000)
    with pytest.raises(ResourceError, match=r"room for a KV cache of 16000 tokens.*End the other programs"):
        require_room(1150, 1000)


@pytest.fixture
def two_ranks(cluster, models, monkeypatch):
    monkeypatch.setattr(groups, "WorkerActor", MockGpuActor)
    config = build_config({"target": {"model": models.target, "tensor_parallel": 2}, "draft.model": models.good})
    pair = read_pair(config)
    group = WorkerGroup(config, plan_topology(config, pair.models, [Node(2, 0)], True))
    loader = ModelLoader(group, config, pair.vocabulary)
    asyncio.run(group.start())
    asyncio.run(loader.estimate_blocks())
    yield group, loader
    group.stop()


@pytest.mark.slow
def test_two_ranks_measure_their_memory_and_verify_tokens_that_the_host_has_not_seen(two_ranks, models):
    group, loader = two_ranks
    estimate = loader.num_blocks
    blocks = asyncio.run(loader.load())
    loaded = asyncio.run(loader.warm_up(blocks))
    assert 9 < blocks < estimate and loaded.fingerprint_parts["the target's states for the canary prompt"]

    async def run(pending):
        return await group.receive(pending.role, group.send(pending.role, pending.message))

    answers = []
    for options in {"length": 0}, {"length": 4}, {"length": 9, "speculation": {"tree": True}}:
        rig = Rig(models.target, models.good, blocks=blocks, **options)
        rig.workers = type("Remote", (), {"run": staticmethod(lambda pending: asyncio.run(run(pending)))})
        answers.append([answer(each) for each in rig.generate(PROMPTS[:8], PARAMS[:8])])
        assert (rig.scheduler.totals.drafted_tokens > 50) == bool(options["length"])
    assert answers[0] == answers[1] == answers[2]


def test_when_one_ranks_check_fails_every_rank_stops_with_its_cause(two_ranks):
    group, loader = two_ranks
    ray.get(group.ranks[1].__ray_call__.remote(lambda actor: setattr(actor, "kernels_class", WrongActivation)))
    address = ray.get(group.ranks[0].rendezvous_address.remote(True))
    rendezvous = Rendezvous(address, is_one_node=True, timeout_seconds=120)
    plan = group.topology.target
    calls = [
        actor.load_target.remote(plan, loader._vocabulary, 9, rank, rendezvous)
        for rank, actor in enumerate(group.ranks)
    ]
    for call in calls:
        with pytest.raises(EngineError, match=r"On rank 1: Triton kernels failed their check on this GPU: activate"):
            ray.get(call, timeout=120)
