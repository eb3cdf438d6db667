"""Executors decide which worker drafts, and what overlaps. An executor makes steps, and its caller sends them."""

from collections.abc import Callable

from rayspec.kv_cache.connector import KVConnector
from rayspec.protocol import PassCost
from rayspec.scheduler.executors.colocated import ColocatedExecutor
from rayspec.scheduler.executors.dedicated import DedicatedExecutor
from rayspec.scheduler.executors.executor import AcceptanceRule, Executor
from rayspec.scheduler.executors.pool import PoolExecutor
from rayspec.scheduler.limits import Limits
from rayspec.scheduler.scheduler import Scheduler
from rayspec.speculation.control.policies.policy import Speculation

_EXECUTORS: dict[str, type[Executor]] = {
    "colocated": ColocatedExecutor,
    "dedicated": DedicatedExecutor,
    "pool": PoolExecutor,
}


def build_executor(
    limits: Limits,
    speculation: Speculation,
    costs: tuple[PassCost, PassCost | None],
    clock: Callable[[], float],
    placement: str = "colocated",
    rule: AcceptanceRule | None = None,
    connector: KVConnector | None = None,
) -> Executor:
    """Build a scheduler and its executor.

    `costs` are first estimates for the target and the draft model. `placement` says where the draft model runs.
    """
    if rule is None:
        rule = AcceptanceRule()
    scheduler = Scheduler(limits, clock, connector)
    executor_class = _EXECUTORS[placement]
    return executor_class(scheduler, speculation, costs, rule)
