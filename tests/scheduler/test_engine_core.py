"""The command loop that the coordinator and the simulator share."""

from rayspec.scheduler.engine_core import EngineCore
from rayspec.scheduler.limits import Limits
from tests.scheduler.test_scheduler import request
from tests.support.fake_models import executor_for


def new_core():
    return EngineCore(executor_for(Limits(64, 100, 100), length=3))


def test_a_request_that_is_stopped_while_deferred_is_never_admitted():
    core = new_core()
    core.execute(stops=[], give_back=[], starts=[request("a"), request("b")])
    core.execute(stops=["a"], give_back=[], starts=[])

    assert not core.is_deferred("a")
    core.admit("b")
    assert list(core.scheduler.requests) == ["b"]
    assert core.take_report().capacity.commands == 2


def test_a_request_that_the_scheduler_refuses_ends_with_its_error_in_one_report():
    core = new_core()
    too_long = request("a")
    too_long.prompt = [5] * 200
    core.execute(stops=[], give_back=[], starts=[too_long])
    core.admit("a")

    (output,) = core.take_report().outputs
    assert (output.request_id, output.finish_reason, output.bad_request) == ("a", "error", True)
    assert core.take_report().outputs == []


def test_a_new_router_gets_the_ids_of_the_dropped_requests_and_none_of_their_outputs():
    core = new_core()
    core.execute(stops=[], give_back=[], starts=[request("admitted"), request("deferred")])
    core.admit("admitted")

    assert core.reset() == ["admitted", "deferred"]
    report = core.take_report()
    assert (report.outputs, report.capacity.commands, core.requests) == ([], 0, [])
