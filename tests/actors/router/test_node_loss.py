import pytest
import ray

from rayspec import Engine
from rayspec.actors.router.actor import Router
from tests.actors.router.test_recovery import PARAMS, PROMPTS, SETTINGS, disturbed, whole
from tests.support.nodes import node_of, nodes
from tests.support.rig import Rig, answer
from tests.support.waiting import eventually


@pytest.mark.slow
def test_streams_go_on_when_a_node_is_removed_and_its_replica_returns_on_a_new_one(models):
    with (
        nodes({"num_cpus": 0}, {"num_cpus": 1}, {"num_cpus": 1}) as (cluster, started),
        Engine(models.target, replicas=2, **SETTINGS) as engine,
    ):
        assert node_of(engine._connection.handle.actor) == started[0].node_id
        coordinators = list(engine._connection.ask(Router.coordinators).values())
        ranks = [ray.get(each.workers.remote())[0][0] for each in coordinators]
        assert {*map(node_of, ranks)} == {node.node_id for node in started[1:]}
        assert [*map(node_of, coordinators)] == [*map(node_of, ranks)]
        outputs = disturbed(engine, lambda: cluster.remove_node(started[1], allow_graceful=False), "prompt")
        assert [answer(each) for each in outputs] == [
            answer(each) for each in Rig(models.target).generate(PROMPTS, PARAMS)
        ]
        assert any(each.stats.replays for each in outputs) and not whole(engine)
        cluster.add_node(num_cpus=1, node_ip_address="127.0.0.1", object_store_memory=100 << 20)
        eventually(lambda: whole(engine), 120)


@pytest.mark.slow
def test_a_pool_on_another_node_serves_two_replicas_and_its_loss_costs_no_request(models):
    target = {"model": models.target, "threads": 1}
    draft = {"model": models.good, "placement": "pool", "threads": 1}
    plain = [answer(each) for each in Rig(models.target).generate(PROMPTS, PARAMS)]
    with (
        nodes({"num_cpus": 0}, *[{"num_cpus": 1}] * 3) as (cluster, started),
        Engine(target, draft, replicas=2, speculation={"policy": "constant"}, **SETTINGS) as engine,
    ):
        assert all(each.stats.accepted_tokens > 20 for each in engine.generate([PROMPTS[3]] * 2, PARAMS[3]))
        (lost,) = (node for node in started if node.node_id == node_of(engine._connection.ask(Router.workers)[1]))
        outputs = disturbed(engine, lambda: cluster.remove_node(lost, allow_graceful=False), "stream")
        assert [answer(each) for each in outputs] == plain and not any(each.stats.replays for each in outputs)
        eventually(lambda: [each.state for each in engine.replicas()] == ["degraded"] * 2, 60)
        cluster.add_node(num_cpus=1, node_ip_address="127.0.0.1", object_store_memory=100 << 20)
        eventually(lambda: whole(engine), 120)
        assert engine.generate(PROMPTS[3], PARAMS[3])[0].stats.accepted_tokens > 20


@pytest.mark.slow
def test_a_replica_on_a_new_node_has_the_updated_weights(models):
    with (
        nodes({"num_cpus": 0}, {"num_cpus": 1}) as (cluster, started),
        Engine(models.target, **SETTINGS) as engine,
    ):
        engine.update_weights(models.good)
        cluster.remove_node(started[1], allow_graceful=False)
        cluster.add_node(num_cpus=1, node_ip_address="127.0.0.1", object_store_memory=100 << 20)
        outputs = engine.generate(PROMPTS, PARAMS)
        assert [*map(answer, outputs)] == [*map(answer, Rig(models.good).generate(PROMPTS, PARAMS))]
        assert {each.weights_version for each in outputs} == {1}
