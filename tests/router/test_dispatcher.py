import pytest

from rayspec.errors import RequestError
from rayspec.frontend.prompts import samples_of
from rayspec.protocol import EngineOutput, EngineRequest, Sampling, Stats
from rayspec.router.dispatcher import Dispatcher
from rayspec.router.draft_pool import assign_drafters
from rayspec.router.replica import Replica
from rayspec.router.settings import Routing
from rayspec.router.versions import Versions
from rayspec.scheduler.capacity import CapacityReport


class BySeed:
    def predict(self, request):
        return request.sampling.seed

    def observe(self, request, cut):
        pass


def room(rows=8, **others):
    return CapacityReport(**{"rows": rows, "tokens": 99_999, "prefill_tokens": 99_999, "slots": 99} | others)


def dispatcher(policy="predicted", rows=(8, 8), clock=float, **routing):
    made = Dispatcher(Routing(policy, **routing), BySeed(), clock)
    for number, free in enumerate(rows):
        made.replica_up(Replica(number, 4096, 8), room(free))
    return made


def add(made, name, predicted=10, prompt=(1,), max_tokens=9999, **options):
    made.add(EngineRequest(name, list(prompt), Sampling(predicted, len(prompt)), max_tokens, **options))


def place(made, *arguments, **options):
    add(made, *arguments, **options)
    (replica,) = made.take_commands()
    return replica


def started(made):
    """The requests that each replica is sent now."""
    return {
        number: [each.id.partition("/")[0] for each in commands.starts]
        for number, commands in made.take_commands().items()
        if commands.starts
    }


def report(made, number, rows, outputs=(), **others):
    made.receive(number, list(outputs), room(rows, commands=made.replicas[number].num_commands_sent, **others))


def test_each_policy_places_by_its_own_measure():
    for policy, expected in {
        "predicted": [0, 1, 1, 1],
        "least_loaded": [0, 1, 0, 1],
        "round_robin": [0, 1, 0, 1],
    }.items():
        made = dispatcher(policy)
        assert [place(made, str(n), length) for n, length in enumerate([500, 10, 10, 10])] == expected


def test_max_tokens_caps_a_prediction_and_running_predictions_replace_it():
    made = dispatcher()
    assert [place(made, "capped", 500, max_tokens=5), place(made, "b", 50), place(made, "c", 10)] == [0, 1, 0]
    made.receive(0, [EngineOutput(made.requests["c"].attempt, [7], remaining=900)], None)
    assert place(made, "d", 10) == 1


def test_a_cached_prefix_outweighs_a_little_more_work():
    made = dispatcher()
    long = range(2000)
    assert [place(made, "a", 50, long), place(made, "b", 10)] == [0, 1]
    made.receive(0, [EngineOutput(made.requests["a"].attempt, [7])], None)
    assert [place(made, "same", 10, long), place(made, "other", 10, range(1, 2000))] == [0, 1]


def test_shortest_first_yields_to_priority_and_to_age():
    now = [0.0]
    made = dispatcher(rows=[0], clock=lambda: now[0])
    for now[0], name, predicted, priority in (
        (0, "long", 60, 0),
        (1, "short", 5, 0),
        (99, "late", 1, 0),
        (99, "urgent", 70, -1),
    ):
        add(made, name, predicted, priority=priority)
    report(made, 0, 4)
    assert started(made) == {0: ["urgent", "short", "long", "late"]}


def test_new_replicas_work_on_the_backlog_at_once():
    made = dispatcher("round_robin", rows=[8])
    for number in range(1000):
        add(made, str(number))
    assert [*map(len, started(made).values())] == [8]
    for number in 1, 2, 3:
        made.replica_up(Replica(number, 4096, 8), room())
    assert [*map(len, started(made).values())] == [8] * 3
    assert sum(each.replica is None for each in made.requests.values()) == 968


def test_a_report_that_crossed_a_command_does_not_offer_the_same_rows_twice():
    made = dispatcher(rows=[2])
    for name in "abcd":
        add(made, name)
    assert started(made) == {0: ["a", "b"]}
    made.receive(0, [], room(3, commands=0))
    assert started(made) == {0: ["c"]}


@pytest.mark.parametrize("short_of", [{"tokens": 99}, {"prefill_tokens": 0}])
def test_free_rows_are_not_enough(short_of):
    made = dispatcher(rows=[0])
    report(made, 0, 8, **short_of)
    add(made, "a", prompt=range(100))
    assert not started(made)


def test_a_free_row_is_used_before_any_request_is_paused():
    made = dispatcher(rows=[0, 1], head_start=16)
    report(made, 0, 0, pauses=9, pausable=[(0, False), (0, True)])
    for name in "abc":
        add(made, name)
    assert started(made) == {1: ["a"], 0: ["b"]}  # the other of its requests is within its own head start


def test_a_request_waits_a_while_for_the_replica_with_its_prefix_if_others_can_use_the_room():
    made = dispatcher(rows=[1, 0])
    long = range(2000)
    assert place(made, "first", 10, long) == 0
    for number in range(-1, 12):
        add(made, str(number), 10, long if number < 0 else [1])
    order = [name for _ in range(9) for name in (report(made, 1, 1), started(made)[1])[1]]
    assert order == [*"01234567", "-1"]

    add(made := dispatcher(rows=[1, 0]), "first", 10, long)
    add(made, "alone", 10, long)
    assert started(made) == {0: ["first"]}
    report(made, 1, 1)
    assert started(made) == {1: ["alone"]}


