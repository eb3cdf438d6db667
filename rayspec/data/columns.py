"""The columns that a dataset gains with its answers."""

from collections.abc import Collection, Sequence

import pyarrow as pa

from rayspec.config.sampling_params import SamplingParams
from rayspec.errors import ConfigError, RayspecError
from rayspec.frontend.outputs import Output
from rayspec.protocol import Logprob

_LOGPROB_FIELDS = [("token_id", pa.int32()), ("logprob", pa.float64())]
_TOP_LOGPROBS_TYPE = pa.list_(pa.struct(_LOGPROB_FIELDS))
_LOGPROBS_TYPE = pa.list_(pa.struct([*_LOGPROB_FIELDS, ("top", _TOP_LOGPROBS_TYPE)]))


def require_columns(names: Collection[str], prompt_column: str, params: SamplingParams) -> None:
    """Refuse a dataset that lacks the prompts, or that has a column which the answers would replace."""
    if prompt_column not in names:
        raise ConfigError(f"The dataset has no column {prompt_column!r}. Set `column` to one of {list(names)!r:.300}.")

    for name in [*_answer_columns(params), "error"]:
        # A dataset may have a `seed` column, which gives each row its seed.
        if name in names and name != "seed":
            raise ConfigError(
                f"The dataset has a column {name!r}, which the answers would replace. "
                f"Rename it first, with dataset.rename_columns({{{name!r}: 'input_{name}'}})."
            )


def with_answers(rows: pa.Table, outcomes: Sequence[Output | RayspecError], params: SamplingParams) -> pa.Table:
    """Add each row's outcome to the row. A row that failed has an `error`, and nulls in the other new columns."""
    if "seed" in rows.column_names:
        rows = rows.drop_columns(["seed"])

    for name, data_type in _answer_columns(params).items():
        cells = [_answer_cell(outcome, name) for outcome in outcomes]
        rows = rows.append_column(name, pa.array(cells, data_type))

    errors = [_error_cell(outcome) for outcome in outcomes]
    return rows.append_column("error", pa.array(errors, pa.string()))


def _answer_columns(params: SamplingParams) -> dict[str, pa.DataType]:
    """Return the type of each column that holds a field of `Output`, by the name of that field."""
    columns = {
        "text": pa.string(),
        "token_ids": pa.list_(pa.int32()),
        "finish_reason": pa.string(),
        "seed": pa.int64(),
    }
    if params.logprobs is not None:
        columns["logprobs"] = _LOGPROBS_TYPE
    if params.prompt_logprobs is not None:
        columns["prompt_logprobs"] = _LOGPROBS_TYPE
    return columns


def _answer_cell(outcome: Output | RayspecError, column: str) -> object:
    if not isinstance(outcome, Output):
        return None

    value = getattr(outcome, column)
    if column == "seed" and value >= 2**63:  # The column is signed, and seeds that are equal modulo 2^64 sample alike.
        return value - 2**64
    if column in ("logprobs", "prompt_logprobs"):
        return [_logprob_struct(logprob) for logprob in value or ()]
    return value


def _error_cell(outcome: Output | RayspecError) -> str | None:
    if isinstance(outcome, Output):
        return None
    return str(outcome)


def _logprob_struct(logprob: Logprob) -> dict[str, object]:
    return {"token_id": logprob.token_id, "logprob": logprob.logprob, "top": list(logprob.top.items())}
