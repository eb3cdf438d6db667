"""Reads the prompts and the seeds of a dataset's rows, and tells a bad row from a job that cannot answer any."""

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
    """Reads one batch after another. It refuses a column whose first values are all of the wrong kind."""

    def __init__(self, column: str, encoder: PromptEncoder) -> None:
        self._column = column
        self._encoder = encoder
        self._usable_columns: set[str] = set()

    def prompts(self, rows: pa.Table) -> list[Any]:
        return self._values(rows, self._column, self._require_prompt)

    def seeds(self, rows: pa.Table) -> list[Any]:
        if "seed" not in rows.column_names:
            return [None] * len(rows)
        return self._values(rows, "seed", lambda seed: SamplingParams(seed=seed))

    def _values(self, rows: pa.Table, column: str, check: Callable[[Any], object]) -> list[Any]:
        """Return a column's values as plain data, with None for each that is missing."""
        values = [without_nulls(without_arrays(value)) for value in rows[column].to_pylist()]
        values = [None if is_missing(value) else value for value in values]
        given = [value for value in values if value is not None]
        if given and column not in self._usable_columns:
            _require_one_usable(given, column, check)
            self._usable_columns.add(column)
        return values

    def _require_prompt(self, prompt: Any) -> None:
        if is_conversation(prompt):
            require_conversation(prompt)
            if not self._encoder.template.source:
                raise RequestError("This model has no chat template. Give it texts, or set target.chat_template.")
        elif not isinstance(prompt, str):
            require_token_ids(prompt)


class Failures:
    """Reports the first row that fails, and fails the job if all of them do."""

    def __init__(self, total: int | None) -> None:
        """`total` is the number of rows that the job will return, if that is known before it ends."""
        self._total = total
        self._failed = 0
        self._any_answered = False

    def add(self, errors: list[RayspecError], rows: int) -> None:
        """Count a batch of this many rows, among which these errors occurred."""
        if errors and not self._failed:
            logger.warning("A row was not answered. The `error` column shows any others. %s", errors[0])
        self._failed += len(errors)
        self._any_answered |= len(errors) < rows
        if errors and self._failed == self._total and not self._any_answered:
            raise RequestError(f"No row of the dataset was answered. {errors[0]}")


def _require_one_usable(values: list[Any], column: str, check: Callable[[Any], object]) -> None:
    errors = []
    for value in values:
        try:
            check(value)
            return
        except RequestError as error:
            errors.append(error)
    raise ConfigError(f"Cannot use the dataset's column {column!r}, which holds {values[0]!r:.100}. {errors[0]}")
