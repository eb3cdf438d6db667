"""The actor of a dataset's generating stage. It owns an engine, and gives it the rows of several blocks at once."""

import contextlib
import dataclasses
import hashlib
import os
import weakref
from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa

from rayspec.actors.connection import Connection
from rayspec.actors.launch import launch
from rayspec.actors.topology import Topology
from rayspec.config.sampling_params import SamplingParams
from rayspec.config.settings import Config
from rayspec.errors import ConfigError, EngineError, RayspecError
from rayspec.files.parquet import without_nulls
from rayspec.frontend.outputs import Output
from rayspec.frontend.prompts import samples_of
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


class Stage:
    """Ray Data calls it with each batch of rows, and it returns them with their answers."""

    def __init__(
        self, config: Config, planned: tuple[Topology, str], params: SamplingParams, column: str, folder: str
    ) -> None:
        """Start the engine. The actor is on the driver's node, and `folder` is the driver's working directory."""
        os.chdir(folder)
        with contextlib.ExitStack() as undo:
            launched = launch(config, None, False, undo, planned=planned)
            self._connection = undo.enter_context(contextlib.closing(Connection(launched)))
            self._prepared = launched.encoder.prepare(params)
            weakref.finalize(self, undo.pop_all().close)
        self._params, self._column = params, column

    async def __call__(self, rows: pa.Table) -> pa.Table:
        require_columns(rows.column_names, self._column, self._params)
        seeds = rows["seed"].to_pylist() if "seed" in rows.column_names else [None] * len(rows)
        slots: list[EngineRequest | RayspecError] = []  # for each row of the result
        for prompt, seed in zip(rows[self._column].to_pylist(), seeds, strict=True):
            try:
                slots += samples_of(self._request(prompt, seed), self._params.n)
            except RayspecError as error:
                slots += [error] * self._params.n
        answers = iter(await self._connection.aoutcomes([each for each in slots if isinstance(each, EngineRequest)]))
        outcomes = [next(answers) if isinstance(each, EngineRequest) else each for each in slots]
        if any(type(each) is EngineError for each in outcomes) and (cause := (await self._connection.status()).error):
            raise EngineError(cause)  # the engine is down, so fail the batch instead of blaming its rows
        return self._with_answers(rows.take(np.arange(len(rows)).repeat(self._params.n)), outcomes)

    def _request(self, prompt: Any, seed: Any) -> EngineRequest:
        """A row without a seed gets one from its prompt, so that its answer does not depend on its block."""
        encoder, prompt = self._connection.encoder, without_nulls(prompt)
        request = encoder.make_request(encoder.encode(prompt), self._prepared, prompt)
        seed = self._params.seed if seed is None else SamplingParams(seed=seed).seed
        if seed is None:
            seed = int(hashlib.sha256(str(request.prompt).encode()).hexdigest()[:13], 16)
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
