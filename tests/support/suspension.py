"""Stands in for Ctrl-Z on an engine's client, without the minutes that the router would wait for it."""

import contextlib

import ray

from tests.support.waiting import eventually


def in_router(engine, function):
    return ray.get(engine._connection.handle.actor.__ray_call__.remote(function), timeout=60)


@contextlib.contextmanager
def suspended_client(engine, seconds):
    """Stop the client's thread, and have the router count this many seconds of silence before the block begins."""
    client = engine._connection._client
    client_id = client._id

    def silence(router):
        queue = router._output_queues._queues.get(client_id)
        return queue.num_missed_checks if queue else None

    def skip_to(missed):
        in_router(
            engine, lambda router: setattr(router._output_queues.queue_of(client_id), "num_missed_checks", missed)
        )

    with client._changed:
        eventually(lambda: in_router(engine, silence) >= 2)  # The client's last poll has arrived.
        skip_to(59)
        eventually(lambda: in_router(engine, silence) >= 60)
        if seconds > 600:
            skip_to(599)
            eventually(lambda: in_router(engine, silence) is None)
        yield
