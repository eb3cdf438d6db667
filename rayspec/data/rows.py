"""Reads the prompts and the seeds of a dataset's rows, and tells a bad row from a job that cannot answer any row."""

import logging
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from rayspec.config.sampling_params import SamplingParams
from rayspec.errors import ConfigError, RayspecError, RequestError
from rayspec.files.parquet import without_nulls
from rayspec.files.records import is_missing
from rayspec.frontend.messages.conversation import is_conversation, require_conversation
from rayspec.frontend.prompts import PromptEncoder, require_token_ids, without_arrays

logger = logging.getLogger("rayspec")


class RowReader:
    """Reads one batch of rows after another. It refuses a column whose first values are all of the wrong kind."""

    def __init__(self, prompt_column: str, encoder: PromptEncoder) -> None:
        self._prompt_column = prompt_column
        self._encoder = encoder
        self._usable_columns: set[str] = set()

    def prompts(self, rows: pa.Table) -> list[Any]:
        return self._read_column(rows, self._prompt_column, check=self._require_prompt)

    def seeds(self, rows: pa.Table) -> list[Any]:
        if "seed" not in rows.column_names:
            return [None] * len(rows)
        return self._read_column(rows, "seed", check=lambda seed: SamplingParams(seed=seed))

    def _read_column(self, rows: pa.Table, column: str, check: Callable[[Any], object]) -> list[Any]:
        """Return a column's values as plain data, with None for each missing value.

        `check` raises a `RequestError` for a value of the wrong kind.
        """
        values = [_as_plain_data(value) for value in rows[column].to_pylist()]
        given_values = [value for value in values if value is not None]
        if given_values and column not in self._usable_columns:
            _require_one_usable(given_values, column, check)
            self._usable_columns.add(column)
        return values

    def _require_prompt(self, prompt: Any) -> None:
        if is_conversation(prompt):
            require_conversation(prompt)
            if not self._encoder.template.source:
                raise RequestError("This model has no chat template. Give it texts, or set target.chat_template.")
        elif not isinstance(prompt, str):
            require_token_ids(prompt)


class FailureCounter:
    """Reports the first row that fails, and fails the job if all the rows fail."""

    def __init__(self, num_job_rows: int | None) -> None:
        """`num_job_rows` is the number of rows that the job will return, if that is known before the job ends."""
        self._num_job_rows = num_job_rows
        self._num_failed = 0
        self._has_answer = False

    def add(self, errors: list[RayspecError], num_rows: int) -> None:
        """Count a batch of this many rows, among which these errors occurred."""
        if len(errors) < num_rows:
            self._has_answer = True
        if not errors:
            return

        if self._num_failed == 0:
            logger.warning("A row was not answered. The `error` column shows any others. %s", errors[0])
        self._num_failed += len(errors)
        if self._num_failed == self._num_job_rows and not self._has_answer:
            raise RequestError(f"No row of the dataset was answered. {errors[0]}")


def _as_plain_data(value: Any) -> Any:
    value = without_nulls(without_arrays(value))
    if is_missing(value):
        return None
    return value


def _require_one_usable(values: list[Any], column: str, check: Callable[[Any], object]) -> None:
    errors = []
    for value in values:
        try:
            check(value)
        except RequestError as error:
            errors.append(error)
        else:
            return
    raise ConfigError(f"Cannot use the dataset's column {column!r}, which holds {values[0]!r:.100}. {errors[0]}")
