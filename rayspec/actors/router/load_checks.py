"""Asks an engine's workers whether they could load a change, so that one that they refuse costs no replica."""

import asyncio
import logging
from collections.abc import Awaitable

from rayspec.actors.replica.pending_load import PendingLoad
from rayspec.actors.router.replica_set import ReplicaSet
from rayspec.actors.router.state import RouterState
from rayspec.cluster.calls import WorkerLost, results
from rayspec.errors import EngineError
from rayspec.models.lora.saved_embeddings import has_saved_embeddings
from rayspec.planning.model_state import ModelState

logger = logging.getLogger("rayspec")


async def require_loadable(shared: RouterState, replicas: ReplicaSet, wanted: ModelState) -> None:
    """Raise the error of any worker that could not go from the committed state to `wanted`."""
    load = PendingLoad.between(shared.committed, wanted)
    if not (load.plans or load.adapters):
        return
    seconds = shared.config.timeouts.load
    checks = [_answered(each.call("check_load", load, seconds=seconds)) for each in replicas.up]
    if not any(await asyncio.gather(*checks)) and any(map(has_saved_embeddings, load.adapters)):
        raise EngineError(
            "The adapter was saved with embeddings, and no replica is up to compare them with the model's. "
            "Load it again once the engine answers requests."
        )
    if plan := load.plans.get("drafter"):
        actors = [each.actor.handle for each in replicas.pool if each.actor and each.loaded]
        calls = [actor.check_model.remote(shared.store, "drafter", plan) for actor in actors]
        await asyncio.gather(*(_answered(results([call], seconds, "checking the drafter")) for call in calls))


async def _answered(check: Awaitable[object]) -> bool:
    """Await a check. An actor that is lost meanwhile refuses nothing, because it is rebuilt in any case."""
    try:
        await check
    except WorkerLost:
        logger.info("An actor was lost while it checked a change.", exc_info=True)
        return False
    return True
