"""The actor of a dataset's generating stage. It owns an engine, and gives it the rows of several blocks at once."""

import contextlib
import dataclasses
import datetime
import os
import weakref
from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa

from rayspec.actors.client.connection import Connection
from rayspec.actors.client.launch import launch
from rayspec.config.sampling_params import SamplingParams
from rayspec.config.settings import Config
from rayspec.data.rows import Failures, RowReader
from rayspec.errors import ConfigError, EngineError, RayspecError
from rayspec.frontend.outputs import Output
from rayspec.frontend.prompts import samples_of, seed_from
from rayspec.planning.topology import Topology
from rayspec.protocol import EngineRequest, Logprob

_SCORED = [("token_id", pa.int32()), ("logprob", pa.float64())]
_LOGPROBS = pa.list_(pa.struct([*_SCORED, ("top", pa.list_(pa.struct(_SCORED)))]))
_COLUMNS = {"text": pa.string(), "token_ids": pa.list_(pa.int32()), "finish_reason": pa.string(), "seed": pa.int64()}


def require_columns(names: Collection[str], column: str, params: SamplingParams) -> None:
    if column not in names:
        raise ConfigError(f"The dataset has no column {column!r}. Set `column` to one of {list(names)!r:.300}.")
    for name in ({*_columns_for(params), "error"} - {"seed"}).intersection(names):
        raise ConfigError(
            f"The dataset has a column {name!r}, which the answers would replace. "
            f"Rename it first, with dataset.rename_columns({{{name!r}: 'input_{name}'}})."
        )


@dataclasses.dataclass(slots=True, frozen=True)
class Job:
    """What one call of `generate` asks for. A stage that is restarted gets the same."""

    config: Config
    planned: tuple[Topology, str]
    params: SamplingParams
    column: str
    folder: str  # the driver's working directory
    date: datetime.date  # for a chat template that prints today's
    rows: int | None  # in the dataset, if that is known without running it


class Stage:
    """Ray Data calls it with each batch of rows, and it returns them with their answers."""

    def __init__(self, job: Job) -> None:
        """Start the engine. The actor is on the driver's node."""
        os.chdir(job.folder)
        with contextlib.ExitStack() as undo:
            handle = launch(job.config, None, False, undo, planned=job.planned)
            self._connection = undo.enter_context(contextlib.closing(Connection(handle)))
            self._prepared = handle.encoder.prepare(job.params)
            self._stop_engine = weakref.finalize(self, undo.pop_all().close)
        self._job = job
        self._params = job.params
        self._reader = RowReader(job.column, handle.encoder)
        self._failures = Failures(job.rows and job.rows * job.params.n)
        self._fatal_error: RayspecError | None = None

    async def __call__(self, rows: pa.Table) -> pa.Table:
        """An error ends the job, so it also stops the engine. Ray Data can keep a failed job's actor for long."""
        if self._fatal_error is None:
            try:
                return await self._answer(rows)
            except RayspecError as error:
                self._fatal_error = self._fatal_error or error
                self._stop_engine()
        raise self._fatal_error

    async def _answer(self, rows: pa.Table) -> pa.Table:
        require_columns(rows.column_names, self._job.column, self._params)
        # Parameters that this engine refuses for any prompt are an error of the job, and not of each row.
        self._connection.encoder.make_request([0], self._prepared)
        slots: list[EngineRequest | RayspecError] = []  # for each row of the result
        for prompt, seed in zip(self._reader.prompts(rows), self._reader.seeds(rows), strict=True):
            try:
                slots += samples_of(self._request(prompt, seed), self._params.n)
            except RayspecError as error:
                slots += [error] * self._params.n
        answers = iter(await self._connection.aoutcomes([each for each in slots if isinstance(each, EngineRequest)]))
        outcomes = [next(answers) if isinstance(each, EngineRequest) else each for each in slots]
        errors = [each for each in outcomes if isinstance(each, RayspecError)]
        if any(type(each) is EngineError for each in errors) and (cause := (await self._connection.status()).error):
            raise EngineError(cause)  # the engine is down, so fail the batch instead of blaming its rows
        self._failures.add(errors, len(outcomes))
        return self._with_answers(rows.take(np.arange(len(rows)).repeat(self._params.n)), outcomes)

    def _request(self, prompt: Any, seed: Any) -> EngineRequest:
        """A row without a seed gets one from its prompt, so that its answer does not depend on its block."""
        request = self._connection.encoder.request_for(prompt, self._prepared, today=self._job.date)
        seed = self._params.seed if seed is None else SamplingParams(seed=seed).seed
        if seed is None:
            seed = seed_from(str(request.prompt))
        return dataclasses.replace(request, sampling=dataclasses.replace(request.sampling, seed=seed))

    def _with_answers(self, rows: pa.Table, outcomes: list[Output | RayspecError]) -> pa.Table:
        rows = rows.drop_columns(["seed"] * ("seed" in rows.column_names))
        for name, kind in _columns_for(self._params).items():
            values = [_cell(each, name) if isinstance(each, Output) else None for each in outcomes]
            rows = rows.append_column(name, pa.array(values, kind))
        errors = [None if isinstance(each, Output) else str(each) for each in outcomes]
        return rows.append_column("error", pa.array(errors, pa.string()))


def _columns_for(params: SamplingParams) -> dict[str, Any]:
    return _COLUMNS | {name: _LOGPROBS for name in ("logprobs", "prompt_logprobs") if getattr(params, name) is not None}


def _cell(output: Output, name: str) -> Any:
    value = getattr(output, name)
    if name == "seed":  # seeds are equal modulo 2^64, and the column is signed
        return value - 2**64 * (value >= 2**63)
    return [*map(_scored, value or ())] if name.endswith("logprobs") else value


def _scored(each: Logprob) -> tuple[int, float, list[tuple[int, float]]]:
    return each.token_id, each.logprob, list(each.top.items())
