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
    together: bool  # Every variant's models are loaded at once.
    address: str | None
    rate: float | None = None  # If it is set, this many requests a second arrive at random.
    reuses_prefixes: bool = False  # All requests share a cache salt, and so share the prefix cache.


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
        return sum(interval.seconds for interval in self.timeline if interval.actor == actor)


def run(plan: Plan) -> list[Measurement]:
    measurements = [
        Measurement(variant, concurrency) for concurrency in plan.concurrencies for variant in plan.variants
    ]
    hosts = {variant.host: variant for variant in plan.variants}
    groups = [hosts]
    if not plan.together:
        groups = [{host: variant} for host, variant in hosts.items()]

    for group in groups:
        with contextlib.ExitStack() as stack:
            subjects = {host: _start(variant, plan, stack) for host, variant in group.items()}
            loaded = [measured for measured in measurements if measured.variant.host in subjects]
            for concurrency in plan.concurrencies:
                rivals = [measured for measured in loaded if measured.concurrency == concurrency]
                _take_turns(plan, subjects, rivals, concurrency)
    return measurements


def _take_turns(plan: Plan, subjects: dict[str, Subject], rivals: list[Measurement], concurrency: int) -> None:
    """Measure the rivals on the same turns. Their order is reversed from each turn to the next."""
    turns = [plan.prompts]
    if concurrency == 1:
        turns = [[prompt] for prompt in plan.prompts]
    turns *= plan.repeats

    for number, prompts in enumerate(turns, 1):
        print(f"Concurrency {concurrency}: turn {number} of {len(turns)}", file=sys.stderr)
        for measured in rivals:
            _measure(subjects[measured.variant.host], measured, prompts, plan, number)
        rivals = rivals[::-1]


def _start(variant: Contender, plan: Plan, stack: contextlib.ExitStack) -> Subject:
    subject: Subject
    if isinstance(variant, Server):
        subject = ServerSubject(variant.host)
    elif isinstance(variant, Transformers):
        from rayspec.tools.bench.assisted import TransformersSubject  # Importing torch takes seconds.

        subject = TransformersSubject(variant.config)
    else:
        settings = variant.config.model_dump(exclude_unset=True)
        subject = EngineSubject(stack.enter_context(Engine(address=plan.address, **settings)))

    # The first answer warms the subject up.
    asyncio.run(subject.answer([{"role": "user", "content": "Count to ten."}], SamplingParams(max_tokens=8)))
    return subject


def _measure(subject: Subject, measured: Measurement, prompts: list[Conversation], plan: Plan, turn: int) -> None:
    """Time one turn of a variant.

    With a rate, each turn has an order and arrival times of its own, the same for every variant.
    """
    random = Random(turn)
    params = plan.params
    if isinstance(measured.variant, Variant) and isinstance(subject, EngineSubject):
        params = measured.variant.params(params)
        subject.retune(measured.variant.tuning(plan.reuses_prefixes))

    arrivals = [0.0] * len(prompts)
    if plan.rate:
        prompts = random.sample(prompts, len(prompts))
        arrivals = list(itertools.accumulate(random.expovariate(plan.rate) for _ in prompts))

    async def send_all() -> list[Answer]:
        slots = asyncio.Semaphore(measured.concurrency)

        async def send(prompt: Conversation, arrival: float) -> Answer:
            await asyncio.sleep(arrival)
            salt = "" if plan.reuses_prefixes else uuid.uuid4().hex  # A new salt keeps the prefix cache out.
            async with slots:
                return await subject.answer(prompt, params.model_copy(update={"cache_salt": salt}))

        return await asyncio.gather(*map(send, prompts, arrivals))

    subject.timeline()  # This discards the steps of earlier turns.
    began = time.perf_counter()
    measured.turns.append(asyncio.run(send_all()))
    measured.answers += measured.turns[-1]
    measured.seconds += time.perf_counter() - began
    measured.timeline += subject.timeline()
    measured.topology = subject.topology
    if isinstance(subject, EngineSubject):
        measured.peak_swap_bytes = max(measured.peak_swap_bytes or 0, subject.peak_swap_bytes())
