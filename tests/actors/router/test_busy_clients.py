import asyncio

from rayspec.actors.router.busy_clients import BusyClients


def restarted(saved):
    writes = []
    return BusyClients(saved, lambda epochs: writes.append(dict(epochs))), writes


def test_only_a_change_of_the_busy_clients_is_written():
    clients, writes = restarted({})
    for client, epoch in ("a", 0), ("a", 0), ("b", 0), ("a", 1):
        clients.add(client, epoch)
    clients.keep_only({"a", "b"})
    clients.keep_only({"b"})
    assert writes == [{"a": 0}, {"a": 0, "b": 0}, {"a": 1, "b": 0}, {"b": 0}]


def test_a_restarted_router_waits_until_each_busy_client_is_in_a_later_epoch():
    async def run():
        clients, _ = restarted({"a": 0, "b": 2})
        waiting = asyncio.create_task(clients.await_return(60))
        done = []
        for client, epoch in ("new", 0), ("a", 1), ("b", 2), ("b", 3):
            clients.add(client, epoch)
            await asyncio.wait([waiting], timeout=0.01)
            done.append(waiting.done())
        return done

    assert asyncio.run(run()) == [False, False, False, True]


def test_a_client_that_is_awaited_is_kept_for_a_second_restart_until_it_is_given_up():
    clients, writes = restarted({"gone": 0})
    clients.keep_only(set())
    assert writes == []
    asyncio.run(clients.await_return(0))
    clients.keep_only(set())
    assert writes == [{}]
