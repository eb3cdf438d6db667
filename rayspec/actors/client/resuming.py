"""Starts the engine with which a batch, a training run or an evaluation goes on."""

import contextlib
import logging
from collections.abc import Callable

from rayspec.actors.client.connection import Connection
from rayspec.config.settings import Config
from rayspec.planning.activations import other_auto_activations

logger = logging.getLogger("rayspec")


def connect_for_resuming(
    config: Config, address: str | None, undo: contextlib.ExitStack, continues_work: Callable[[Connection], bool]
) -> Connection:
    """Launch an engine that has the activations with which the work began, and connect to it.

    `auto` can have meant another type then, and only a started engine has a fingerprint that shows it. So if the
    first engine does not continue the work, it is replaced by one with the other type. The caller must still check
    the engine that it gets, since the weights may have changed too.
    """
    with contextlib.ExitStack() as first_engine:
        connection = Connection.to_new_engine(config, address, first_engine)
        plan = connection.handle.topology.target
        other = other_auto_activations(config.target, plan.spec, plan.device, plan.activations)
        if other is None or continues_work(connection):
            undo.enter_context(first_engine.pop_all())
            return connection

    logger.warning("The earlier work was not done with these %s activations. Trying %s.", plan.activations, other)
    return Connection.to_new_engine(config.with_activations(other), address, undo)
