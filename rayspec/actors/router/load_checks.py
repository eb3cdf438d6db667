"""Asks an engine's workers whether they could load a change, so that a change that they refuse costs no replica."""

import asyncio
import logging
from collections.abc import Awaitable

from rayspec.actors.replica.coordinator import Coordinator
from rayspec.actors.replica.pending_load import PendingLoad
from rayspec.actors.router.replica_set import ReplicaSet
from rayspec.actors.router.state import RouterState
from rayspec.cluster.calls import WorkerLost, await_result, remote
from rayspec.errors import EngineError
from rayspec.models.lora.saved_embeddings import has_saved_embeddings
from rayspec.planning.model_state import ModelState

logger = logging.getLogger("rayspec")


async def require_loadable(router: RouterState, replicas: ReplicaSet, wanted: ModelState) -> None:
    """Raise the error of any worker that could not go from the committed models to `wanted`."""
    load = PendingLoad.between(router.committed, wanted)
    if not load.plans and not load.new_adapters:
        return
    seconds = router.config.timeouts.load

    checks = []
    for replica in replicas.up:
        call = remote(replica.coordinator, Coordinator.check_load, load)
        checks.append(_was_answered(replica.await_call(call, seconds)))
    was_checked = any(await asyncio.gather(*checks))
    if not was_checked and any(has_saved_embeddings(adapter) for adapter in load.new_adapters):
        raise EngineError(
            "The adapter was saved with embeddings, and no replica is up to compare them with the model's. "
            "Load it again once the engine answers requests."
        )

    if "drafter" in load.plans:
        calls = replicas.pool.check_model(load.plans["drafter"])
        await asyncio.gather(*[_was_answered(await_result(call, seconds, "checking the drafter")) for call in calls])


async def _was_answered(check: Awaitable[object]) -> bool:
    """Await a check. An actor that is lost meanwhile refuses nothing, because it is rebuilt in any case."""
    try:
        await check
    except WorkerLost:
        logger.info("An actor was lost while it checked a change.", exc_info=True)
        return False
    return True
