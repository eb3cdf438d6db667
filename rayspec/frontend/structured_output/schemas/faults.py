"""Finds the keywords for which a schema does not compile, since llguidance's errors do not say where they are."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rayspec.frontend.structured_output.schemas.relaxing import enforceable
from rayspec.frontend.structured_output.schemas.strings import string_pattern
from rayspec.frontend.structured_output.schemas.structure import (
    CONSTRAINTS,
    NAMED_SCHEMA_KEYWORDS,
    SCHEMA_KEYWORDS,
    UNSUPPORTED_KEYWORDS,
    Schema,
    UnenforceableError,
    subschemas,
)

# These can be valid and still be beyond a grammar. A fault in any other keyword is a mistake in the schema.
_DISPENSABLE = (*UNSUPPORTED_KEYWORDS, "pattern", "patternProperties", "minProperties", "maxProperties", "multipleOf")


@dataclass(slots=True, frozen=True)
class Fault:
    schema: Schema  # The subschema that has the keyword.
    keyword: str
    place: str
    reason: str

    @property
    def error(self) -> UnenforceableError:
        return UnenforceableError(self.keyword, self.place, self.reason)

    @property
    def is_dispensable(self) -> bool:
        return self.keyword in _DISPENSABLE

    def drop(self) -> None:
        """Remove the keyword from its schema, which then allows more values."""
        self.schema.pop(self.keyword, None)
        if self.keyword == "patternProperties":
            self.schema.pop("additionalProperties", None)


def find_faults(
    roots: Sequence[Schema], problems_of: Callable[[list[str]], dict[str, str]], bare_strings: bool = False
) -> list[list[Fault]]:
    """Return each schema's faults, which are found by compiling every keyword alone.

    `problems_of` maps the Lark grammars that do not compile to the reasons. With `bare_strings`, a pattern or a
    length must also compile for a string outside JSON.
    """
    trials = [
        (index, place, schema, keyword, grammar)
        for index, root in enumerate(roots)
        for place, schema in subschemas(root)
        for keyword in schema
        for grammar in _trial_grammars(schema, keyword, bare_strings)
    ]
    problems = problems_of([grammar for *_, grammar in trials])
    faults: list[list[Fault]] = [[] for _ in roots]
    for index, place, schema, keyword, grammar in trials:
        if grammar in problems:
            faults[index].append(Fault(schema, keyword, place, problems[grammar]))
    return faults


def _trial_grammars(schema: Schema, keyword: str, bare_strings: bool) -> list[str]:
    if keyword not in CONSTRAINTS or keyword == "$ref":  # llguidance's error names a reference that leads nowhere.
        return []
    keywords = [keyword]
    if keyword in ("minProperties", "maxProperties"):
        keywords += ["properties", "required", "additionalProperties"]
    if keyword == "minLength":
        keywords += ["maxLength"]
    trial = {each: _without_subschemas(each, schema[each]) for each in keywords if each in schema}
    grammars = [f"start: %json {json.dumps(enforceable(trial))}"]
    if bare_strings and keyword in ("pattern", "minLength"):
        grammars.append(f"start: TEXT\nTEXT: {string_pattern(trial, strict=False)}")
    return grammars


def _without_subschemas(keyword: str, value: object) -> object:
    """Replace the schemas in a keyword's value by `true`, since each has trials of its own."""
    if keyword in NAMED_SCHEMA_KEYWORDS and isinstance(value, dict):
        return {name: _emptied(each) for name, each in value.items()}
    if keyword not in SCHEMA_KEYWORDS:
        return value
    if isinstance(value, list):
        return [_emptied(each) for each in value]
    return _emptied(value)


def _emptied(schema: object) -> object:
    return True if isinstance(schema, dict) else schema
