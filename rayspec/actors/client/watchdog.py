"""Restarts a router that hangs, and waits for a router that is restarting."""

import logging
import time
from collections.abc import Callable

import ray

from rayspec.actors.router.actor import Router
from rayspec.cluster.calls import Call, Handle, logging_failure, remote, result
from rayspec.cluster.ray_internals import ON_HEAD, actor_id, actor_is_dead
from rayspec.config.settings import TimeoutsConfig
from rayspec.errors import EngineError

_TASK_START_SECONDS = 60
_RETRY_SECONDS = 0.1


def restart_if_hung(router: Handle[Router], seconds: float) -> bool:
    """Restart the router if it gives no answer for `seconds`, and return whether it was restarted.

    The router is asked from its own node. A client that timed out may itself have been paused or cut off, and the
    router's other clients must not pay for that.
    """
    task = ray.remote(_ping_or_restart).options(num_cpus=0, resources=ON_HEAD, max_retries=0)
    call: Call[bool] = task.remote(router, seconds)
    return result(call, seconds + _TASK_START_SECONDS, "checking on the router")


def await_restart(
    router: Handle[Router], timeouts: TimeoutsConfig, has_given_up: Callable[[], bool] = lambda: False
) -> None:
    """Wait until a router answers again, and raise if it is gone for good."""
    deadline = time.monotonic() + timeouts.recovery
    while not has_given_up():
        with logging_failure("The router is not back yet.", logging.DEBUG):
            result(remote(router, Router.pid), timeouts.stall, "restarting")
            return
        if actor_is_dead(actor_id(router)):
            raise EngineError("The engine has been shut down, or the program that started it has ended.")
        if time.monotonic() > deadline:
            raise EngineError(f"The engine's router has been down for {timeouts.recovery:g} s. See Ray's logs.")
        time.sleep(_RETRY_SECONDS)


def _ping_or_restart(router: Handle[Router], seconds: float) -> bool:
    answered, _ = ray.wait([remote(router, Router.pid)], timeout=seconds)
    if answered:
        return False
    ray.kill(router, no_restart=False)
    return True
