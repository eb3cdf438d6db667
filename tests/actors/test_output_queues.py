import asyncio

from rayspec.actors.output_queues import OutputQueues
from rayspec.protocol import EngineOutput


def test_a_new_epoch_voids_a_clients_requests_and_its_unread_outputs_but_no_other_clients():
    queues = OutputQueues()
    for client in "ab":
        queues.expect(client, client.upper())
        queues.post([EngineOutput(client.upper(), [1])])
    assert (queues.renew("a", 1), queues.renew("a", 0), queues.is_current("a", 0)) == (["A"], [], False)
    queues.expect("a", "A")
    queues.post([EngineOutput("A", [2])])
    assert [[each.token_ids for each in asyncio.run(queues.collect(client))] for client in "ab"] == [[[2]], [[1]]]


def test_requests_are_abandoned_after_a_minute_of_health_checks_without_their_client():
    queues = OutputQueues()
    for client in "ab":
        queues.expect(client, client.upper())
        queues.renew(client, 0)
    abandoned = [queues.renew("a", 0) + queues.abandoned() for _ in range(61)]
    assert abandoned == [[]] * 60 + [["B"]]
