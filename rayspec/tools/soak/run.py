"""One soak: the schedule of faults, what is measured around each, and the result."""

import asyncio
import contextlib
import logging
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Any

import psutil
import ray

from rayspec.actors.router.actor import Router
from rayspec.cluster.calls import await_result, result
from rayspec.cluster.session import Cluster
from rayspec.config.sampling_params import SamplingParams
from rayspec.config.settings import build_config
from rayspec.engine import Engine
from rayspec.errors import EngineError
from rayspec.tools.figures import print_rows
from rayspec.tools.soak.faults import ADAPTER_SWAPPED, CLIENT_SUSPENDED, WEIGHTS_UPDATED, Fault, inject, possible_faults
from rayspec.tools.soak.memory import MemoryLog
from rayspec.tools.soak.remote_clients import RemoteClients
from rayspec.tools.soak.swaps import ADAPTER, Swaps
from rayspec.tools.soak.traffic import Traffic, make_cases, record_answers

logger = logging.getLogger("rayspec")

_CASES = 100
_RECOVERY_SECONDS = 600
_SUSPENSION_SECONDS = 70  # The router drops the requests of a client that has been silent for 60 s.


@dataclass(slots=True)
class Findings:
    pauses: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    recoveries: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    memory: MemoryLog = field(default_factory=MemoryLog)  # It is sampled before each fault.
    paused: list[int] = field(default_factory=list)  # How many requests the scheduler had paused, before each fault.
    outcomes: Counter[str] = field(default_factory=Counter)  # Of the requests.
    stale_after: list[str] = field(default_factory=list)  # The faults after which the wrong version was served.


def soak(settings: dict[str, Any], minutes: float, faults: int, clients: int, seed: int) -> None:
    """Run traffic while injecting faults, and print the findings.

    Raises if a request was lost or altered, if memory grew, or if anything stayed reserved.
    """
    with contextlib.ExitStack() as undo:
        undo.callback(Cluster.acquire("local").release)
        folder = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="rayspec-")))
        resources = ray.available_resources()
        with Engine(**settings) as engine:
            run = Soak(engine, list(build_config(settings).lora), folder, seed)
            findings = asyncio.run(run.run(60 * minutes, faults, clients))
            idle = _wait_until(lambda: _holds_nothing(engine), 30)
            totals = engine._connection.ask(Router.status).totals
        freed = _wait_until(lambda: _devices(ray.available_resources()) == _devices(resources), 30)
    _print(findings)
    print(
        f"{totals.preemptions} preemptions, and up to {totals.peak_swap_bytes / 1e6:.0f} MB of a replica's swap space"
    )
    checks = {
        "requests were lost or altered": set(findings.outcomes) <= {"identical", "hung up"},
        f"the wrong version was served after: {', '.join(findings.stale_after)}": not findings.stale_after,
        "KV blocks were left held": idle,
        "Ray's resources were not freed": freed,
    }
    for growth in findings.memory.growths():
        checks[f"the memory of {growth.name} grew"] = growth.is_flat
    if failed := [problem for problem, passed in checks.items() if not passed]:
        raise EngineError(f"The soak failed: {', and '.join(failed)}. Please report it, with the seed {seed}.")
    print("Passed: no block is held, and all of Ray's resources are free.")


