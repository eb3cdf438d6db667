"""Runs every variant at every concurrency. Variants take turns, so that a noisy minute hits them alike."""

import asyncio
import contextlib
import itertools
import sys
import time
import uuid
from dataclasses import dataclass, field
from random import Random

from rayspec.config.sampling_params import SamplingParams
from rayspec.engine import Engine
from rayspec.frontend.messages.conversation import Conversation
from rayspec.planning.topology import Topology
from rayspec.scheduler.timeline import Interval
from rayspec.tools.bench.subjects import Answer, EngineSubject, ServerSubject, Subject
from rayspec.tools.variants import Contender, Server, Transformers, Variant


@dataclass(slots=True, frozen=True)
class Plan:
    """What to measure, and under which load."""

    variants: list[Contender]
    prompts: list[Conversation]
    concurrencies: list[int]
    params: SamplingParams
    repeats: int
    together: bool  # load every variant's models at once
    address: str | None
    rate: float | None = None  # requests a second, arriving at random, in place of a fixed number of clients
    reuses_prefixes: bool = False  # all requests share a cache salt, and so the prefix cache


@dataclass(slots=True)
class Measurement:
    """Everything measured for one variant at one concurrency."""

    variant: Contender
    concurrency: int
    answers: list[Answer] = field(default_factory=list)
    seconds: float = 0.0
    turns: list[list[Answer]] = field(default_factory=list)
    timeline: list[Interval] = field(default_factory=list)
    topology: Topology | None = None
    peak_swap_bytes: int | None = None

    def busy_seconds(self, actor: str) -> float:
        return sum(each.seconds for each in self.timeline if each.actor == actor)


def run(plan: Plan) -> list[Measurement]:
    measurements = [
        Measurement(variant, concurrency) for concurrency in plan.concurrencies for variant in plan.variants
    ]
    hosts = {variant.host: variant for variant in plan.variants}
    for loaded in [hosts] if plan.together else [{host: variant} for host, variant in hosts.items()]:
        with contextlib.ExitStack() as stack:
            subjects = {host: _start(variant, plan, stack) for host, variant in loaded.items()}
            for concurrency in plan.concurrencies:
                rivals = [
                    measured
                    for measured in measurements
                    if measured.concurrency == concurrency and measured.variant.host in subjects
                ]
                # With one request at a time, each prompt is a turn of its own.
                turns = [[prompt] for prompt in plan.prompts] if concurrency == 1 else [plan.prompts]
                for number, prompts in enumerate(turns * plan.repeats, 1):
                    print(f"Concurrency {concurrency}: turn {number} of {len(turns) * plan.repeats}", file=sys.stderr)
                    for measured in rivals if number % 2 else reversed(rivals):
                        _measure(subjects[measured.variant.host], measured, prompts, plan, number)
    return measurements


def _start(variant: Contender, plan: Plan, stack: contextlib.ExitStack) -> Subject:
    subject: Subject
    if isinstance(variant, Server):
        subject = ServerSubject(variant.host)
    elif isinstance(variant, Transformers):
        from rayspec.tools.bench.assisted import TransformersSubject  # torch takes seconds to import

        subject = TransformersSubject(variant.config)
    else:
        settings = variant.config.model_dump(exclude_unset=True)
        subject = EngineSubject(stack.enter_context(Engine(address=plan.address, **settings)))
    asyncio.run(subject.answer([{"role": "user", "content": "Count to ten."}], SamplingParams(max_tokens=8)))  # warm up
    return subject


def _measure(subject: Subject, measured: Measurement, prompts: list[Conversation], plan: Plan, turn: int) -> None:
    """Time one turn of a variant.

    With a rate, each turn has an order and arrival times of its own, the same for every variant.
    """
    random, params = Random(turn), plan.params
    if isinstance(measured.variant, Variant) and isinstance(subject, EngineSubject):
        params = measured.variant.params(params)
        subject.retune(measured.variant.tuning(plan.reuses_prefixes))
    prompts = random.sample(prompts, len(prompts)) if plan.rate else prompts
    arrivals = list(itertools.accumulate(random.expovariate(plan.rate) if plan.rate else 0 for _ in prompts))

    async def send_all() -> list[Answer]:
        slots = asyncio.Semaphore(measured.concurrency)

        async def one(prompt: Conversation, arrival: float) -> Answer:
            await asyncio.sleep(arrival)
            salt = "" if plan.reuses_prefixes else uuid.uuid4().hex  # a new one keeps the prefix cache out
            async with slots:
                return await subject.answer(prompt, params.model_copy(update={"cache_salt": salt}))

        return await asyncio.gather(*map(one, prompts, arrivals))

    subject.timeline()  # discards the steps of earlier turns
    began = time.perf_counter()
    measured.turns.append(asyncio.run(send_all()))
    measured.answers += measured.turns[-1]
    measured.seconds += time.perf_counter() - began
    measured.timeline += subject.timeline()
    measured.topology = subject.topology
    if isinstance(subject, EngineSubject):
        measured.peak_swap_bytes = max(measured.peak_swap_bytes or 0, subject.peak_swap_bytes())
