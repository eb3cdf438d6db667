"""A pydantic base class whose errors are short and suggest the nearest key."""

import difflib
import typing
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

_MOST_PROBLEMS = 8


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _no_flags_as_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        """YAML reads `yes` and `off` as booleans, which pydantic would then take for 1 and 0."""
        annotation = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, bool) and bool not in (annotation, *typing.get_args(annotation)):
            raise ValueError("true and false are not allowed here")
        return value


def explain(error: ValidationError, model: type[BaseModel], also: Iterable[str] = ()) -> str:
    """One sentence for each wrong key. `also` holds more keys to suggest."""
    known = [*_keys(model), *also]
    problems: dict[str, list[str]] = {}
    given: dict[str, object] = {}
    for problem in error.errors()[:_MOST_PROBLEMS]:
        path = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            problems[path] = [f"unknown key. {_suggestion(path, known)}"]
            continue
        # pydantic appends the name of each alternative of a union to the path.
        key = max((key for key in known if f"{path}.".startswith(f"{key}.")), key=len, default=path)
        problems.setdefault(key, []).append(problem["msg"].removeprefix("Value error, ").removeprefix("Input "))
        if key and not isinstance(problem["input"], Mapping | list):
            given[key] = problem["input"]
    return " ".join(
        (f"{key}: " if key else "")
        + ", or ".join(dict.fromkeys(messages))
        + (f" (got {given[key]!r:.60})." if key in given else "")
        for key, messages in problems.items()
    )


def _suggestion(path: str, known: list[str]) -> str:
    section, _, name = path.rpartition(".")
    siblings = {key.rpartition(".")[2]: key for key in known if key.rpartition(".")[0] == section}
    anywhere = {key.rpartition(".")[2]: key for key in reversed(known)} | siblings
    for names, cutoff in (siblings, 0.7), (anywhere, 0.6):
        if near := difflib.get_close_matches(name, names, 1, cutoff):
            return f"Did you mean {names[near[0]]}?"
    return f"Use one of {', '.join(siblings)}." if 0 < len(siblings) < 16 else "Remove it."


def _keys(model: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in model.model_fields.items():
        yield prefix + (field.alias or name)
        for kind in (field.annotation, *typing.get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from _keys(kind, f"{prefix}{name}.")
