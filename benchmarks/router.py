"""How many outputs a second one router carries, from stand-in replicas to stand-in clients.

The router, its supervisors and Ray's calls are the real ones. One process stands in for all the coordinators: each
gives every running request a token a round. Clients poll, and drop what they get.
Usage: python -m benchmarks.router
"""

import asyncio
import functools
import tempfile
import time
from types import SimpleNamespace

import psutil
import ray

from benchmarks.tiny_model import save_tiny_model
from rayspec import Engine
from rayspec.actors.replica.messages import Adoption, PollResult
from rayspec.actors.router.messages import Submission
from rayspec.actors.router.replica_supervisor import ReplicaSupervisor
from rayspec.protocol import EngineOutput, EngineRequest, Sampling, decode, encode, encode_outputs
from rayspec.scheduler.capacity import CapacityReport
from rayspec.scheduler.totals import Totals
from rayspec.tools.figures import cpu_name

RUNNING = 256
ROUND_SECONDS = 0.025
CLIENTS = 4


@ray.remote(num_cpus=0)
class Coordinators:
    """Stands in for every replica's `Coordinator`. Its methods take the replica's id, and then the real arguments."""

    def __init__(self):
        self.ids = {}
        self.commands = {}
        self.rounds = {}
        self.encoded = {}
        self.counts = [0, 0, 0]

    async def adopt(self, replica, incarnation_id, is_traced):
        self.ids[replica], self.commands[replica], self.rounds[replica] = [], 0, self._round()
        return Adoption([], self._room(replica))

    async def command(self, replica, incarnation_id, command):
        self.ids[replica] += [each.id for each in decode(command.starts)]
        self.commands[replica] += 1

    async def poll(self, replica, incarnation_id):
        """Wait for the next round. The tokens of all the rounds since the last poll come in one output."""
        while self._round() == self.rounds[replica]:
            await asyncio.sleep(ROUND_SECONDS - time.monotonic() % ROUND_SECONDS)
        ids = self.ids[replica]
        tokens = self._round() - self.rounds[replica]
        self.rounds[replica] = self._round()
        if (key := (replica, len(ids), tokens)) not in self.encoded:
            self.encoded[key] = encode_outputs([EngineOutput(each, [1000] * tokens) for each in ids])
        self.counts = [old + new for old, new in zip(self.counts, (1, len(ids), len(ids) * tokens), strict=True)]
        return PollResult(self.encoded[key], self._room(replica), {}, None, Totals(), [], [])

    async def take_counts(self):
        counts = self.counts
        self.counts = [0, 0, 0]
        return counts

    def _round(self):
        return int(time.monotonic() / ROUND_SECONDS)

    def _room(self, replica):
        return CapacityReport(RUNNING - len(self.ids[replica]), 1 << 30, 1 << 30, commands=self.commands[replica])


def stand_in(router, coordinators, replicas):
    """Runs in the router's process. Replaces its replica by stand-ins."""
    real = router._replicas.decoding[0]
    for number in range(100, 100 + replicas):
        methods = {
            name: SimpleNamespace(remote=functools.partial(getattr(coordinators, name).remote, number))
            for name in ("adopt", "command", "poll")
        }
        supervisor = ReplicaSupervisor(router._state, number, prefill_only=False)
        supervisor.take_over(
            SimpleNamespace(handle=SimpleNamespace(**methods), group=SimpleNamespace(name=""), stop=lambda: None)
        )
        supervisor.models = router._state.wanted
        router._replicas.supervisors[number] = supervisor
        router._replicas._supervise(supervisor)
    router._replicas.remove(real.id)


def on_its_loop(router, function, *arguments):
    """Call a function on the router's event loop, since `__ray_call__` runs on another thread."""
    loop = next(iter(router._tasks._running)).get_loop()
    loop.call_soon_threadsafe(function, router, *arguments)


async def measure(router, coordinators, replicas, seconds):
    """Fill the replicas, warm up for `seconds`, and then count for as long."""

    async def client(name):
        requests = [
            EngineRequest(f"{name}-{number}", [1] * 8, Sampling(0, 8), 1 << 20)
            for number in range(replicas * RUNNING // CLIENTS)
        ]
        await router.submit.remote(name, 0, [Submission(encode(requests))])
        while True:
            await router.poll.remote(name, 0, None)

    process = psutil.Process(await router.pid.remote())
    clients = [asyncio.create_task(client(f"{number:032}")) for number in range(CLIENTS)]
    await asyncio.sleep(seconds)
    await coordinators.take_counts.remote()
    process.cpu_percent()
    await asyncio.sleep(seconds)
    busy = process.cpu_percent()
    polls, outputs, tokens = await coordinators.take_counts.remote()
    for each in clients:
        each.cancel()
    print(
        f"{replicas} replicas: {outputs / seconds:,.0f} outputs and {tokens / seconds:,.0f} tokens a second, "
        f"a stream's pieces {1e3 * seconds * replicas / polls:.0f} ms apart, router {busy:.0f}% busy"
    )


def main(sizes=(4, 16, 64), seconds=10):
    print(cpu_name())
    with tempfile.TemporaryDirectory() as folder:
        model = save_tiny_model(folder)
        for replicas in sizes:
            with Engine(model, "none", scheduler={"max_running": RUNNING}, progress=False) as engine:
                router = engine._connection.handle.actor
                coordinators = Coordinators.remote()
                ray.get(router.__ray_call__.remote(on_its_loop, stand_in, coordinators, replicas), timeout=60)
                asyncio.run(measure(router, coordinators, replicas, seconds))


if __name__ == "__main__":
    main()
