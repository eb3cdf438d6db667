"""Answers the problems in every variant. Variants take turns, so that a noisy minute hits them alike."""

import asyncio
import contextlib
import dataclasses
import datetime
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rayspec.actors.client.connection import Connection
from rayspec.actors.client.resuming import connect_for_resuming
from rayspec.actors.router.actor import Router
from rayspec.config.sampling_params import SamplingParams
from rayspec.config.settings import Config
from rayspec.errors import ConfigError
from rayspec.files.progress import progress_bar
from rayspec.frontend.outputs import Output
from rayspec.frontend.templates import template_dates
from rayspec.tools.evaluation.ds1000 import Problem
from rayspec.tools.evaluation.journal import Journal
from rayspec.tools.evaluation.provenance import began_with_other_activations, record_models, settings_key
from rayspec.tools.variants import Variant

_TURN_BATCHES = 5  # A turn has this many times as many problems as run at once.


@dataclass(slots=True, frozen=True)
class Plan:
    variants: list[Variant]
    params: SamplingParams
    raw: bool
    concurrency: int
    # If this is true, each prompt is prefilled before the clock starts, once for all the variants of an engine.
    share_prompts: bool
    address: str | None


@dataclass(slots=True, frozen=True)
class Answer:
    problem: int
    text: str
    tokens: int
    drafter_tokens: int | None  # It is None if the answer is exact.
    cut: bool  # The answer ended at the length limit.


@dataclass(slots=True)
class Turn:
    """One variant's answers to one group of problems, and their time."""

    seconds: float
    answers: list[Answer] = field(default_factory=list)


def generate(plan: Plan, problems: list[Problem], journal: Journal) -> dict[str, list[Turn]]:
    """Return each variant's turns. A turn in the journal is reused if it has the fingerprint of the variant's engine.

    An engine starts even if no turn is missing, because only a started engine has a fingerprint.
    """
    size = _TURN_BATCHES * plan.concurrency
    groups = [problems[first : first + size] for first in range(0, len(problems), size)]
    turns: dict[str, list[Turn]] = {variant.name: [] for variant in plan.variants}
    with progress_bar("Answering", len(groups) * len(plan.variants), 0, "turn") as bar:
        for host in dict.fromkeys(variant.host for variant in plan.variants):
            rivals = [variant for variant in plan.variants if variant.host == host]
            with contextlib.ExitStack() as undo:
                connection = _start(rivals[0].config, plan, journal, undo)
                activations = connection.handle.topology.target.activations
                rivals = [Variant(rival.name, rival.config.with_activations(activations)) for rival in rivals]
                fingerprint = connection.handle.fingerprint
                record_models(journal, connection.handle, rivals)
                for variant in rivals:
                    _adopt_turns_without_fingerprint(connection, plan, variant, groups, journal)
                for number, group in enumerate(groups):
                    due = [rival for rival in rivals if not journal.get_under(fingerprint, _key(plan, rival, group))]
                    if number % 2:
                        due.reverse()
                    for variant, turn in _take_turns(connection, plan, due, group, journal):
                        journal.put(_key(plan, variant, group), result=dataclasses.asdict(turn))
                    for variant in rivals:
                        stored = journal.get_under(fingerprint, _key(plan, variant, group))
                        turns[variant.name].append(_turn(stored))
                    bar.update(len(rivals))
    return turns


def _key(plan: Plan, variant: Variant, group: list[Problem]) -> list[object]:
    """Return what identifies a turn in the journal."""
    settings = settings_key(variant.config)
    params = plan.params.model_dump(exclude_defaults=True)
    problems = [(problem.id, problem.text) for problem in group]
    return [settings, params, plan.raw, plan.concurrency, plan.share_prompts, problems]


def _turn(stored: dict[str, Any]) -> Turn:
    return Turn(stored["seconds"], [Answer(**fields) for fields in stored["answers"]])


def _start(config: Config, plan: Plan, journal: Journal, undo: contextlib.ExitStack) -> Connection:
    if plan.share_prompts and not config.scheduler.prefix_cache:
        raise ConfigError("--share-prompts works through the prefix cache. Remove scheduler.prefix_cache=false.")
    all_settings = [variant.config for variant in plan.variants]

    def continues_evaluation(connection: Connection) -> bool:
        return not began_with_other_activations(journal, connection.handle, config, all_settings)

    return connect_for_resuming(config, plan.address, undo, continues_evaluation)


def _adopt_turns_without_fingerprint(
    connection: Connection, plan: Plan, variant: Variant, groups: list[list[Problem]], journal: Journal
) -> None:
    """Store the turns of the oldest journals under this engine's fingerprint, if it repeats the first of them."""
    unchecked = []
    for group in groups:
        key = _key(plan, variant, group)
        stored = journal.get_under(None, key)
        if stored and not journal.get_under(connection.handle.fingerprint, key):
            unchecked.append((group, stored))
    if not unchecked:
        return
    first_group, first_stored = unchecked[0]
    [(_, repeated)] = _take_turns(connection, plan, [variant], first_group, journal)
    if repeated.answers == _turn(first_stored).answers:
        for group, stored in unchecked:
            journal.put(_key(plan, variant, group), result=stored)


def _first_date(journal: Journal) -> datetime.date:
    """Return the day of the journal's first answer. Chat templates print it, so that all variants get one prompt."""
    if journal.get("date") is None:
        journal.put("date", result=template_dates.today().isoformat())
    return datetime.date.fromisoformat(journal.get("date"))


def _take_turns(
    connection: Connection, plan: Plan, due: list[Variant], group: list[Problem], journal: Journal
) -> Iterator[tuple[Variant, Turn]]:
    if not due:
        return
    date = _first_date(journal)
    salt = uuid.uuid4().hex
    if plan.share_prompts:
        # Under a reward, a threshold of 0 has the drafter read the prompt, and a threshold of 2 has the target read it.
        thresholds = [0, 2] if connection.encoder.guidance else [None]
        for threshold in thresholds:
            params = SamplingParams(max_tokens=1, reward_threshold=threshold, cache_salt=salt)
            asyncio.run(_answer_all(connection, plan, group, params, date))

    for variant in due:
        connection.ask(Router.retune, variant.tuning(plan.share_prompts))
        if not plan.share_prompts:
            salt = uuid.uuid4().hex
        params = variant.params(plan.params).model_copy(update={"cache_salt": salt})

        began = time.perf_counter()
        outputs = asyncio.run(_answer_all(connection, plan, group, params, date))
        seconds = time.perf_counter() - began
        yield variant, Turn(seconds, list(map(_answer, group, outputs)))


async def _answer_all(
    connection: Connection, plan: Plan, group: list[Problem], params: SamplingParams, date: datetime.date
) -> list[Output]:
    encoder = connection.encoder
    slots = asyncio.Semaphore(plan.concurrency)

    async def answer(problem: Problem) -> Output:
        prompt = problem.prompt(chat=not plan.raw)
        async with slots:
            request = encoder.request_for(prompt, params, today=date)
            (output,) = await connection.aanswers([request])
            return output

    return await asyncio.gather(*map(answer, group))


def _answer(problem: Problem, output: Output) -> Answer:
    drafted = output.stats.drafter_tokens if output.lossy and output.stats else None
    return Answer(problem.id, output.text, len(output.token_ids), drafted, output.finish_reason == "length")
