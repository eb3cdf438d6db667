"""One soak: the schedule of faults, what is measured around each, and the result."""

import asyncio
import contextlib
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random
from typing import Any

import psutil
import ray

from rayspec.actors.cluster import Cluster
from rayspec.config.settings import build_config
from rayspec.engine import Engine
from rayspec.errors import EngineError
from rayspec.tools.figures import print_rows
from rayspec.tools.soak.faults import Fault, inject, possible_faults
from rayspec.tools.soak.traffic import Traffic, undisturbed

_CASES = 100
_RECOVERY_SECONDS = 600
_MEMORY_GROWTH = 1.1


@dataclass(slots=True)
class Findings:
    pauses: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    recoveries: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    memory: list[int] = field(default_factory=list)  # resident bytes of all processes, before each fault
    paused: list[int] = field(default_factory=list)  # how many requests the scheduler had paused, before each fault


def soak(settings: dict[str, Any], minutes: float, faults: int, clients: int, seed: int) -> None:
    """Run traffic while injecting faults, and print the findings.

    Raises if a request was lost or altered, if memory grew, or if anything stayed reserved.
    """
    random, findings = Random(seed), Findings()
    with contextlib.ExitStack() as undo:
        undo.callback(Cluster.acquire("local").release)
        resources = ray.available_resources()
        with Engine(**settings) as engine:
            traffic = Traffic(engine, undisturbed(engine, _CASES, random, build_config(settings).lora), random)
            asyncio.run(_run(traffic, findings, 60 * minutes, faults, clients))
            idle = _wait_until(lambda: _holds_nothing(engine), 30)
            totals = engine._connection.ask("status").totals
        freed = _wait_until(lambda: _devices(ray.available_resources()) == _devices(resources), 30)
    third = max(1, len(findings.memory) // 3)
    warm, last = (
        statistics.median(part)
        for part in (findings.memory[third : 2 * third] or findings.memory, findings.memory[-third:])
    )
    _print(findings, traffic, warm, last)
    print(
        f"{totals.preemptions} preemptions, and up to {totals.peak_swap_bytes / 1e6:.0f} MB of a replica's swap space"
    )
    checks = {
        "requests were lost or altered": set(traffic.counts) <= {"identical", "hung up"},
        "KV blocks were left held": idle,
        "Ray's resources were not freed": freed,
        "memory grew": last <= _MEMORY_GROWTH * warm,
    }
    if failed := [problem for problem, passed in checks.items() if not passed]:
        raise EngineError(f"The soak failed: {', and '.join(failed)}. Please report it, with the seed {seed}.")
    print("Passed: no block is held, and all of Ray's resources are free.")


async def _run(traffic: Traffic, findings: Findings, seconds: float, count: int, clients: int) -> None:
    engine, random, began = traffic.engine, traffic.random, time.monotonic()
    tasks, kinds = [asyncio.create_task(traffic.client()) for _ in range(clients)], possible_faults(engine)
    schedule = [kind for _ in range(count) for kind in random.sample(kinds, len(kinds))][:count]
    for number, fault in enumerate(schedule, 1):
        await asyncio.sleep(began + seconds * (number - random.uniform(0.5, 1)) / count - time.monotonic())
        findings.memory.append(_resident_bytes())
        findings.paused.append((await asyncio.to_thread(engine._connection.ask, "status")).paused)
        traffic.longest_pause, hit = 0.0, time.monotonic()
        await asyncio.to_thread(_inject_and_recover, engine, fault, random)
        findings.recoveries[str(fault)].append(time.monotonic() - hit)
        await asyncio.sleep(2)  # for the paused streams to go on
        findings.pauses[str(fault)].append(traffic.longest_pause)
        print(f"Fault {number} of {count}: {fault}; {traffic.counts.total()} requests so far", file=sys.stderr)
    await asyncio.sleep(began + seconds - time.monotonic())
    traffic.going = False
    await asyncio.wait_for(asyncio.gather(*tasks), _RECOVERY_SECONDS)


def _inject_and_recover(engine: Engine, fault: Fault, random: Random) -> None:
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
    status = engine._connection.ask("status")
    return not (status.target_cache_usage or status.swap_bytes)


def _is_healthy(engine: Engine) -> bool:
    try:
        status = engine._connection.ask("status")
    except EngineError:  # the router is restarting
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


def _resident_bytes() -> int:
    total = 0
    for process in psutil.Process(), *psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    return total


def _print(findings: Findings, traffic: Traffic, warm: float, last: float) -> None:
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
    outcomes = ", ".join(f"{count} {name}" for name, count in traffic.counts.most_common())
    print(f"{traffic.counts.total()} requests: {outcomes}")
    print(f"Requests were paused before {sum(map(bool, findings.paused))} faults, up to {max(findings.paused)} at once")
    print(f"Resident memory: {warm / 1e9:.2f} GB in the middle third, and {last / 1e9:.2f} GB in the last")
