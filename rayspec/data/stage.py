"""The actor of a dataset's generating stage. It owns an engine, and gives it the rows of several blocks at once."""

import contextlib
import dataclasses
import datetime
import os
import weakref
from typing import Any

import numpy as np
import pyarrow as pa

from rayspec.actors.client.connection import Connection
from rayspec.actors.client.launch import launch
from rayspec.config.sampling_params import SamplingParams
from rayspec.config.settings import Config
from rayspec.data.columns import require_columns, with_answers
from rayspec.data.rows import FailureCounter, RowReader
from rayspec.errors import EngineError, RayspecError
from rayspec.frontend.outputs import Output
from rayspec.frontend.prompts import samples_of, seed_from
from rayspec.planning.topology import Topology
from rayspec.protocol import EngineRequest


@dataclasses.dataclass(slots=True, frozen=True)
class GenerateJob:
    """What one call of `generate` asks for. A stage that is restarted gets the same job."""

    config: Config
    topology: Topology
    topology_reason: str
    params: SamplingParams
    prompt_column: str
    working_directory: str  # Relative paths in the settings start from the driver's working directory.
    date: datetime.date  # A chat template prints this date in place of today's.
    num_rows: int | None  # This is None if only running the dataset would tell its size.


class GenerateStage:
    """Ray Data calls the stage with each batch of rows, and the stage returns the rows with their answers."""

    def __init__(self, job: GenerateJob) -> None:
        """Start the engine. The actor is on the driver's node."""
        os.chdir(job.working_directory)
        with contextlib.ExitStack() as cleanup:
            handle = launch(job.config, None, False, cleanup, planned=(job.topology, job.topology_reason))
            self._connection = Connection(handle)
            cleanup.callback(self._connection.close)
            self._prepared_params = handle.encoder.prepare(job.params)
            # The engine stops when this is called, or else when the stage is collected.
            self._stop_engine = weakref.finalize(self, cleanup.pop_all().close)

        num_result_rows = None
        if job.num_rows is not None:
            num_result_rows = job.num_rows * job.params.n

        self._job = job
        self._reader = RowReader(job.prompt_column, handle.encoder)
        self._failures = FailureCounter(num_result_rows)
        self._fatal_error: RayspecError | None = None

    async def __call__(self, rows: pa.Table) -> pa.Table:
        """Answer a batch of rows. An error ends the job, and also stops the engine.

        Ray Data can keep a failed job's actor for a long time, and the engine would keep its devices meanwhile.
        """
        if self._fatal_error is None:
            try:
                return await self._answer(rows)
            except RayspecError as error:
                if self._fatal_error is None:  # Another batch can have failed first, and its error is the cause.
                    self._fatal_error = error
                self._stop_engine()
        raise self._fatal_error

    async def _answer(self, rows: pa.Table) -> pa.Table:
        params = self._job.params
        require_columns(rows.column_names, self._job.prompt_column, params)
        # Parameters that this engine refuses for any prompt are an error of the job, and not of each row.
        self._connection.encoder.make_request([0], self._prepared_params)

        outcomes = await self._run(self._make_requests(rows))
        errors = [outcome for outcome in outcomes if isinstance(outcome, RayspecError)]
        await self._require_engine_alive(errors)
        self._failures.add(errors, num_rows=len(outcomes))

        row_of_each_sample = np.arange(len(rows)).repeat(params.n)
        return with_answers(rows.take(row_of_each_sample), outcomes, params)

    def _make_requests(self, rows: pa.Table) -> list[EngineRequest | RayspecError]:
        """Return a request for each sample of each row. The samples of a bad row have its error instead."""
        num_samples = self._job.params.n
        requests: list[EngineRequest | RayspecError] = []
        for prompt, seed in zip(self._reader.prompts(rows), self._reader.seeds(rows), strict=True):
            try:
                requests += samples_of(self._make_request(prompt, seed), num_samples)
            except RayspecError as error:
                requests += [error] * num_samples
        return requests

    def _make_request(self, prompt: Any, row_seed: Any) -> EngineRequest:
        request = self._connection.encoder.request_for(prompt, self._prepared_params, today=self._job.date)

        seed = self._job.params.seed
        if row_seed is not None:
            seed = SamplingParams(seed=row_seed).seed  # This checks the seed, and turns 3.0 into 3.
        if seed is None:  # The seed then comes from the prompt, so that the answer does not depend on the row's block.
            seed = seed_from(str(request.prompt))

        sampling = dataclasses.replace(request.sampling, seed=seed)
        return dataclasses.replace(request, sampling=sampling)

    async def _run(self, requests: list[EngineRequest | RayspecError]) -> list[Output | RayspecError]:
        """Replace each request with its outcome. The errors keep their places."""
        valid_requests = [request for request in requests if isinstance(request, EngineRequest)]
        engine_outcomes = iter(await self._connection.aoutcomes(valid_requests))

        outcomes: list[Output | RayspecError] = []
        for request in requests:
            if isinstance(request, EngineRequest):
                outcomes.append(next(engine_outcomes))
            else:
                outcomes.append(request)
        return outcomes

    async def _require_engine_alive(self, errors: list[RayspecError]) -> None:
        """Fail the batch if the engine is down, so that the rows are not blamed."""
        # The type is compared exactly, because the subclass `DeadEndError` is a row's own fault.
        if any(type(error) is EngineError for error in errors):
            status = await self._connection.status()
            if status.error:
                raise EngineError(status.error)
