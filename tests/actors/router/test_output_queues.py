from rayspec.actors.router.output_queues import OutputQueues
from rayspec.protocol import EngineOutput


def queues_with_two_clients():
    queues = OutputQueues()
    for client in "ab":
        queues.expect(client, client.upper())
        queues.post([EngineOutput(client.upper(), [1])])
    return queues


def unread_tokens(queues, client):
    return [each.token_ids for each in queues.queue_of(client).take()]


def test_a_new_epoch_voids_a_clients_requests_and_its_unread_outputs_but_no_other_clients():
    queues = queues_with_two_clients()
    assert queues.renew("a", 1) == ["A"]
    assert queues.renew("a", 0) == []
    assert queues.queue_of("a").epoch == 1
    queues.expect("a", "A")
    queues.post([EngineOutput("A", [2])])
    assert unread_tokens(queues, "a") == [[2]]
    assert unread_tokens(queues, "b") == [[1]]


def test_a_silent_clients_requests_are_dropped_after_a_minute_and_its_queue_shows_that():
    queues = queues_with_two_clients()
    ids = {client: queues.queue_of(client).id for client in "ab"}
    abandoned = [queues.renew("a", 0) + queues.take_abandoned() for _ in range(61)]
    assert abandoned == [[]] * 59 + [["B"], []]
    assert queues.queue_of("a").id == ids["a"]
    assert queues.queue_of("b").id != ids["b"]
    assert unread_tokens(queues, "b") == [[1]]


def test_a_client_whose_last_outputs_were_dropped_unread_finds_a_new_queue():
    queues = queues_with_two_clients()
    queues.post([EngineOutput("A", finish_reason="stop")])
    first_id = queues.queue_of("a").id
    for _ in range(600):
        queues.take_abandoned()
    assert unread_tokens(queues, "a") == []
    assert queues.queue_of("a").id != first_id
