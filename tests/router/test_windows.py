"""A call that is too large to be queued at once is still one unit."""

from rayspec.protocol import EngineOutput, EngineRequest, Sampling, Stats
from tests.router.test_dispatcher import Named, add, dispatcher, report, started


def add_call(made, count, window, **options):
    requests = [EngineRequest(str(number), [1], Sampling(10, 1), 99, **options) for number in range(count)]
    made.add_call(requests, window)


def finish(made, name):
    output = EngineOutput(made.requests[name].attempt, [7], finish_reason="stop", stats=Stats())
    report(made, 0, 8, [output])


def test_a_request_starts_when_another_of_its_call_has_ended():
    made = dispatcher(rows=(8,))
    add_call(made, count=5, window=2)
    assert started(made) == {0: ["0", "1"]}
    finish(made, "1")
    assert started(made) == {0: ["2"]}
    made.abort("3")
    assert started(made) == {}
    made.abort("0")
    assert started(made) == {0: ["4"]}


def test_a_deferred_request_does_not_go_ahead_of_a_caller_who_has_been_queued():
    now = [0.0]
    made = dispatcher("least_loaded", rows=(1,), clock=lambda: now[0])
    add_call(made, count=2, window=1)
    assert started(made) == {0: ["0"]}
    now[0] = 1.0
    add(made, "other")
    now[0] = 2.0
    finish(made, "0")
    assert started(made) == {0: ["other", "1"]}


def test_a_pause_that_waits_lets_the_whole_call_run():
    made = dispatcher(rows=(8,))
    add_call(made, count=3, window=1)
    made.pause_admission()
    for name in "012":
        assert made.num_unpaused == 3 - int(name)
        assert started(made) == {0: [name]}
        finish(made, name)
    assert made.num_unpaused == 0


def test_a_pause_that_keeps_holds_the_whole_call_and_its_window_applies_afterwards():
    made = dispatcher(rows=(8,))
    add_call(made, count=5, window=2)
    started(made)
    made.pause_all()
    assert started(made) == {}
    assert made.num_unpaused == 0
    made.resume()
    assert started(made) == {0: ["0", "1"]}


def test_the_whole_call_keeps_the_adapter_that_it_began_with():
    made = dispatcher(rows=(8,))
    made.versions = Named(sql=1)
    add_call(made, count=2, window=1, lora="sql")
    started(made)
    made.versions = Named(sql=2)
    finish(made, "0")
    (later,) = made.take_commands()[0].starts
    assert later.adapter == 1
