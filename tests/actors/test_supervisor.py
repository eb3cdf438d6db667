"""A supervisor, with a stand-in for its coordinator."""

import asyncio
from unittest.mock import Mock

from rayspec.actors.model_state import ModelState
from rayspec.actors.shared import Shared
from rayspec.actors.supervisor import Supervisor
from rayspec.config.settings import build_config


def test_a_replica_that_comes_up_during_a_rollback_serves_the_earlier_weights():
    before, failed = ModelState(Mock()), ModelState(Mock())
    shared = Shared(build_config(), Mock(), Mock(), Mock(), Mock(), Mock(), Mock(), committed=before, wanted=failed)
    supervisor, loaded = Supervisor(shared, 0, prefill_only=False), []

    async def call(method, *arguments, seconds=None):
        if method == "hold":
            return loaded.append(arguments[0])
        shared.want(before)
        return [], Mock()

    supervisor.call = call
    asyncio.run(supervisor._adopt())
    assert supervisor.up and loaded[-1] is before.topology
