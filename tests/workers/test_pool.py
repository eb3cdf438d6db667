from random import Random

from rayspec.scheduler.limits import Limits
from rayspec.tools.simulation.workers import DeviceClock
from tests.scheduler.test_scheduler import request
from tests.support.fake_models import PLAIN, executor_for, fake_pool, fake_workers


def test_a_full_pool_drafts_for_those_that_fit_and_evicts_none_of_them():
    limits = Limits(64, 200, 200, proposer=PLAIN, prefix_cache=False)
    pool = fake_pool(Limits(16, 200, 200), DeviceClock(), Random(0), accuracy=1)  # for two of these requests
    executors = {name: executor_for(limits, placement="pool", length=3) for name in "abc"}
    workers = {name: fake_workers(each, Random(0)) for name, each in executors.items()}
    rows = 0
    for name, executor in executors.items():
        executor.add(request(name, 70, 21))
    while any(each.scheduler.requests for each in executors.values()):
        for name, executor in executors.items():
            for pending in executor.next_steps():
                if pending.role == "drafter":
                    (output,) = pool.draft([(name, pending.message)])
                    rows += sum(shape.rows for shape in output.report.timing.shapes)
                executor.complete(pending, output if pending.role == "drafter" else workers[name].run(pending))
    accepted = [sum(each.scheduler.totals.accepted_by_position) for each in executors.values()]
    assert accepted == [15, 15, 0] and rows < 2 * (70 + 21)
    pool.retain([])
    assert pool._worker.drafter.cache.group.usage == 0


def test_a_step_that_arrives_after_the_model_was_freed_gets_no_drafts():
    pool = fake_pool(Limits(64, 200, 200), DeviceClock(), Random(0), accuracy=1)
    pool._worker.drafter = None
    executor = executor_for(Limits(64, 200, 200, proposer=PLAIN), placement="pool", length=3)
    workers = fake_workers(executor, Random(0))
    executor.add(request("a", 20, 9))
    drafts = []
    while executor.scheduler.requests:
        for pending in executor.next_steps():
            if pending.role == "drafter":
                (output,) = pool.draft([("a", pending.message)])
                drafts += output.drafts.counts.tolist()
            else:
                output = workers.run(pending)
            executor.complete(pending, output)
    assert set(drafts) == {0}
