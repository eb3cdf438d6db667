"""A supervisor, with a stand-in for its coordinator."""

import asyncio
from unittest.mock import Mock

from rayspec.actors.router.replica_supervisor import Supervisor
from rayspec.actors.router.state import RouterState
from rayspec.config.settings import build_config
from rayspec.planning.model_state import ModelState


def test_a_replica_that_comes_up_during_a_rollback_serves_the_earlier_weights():
    before, failed = ModelState(Mock()), ModelState(Mock())
    shared = RouterState(
        build_config(), Mock(), Mock(), Mock(), Mock(), Mock(), Mock(), committed=before, wanted=failed
    )
    supervisor, loaded = Supervisor(shared, 0, prefill_only=False), []

    async def call(method, *arguments, seconds=None):
        if method == "hold":
            return loaded.append(arguments[0])
        shared.want(before)
        return [], Mock()

    supervisor.call = call
    asyncio.run(supervisor._adopt())
    assert supervisor.up and loaded[-1] is before.topology
