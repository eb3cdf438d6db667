"""Restarts a router that hangs, and waits for one that restarts."""

import logging
import time
from collections.abc import Callable
from typing import Any

import ray

from rayspec.cluster.calls import logging_failure, result
from rayspec.cluster.ray_internals import ON_HEAD, actor_id, actor_is_dead
from rayspec.config.settings import TimeoutsConfig
from rayspec.errors import EngineError

_START_SECONDS = 60
_RETRY_SECONDS = 0.1


def restart_if_hung(router: Any, seconds: float) -> bool:
    """Restart the router if it gives no answer for `seconds`, and return whether it was restarted.

    The router is asked from its own node. A client that timed out may itself have been paused or cut off, and the
    router's other clients must not pay for that.
    """
    task = ray.remote(_probe).options(num_cpus=0, resources=ON_HEAD, max_retries=0)
    return result(task.remote(router, seconds), seconds + _START_SECONDS, "checking on the router")


def _probe(router: Any, seconds: float) -> bool:
    answered, _ = ray.wait([router.pid.remote()], timeout=seconds)
    if not answered:
        ray.kill(router, no_restart=False)
    return not answered


def await_restart(router: Any, timeouts: TimeoutsConfig, given_up: Callable[[], bool] = lambda: False) -> None:
    """Wait until a router answers again. Raises if it is gone for good."""
    deadline = time.monotonic() + timeouts.recovery
    while not given_up():
        with logging_failure("The router is not back yet.", logging.DEBUG):
            result(router.pid.remote(), timeouts.stall, "restarting")
            return
        if actor_is_dead(actor_id(router)):
            raise EngineError("The engine has been shut down, or the program that started it has ended.")
        if time.monotonic() > deadline:
            raise EngineError(f"The engine's router has been down for {timeouts.recovery:g} s. See Ray's logs.")
        time.sleep(_RETRY_SECONDS)
