"""A pydantic base class whose errors are short and suggest the nearest key."""

import difflib
import itertools
import typing
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator, model_validator

_MAX_PROBLEMS = 8  # A message explains at most this many problems.
_MAX_LISTED_KEYS = 15  # A message lists a section's keys if the section has at most this many.
_TYPO_SIMILARITY = 0.8  # An unknown key that is this similar to a known key is taken for a typing slip.


class Strict(BaseModel):
    """A frozen model that refuses unknown keys, NaN, infinity, and a boolean in place of a number."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _limit_unknown_keys(cls, value: Any) -> Any:
        """Drop all but the first few unknown keys, since pydantic would build an error for each of a million."""
        if not isinstance(value, dict) or len(value) <= len(cls.model_fields) + _MAX_PROBLEMS:
            return value

        known_keys = {field.alias or name for name, field in cls.model_fields.items()}
        kept = {key: value[key] for key in known_keys if key in value}
        unknown_keys = (key for key in value if key not in known_keys)
        for key in itertools.islice(unknown_keys, _MAX_PROBLEMS):
            kept[key] = value[key]
        return kept

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_stray_boolean(cls, value: Any, info: ValidationInfo) -> Any:
        """Refuse a boolean in a field of another type. YAML reads `yes` as true, which pydantic would take for 1."""
        if isinstance(value, bool):
            annotation = cls.model_fields[info.field_name or ""].annotation
            if bool not in _alternatives(annotation):
                raise ValueError("true and false are not allowed here")
        return value


def explain(error: ValidationError, model: type[BaseModel], also: Iterable[str] = ()) -> str:
    """Turn a validation error into one sentence for each wrong key. `also` holds more keys to suggest."""
    known_keys = [*_key_paths(model), *also]
    reasons: dict[str, list[str]] = {}
    wrong_values: dict[str, object] = {}

    for problem in error.errors(include_url=False)[:_MAX_PROBLEMS]:
        path = ".".join(f"{part!s:.80}" for part in problem["loc"])
        if problem["type"] == "extra_forbidden":
            reasons[path] = [_explain_unknown_key(path, known_keys)]
            continue

        key = _known_key_at(path, known_keys)
        reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        reasons.setdefault(key, []).append(reason)
        if key and not isinstance(problem["input"], Mapping | list):
            wrong_values[key] = problem["input"]

    sentences = []
    for key, key_reasons in reasons.items():
        # A union has a reason for each of its alternatives, and some of those reasons can be equal.
        sentence = ", or ".join(dict.fromkeys(key_reasons))
        if key:
            sentence = f"{key}: {sentence}"
        if key in wrong_values:
            sentence += f" (got {wrong_values[key]!r:.60})."
        sentences.append(sentence)
    return " ".join(sentences)


def _known_key_at(path: str, known_keys: list[str]) -> str:
    """Return the longest known key that starts a path. pydantic appends the name of a union's alternative to a path."""
    prefixes = [key for key in known_keys if f"{path}.".startswith(f"{key}.")]
    return max(prefixes, key=len, default=path)


def _explain_unknown_key(path: str, known_keys: list[str]) -> str:
    """Suggest a similar key of the same section, or else of any section."""
    section, _, name = path.rpartition(".")

    # Both maps lead from a key's last part to its whole path.
    in_section: dict[str, str] = {}
    in_any_section: dict[str, str] = {}
    for key in known_keys:
        key_section, _, key_name = key.rpartition(".")
        if key_section == section:
            in_section[key_name] = key
    for key in reversed(known_keys):  # Of two keys with one name, the earlier key is suggested.
        in_any_section[key.rpartition(".")[2]] = key

    for candidates in (in_section, in_any_section):
        similar_name = _most_similar(name.lower(), candidates)
        if similar_name is not None:
            return f"unknown key. Did you mean {candidates[similar_name]}?"

    if 0 < len(in_section) <= _MAX_LISTED_KEYS:
        return f"rayspec does not support this key. Use one of {', '.join(in_section)}."
    return "rayspec does not support this key. Remove it."


def _most_similar(name: str, candidates: Collection[str]) -> str | None:
    """Return the candidate of which `name` is likely a misspelling, if there is one."""
    for candidate in candidates:
        if sorted(candidate) == sorted(name):  # Only the order of the letters differs.
            return candidate
    matches = difflib.get_close_matches(name, candidates, n=1, cutoff=_TYPO_SIMILARITY)
    return next(iter(matches), None)


def _key_paths(model: type[BaseModel], prefix: str = "") -> Iterator[str]:
    """Yield the dotted path of each field of a model, and of the models within it."""
    for name, field in model.model_fields.items():
        yield prefix + (field.alias or name)
        for alternative in _alternatives(field.annotation):
            if isinstance(alternative, type) and issubclass(alternative, BaseModel):
                yield from _key_paths(alternative, f"{prefix}{name}.")


def _alternatives(annotation: object) -> tuple[object, ...]:
    """Return an annotation together with its arguments, which for a union are its members."""
    return (annotation, *typing.get_args(annotation))