class Soak:
    """Records an engine's undisturbed answers, and then runs clients against it while faults are injected."""

    def __init__(self, engine: Engine, adapters: list[str], folder: Path, seed: int) -> None:
        self._engine = engine
        self._random = Random(seed)
        self._findings = Findings()
        self._kinds = [*possible_faults(engine), CLIENT_SUSPENDED]
        self._swaps: Swaps | None = None
        self._fingerprints: dict[tuple[int, int], str] = {}  # For each combination of the weights and the adapter.
        handle = engine._connection.handle
        if handle.topology.target.spec.fallback:  # Such a model takes neither updates nor adapters.
            cases = make_cases(_CASES, self._random)
            record_answers(engine, cases)
        else:
            self._kinds += [WEIGHTS_UPDATED, ADAPTER_SWAPPED]
            self._swaps = Swaps(engine, folder)
            cases = make_cases(_CASES, self._random, [*adapters, ADAPTER])
            for combination in self._swaps.each_combination():
                record_answers(engine, cases)
                self._fingerprints[combination] = self._served_fingerprint()
        self._traffic = Traffic(engine, cases, self._random)
        self._remote = ray.remote(RemoteClients).options(num_cpus=0).remote(handle, cases, seed + 1)
        self._remote_process = psutil.Process(result(self._remote.pid.remote(), _RECOVERY_SECONDS, "starting"))

    async def run(self, seconds: float, faults: int, clients: int) -> Findings:
        """A quarter of the clients, and at least one, run in the process that is suspended."""
        began = time.monotonic()
        remote_clients = max(1, clients // 4)
        remote_run = self._remote.run.remote(remote_clients)
        tasks = [asyncio.create_task(self._traffic.client()) for _ in range(clients - remote_clients)]
        schedule: list[Fault] = []
        while len(schedule) < faults:
            schedule += self._random.sample(self._kinds, len(self._kinds))
        for number, fault in enumerate(schedule[:faults], 1):
            due = began + seconds * (number - self._random.uniform(0.5, 1)) / faults
            await asyncio.sleep(due - time.monotonic())
            await self._measure(fault)
            requests = self._traffic.counts.total()
            print(f"Fault {number} of {faults}: {fault}; {requests} local requests so far", file=sys.stderr)
        await asyncio.sleep(began + seconds - time.monotonic())
        self._traffic.going = False
        self._remote.stop.remote()
        await asyncio.wait_for(asyncio.gather(*tasks), _RECOVERY_SECONDS)
        remote_counts = await await_result(remote_run, _RECOVERY_SECONDS, "finishing its requests")
        ray.kill(self._remote)
        self._findings.outcomes = self._traffic.counts + remote_counts
        return self._findings

    async def _measure(self, fault: Fault) -> None:
        findings = self._findings
        findings.memory.sample()
        findings.paused.append((await self._engine._connection.status()).paused)
        self._traffic.longest_pause = 0.0
        began = time.monotonic()
        await asyncio.to_thread(self._inject_and_recover, fault)
        findings.recoveries[str(fault)].append(time.monotonic() - began)
        await asyncio.sleep(2)  # The paused streams go on meanwhile.
        findings.pauses[str(fault)].append(self._traffic.longest_pause)
        if self._swaps and await asyncio.to_thread(self._served_fingerprint) != self._fingerprints[self._swaps.loaded]:
            findings.stale_after.append(str(fault))

    def _inject_and_recover(self, fault: Fault) -> None:
        if fault == CLIENT_SUSPENDED:
            self._remote_process.suspend()
            time.sleep(_SUSPENSION_SECONDS)
            self._remote_process.resume()
        elif self._swaps and fault == WEIGHTS_UPDATED:
            self._swaps.swap_weights()
        elif self._swaps and fault == ADAPTER_SWAPPED:
            self._swaps.swap_adapter()
        else:
            _break_and_recover(self._engine, fault, self._random)

    def _served_fingerprint(self) -> str:
        """Ask for one token, to learn which weights and which adapter a new request gets."""
        return self._engine.generate("The", SamplingParams(max_tokens=1, lora=ADAPTER))[0].fingerprint


def _break_and_recover(engine: Engine, fault: Fault, random: Random) -> None:
    process = inject(engine, fault, random)
    try:
        gone = _wait_until(lambda: process is None or not process.is_running(), _RECOVERY_SECONDS)
        # Give the router a moment to notice, or the engine could still look healthy from before the fault.
        _wait_until(lambda: process is None or fault.victim == "router" or not _is_healthy(engine), 3)
        if not (gone and _wait_until(lambda: _is_healthy(engine), _RECOVERY_SECONDS)):
            raise EngineError(f"The engine did not recover after: {fault}. Its replicas are {engine.replicas()}.")
    finally:
        with contextlib.suppress(psutil.Error):
            if process:
                process.kill()


def _holds_nothing(engine: Engine) -> bool:
    status = engine._connection.ask(Router.status)
    return not (status.target_cache_usage or status.swap_bytes)


def _is_healthy(engine: Engine) -> bool:
    try:
        status = engine._connection.ask(Router.status)
    except EngineError:
        logger.debug("The router is restarting.", exc_info=True)
        return False
    return all(each.state == "up" for each in status.replicas) and not status.drafters_down


def _wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    """Poll a condition for up to `seconds`, and return whether it came true."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.25)
    return True


def _devices(resources: dict[str, float]) -> list[float]:
    return [round(resources.get(name, 0), 4) for name in ("CPU", "GPU")]


def _print(findings: Findings) -> None:
    columns = (
        ("fault", "fault", "{}"),
        ("times", "times", "{}"),
        ("median pause s", "pause", "{:.1f}"),
        ("longest pause s", "longest", "{:.1f}"),
        ("whole again after s", "whole", "{:.1f}"),
    )
    rows = [
        {
            "fault": name,
            "times": len(pauses),
            "pause": statistics.median(pauses),
            "longest": max(pauses),
            "whole": statistics.median(findings.recoveries[name]),
        }
        for name, pauses in sorted(findings.pauses.items())
    ]
    print_rows(columns, rows)
    outcomes = ", ".join(f"{count} {name}" for name, count in findings.outcomes.most_common())
    print(f"{findings.outcomes.total()} requests: {outcomes}")
    print(f"Requests were paused before {sum(map(bool, findings.paused))} faults, up to {max(findings.paused)} at once")
    for growth in findings.memory.growths():
        sizes = f"{growth.middle / 1e6:,.0f} MB in the middle third, and {growth.last / 1e6:,.0f} MB in the last"
        print(f"Resident memory of {growth.name}: {sizes}")
