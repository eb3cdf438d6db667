"""A replica's supervisor, with the real dispatcher and a stand-in for the coordinator."""

import asyncio
import time

from rayspec.actors.replica.messages import Adoption
from rayspec.actors.router.replica_supervisor import ReplicaSupervisor
from rayspec.actors.router.state import RouterState
from rayspec.cluster.logs import LogBuffer
from rayspec.cluster.placement_groups import DetachedActor
from rayspec.config.settings import build_config
from rayspec.planning.model_state import ModelState
from rayspec.router.dispatcher import Dispatcher
from rayspec.router.online_predictor import OnlinePredictor
from rayspec.router.settings import Routing
from rayspec.scheduler.capacity import CapacityReport
from tests.support.local_handle import LocalHandle


def router_state(committed, wanted):
    return RouterState(
        config=build_config(),
        vocabulary=None,
        store=None,
        dispatcher=Dispatcher(Routing("predicted"), OnlinePredictor(), time.monotonic),
        log=LogBuffer(),
        flush=lambda: None,
        save=lambda: None,
        committed=committed,
        wanted=wanted,
    )


def test_a_replica_that_comes_up_during_a_rollback_serves_the_earlier_weights():
    earlier = ModelState(topology="the earlier weights")
    router = router_state(committed=earlier, wanted=ModelState(topology="the weights that failed"))
    loaded_topologies = []

    class CoordinatorDuringRollback:
        async def adopt(self, incarnation_id, is_traced):
            return Adoption([], CapacityReport(1, 1, 1))

        async def reload(self, wanted):
            loaded_topologies.append(wanted.topology)
            router.want(earlier)

    supervisor = ReplicaSupervisor(router, replica_id=0, prefill_only=False)
    supervisor.take_over(DetachedActor(LocalHandle(CoordinatorDuringRollback()), group=None))
    asyncio.run(supervisor._adopt())

    assert supervisor.is_up
    assert loaded_topologies == ["the weights that failed", "the earlier weights"]