def test_a_replica_with_a_free_row_takes_over_a_paused_request_with_its_kv():
    now = [0.0]
    made = dispatcher(rows=[2, 0], clock=lambda: now[0])
    assert [place(made, name) for name in "ab"] == [0, 0]
    now[0] = 1.0
    attempt = made.requests["b"].attempt
    report(made, 1, 1)
    report(made, 0, -1, [EngineOutput(attempt, [7])], began_waiting=[attempt])
    assert made.take_commands()[0].give_back == [attempt]
    given = EngineOutput(attempt, finish_reason="transfer", stats=Stats(rounds=3))
    made.receive(0, [given], room(0, commands=3), {attempt: "its KV"})
    ((number, commands),) = made.take_commands().items()
    assert (number, commands.starts[0].output, [*commands.saved_kv.values()]) == (1, [7], ["its KV"])
    report(made, 1, 1, [EngineOutput(commands.starts[0].id, [8], finish_reason="stop", stats=Stats(rounds=1))])
    stats = made.take_outputs()[-1].stats
    assert (stats.rounds, stats.replays) == (4, 0)


def test_only_running_requests_are_blamed_when_a_coordinator_dies():
    made = dispatcher("round_robin", rows=[2])
    for name in "running", "paused", "queued":
        add(made, name)
    made.take_commands()
    report(made, 0, 0, began_waiting=[made.requests["paused"].attempt])
    made.replica_lost(0, "Killed.")
    assert {name: each.crash_count for name, each in made.requests.items()} == {"running": 1, "paused": 0, "queued": 0}


def test_a_prefill_replica_waits_for_its_decoders():
    made = dispatcher(rows=[2])
    made.replica_up(Replica(1, 4096, 8, prefill_only=True), room())
    for number in range(100):
        add(made, str(number))
    for _ in range(20):
        made.take_commands()
        done = [EngineOutput(each, [7], finish_reason="transfer", stats=Stats()) for each in made.replicas[1].requests]
        report(made, 1, 8, done)
    assert sum(bool(each.source.output) for each in made.requests.values()) == 3  # one for each row, and the next


def test_a_request_that_is_sent_again_goes_to_the_replica_that_had_it():
    made = dispatcher("round_robin", rows=[8])
    made.replica_up(Replica(1, 4096, 8), room(), ["a/5"])
    assert place(made, "a", output=[7]) == 1


def test_replicas_are_spread_over_the_pool_and_move_only_when_they_must():
    whole = assign_drafters(range(4), [0, 1], {})
    assert whole == {0: 0, 1: 1, 2: 0, 3: 1} == assign_drafters(range(4), [0, 1], whole)
    assert (short := assign_drafters(range(4), [1], whole)) == dict.fromkeys(range(4), 1)
    assert sorted(assign_drafters(range(4), [0, 1], short).values()) == [0, 0, 1, 1]
    assert assign_drafters(range(4), [], whole) == {}


def test_an_answer_that_the_front_end_cuts_is_stopped_and_learnt_at_its_real_length():
    made = dispatcher()
    learnt = []
    made._predictor.observe = lambda request, cut: learnt.append((len(request.output), cut))
    replica = place(made, "a", 50)
    attempt = made.requests["a"].attempt
    made.receive(replica, [EngineOutput(attempt, [7] * 9)], None)
    made.end_at("a", 4)
    assert (learnt, made.take_commands()[replica].stops, made.requests) == ([(4, False)], [attempt], {})


def test_samples_of_one_prompt_share_a_replica_while_it_has_room():
    made = dispatcher(rows=(3, 8))
    for name in "a", "b":
        for sample in samples_of(EngineRequest(name, [1], Sampling(10, 1), 99), 4):
            made.add(sample)
    assert [*map(sorted, started(made).values())] == [["a.0", "a.1", "a.2"], ["a.3", "b.0", "b.1", "b.2", "b.3"]]


def test_held_requests_go_on_from_their_tokens_and_outlast_the_wait_for_a_replica():
    now = [0.0]
    made = dispatcher(rows=(1,), clock=lambda: now[0], recovery_seconds=5)
    place(made, "running")
    report(made, 0, 0, [EngineOutput(attempt := made.requests["running"].attempt, [7, 8])])
    add(made, "queued")
    made.pause_all()
    for name in "late", "cancelled":
        add(made, name)
    assert made.take_commands()[0].stops == [attempt] and made.take_outputs()[0].token_ids == [7, 8]
    report(made, 0, 8, [EngineOutput(attempt, [9])])
    made.abort("cancelled")
    made.replica_lost(0, "")
    now[0] = 99
    made.expire("")
    made.replica_up(Replica(0, 4096, 8), room())
    assert not started(made) and [each.request_id for each in made.take_outputs()] == ["cancelled"]
    made.resume()
    starts = made.take_commands()[0].starts
    assert [(each.id.partition("/")[0], each.output) for each in starts] == [
        ("running", [7, 8]),
        ("queued", []),
        ("late", []),
    ]


class Named(Versions):
    def __init__(self, **numbers):
        self.numbers = numbers

    def bind(self, request, began_on):
        if request.lora not in self.numbers:
            raise RequestError("No such adapter.")
        request.adapter = self.numbers[request.lora]


@pytest.mark.parametrize(("names_after", "late"), [({"sql": 2}, {"late": 2}), ({}, {})])
def test_a_request_that_is_held_before_its_first_token_keeps_its_adapter(names_after, late):
    made = dispatcher(rows=(8,))
    made.versions = Named(sql=1)
    place(made, "prefilling", lora="sql")
    made.pause_all()
    add(made, "late", lora="sql")
    made.versions = Named(**names_after)
    made.resume()
    starts = made.take_commands()[0].starts
    assert {each.id.partition("/")[0]: each.adapter for each in starts} == {"prefilling": 1} | late
