"""Finds the keywords for which a schema does not compile, because llguidance's errors do not say where they are."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from rayspec.frontend.structured_output.schemas.relaxing import enforceable
from rayspec.frontend.structured_output.schemas.strings import string_lexeme
from rayspec.frontend.structured_output.schemas.structure import (
    CONSTRAINT_KEYWORDS,
    NAMED_SCHEMA_KEYWORDS,
    SCHEMA_KEYWORDS,
    UNSUPPORTED_KEYWORDS,
    Schema,
    UnenforceableError,
    walk,
)

# These keywords can be valid and still be beyond a grammar. A fault in any other keyword is a mistake in the schema.
_DROPPABLE_KEYWORDS = (
    *UNSUPPORTED_KEYWORDS,
    "pattern",
    "patternProperties",
    "minProperties",
    "maxProperties",
    "multipleOf",
)

# Whether one of these keywords compiles depends on its companions, so they are compiled together.
_COMPANION_KEYWORDS = {
    "minProperties": ("properties", "required", "additionalProperties"),
    "maxProperties": ("properties", "required", "additionalProperties"),
    "minLength": ("maxLength",),
}


@dataclass(slots=True, frozen=True)
class Fault:
    """A keyword that does not compile."""

    schema: Schema  # This is the subschema that has the keyword.
    keyword: str
    pointer: str
    reason: str

    @property
    def error(self) -> UnenforceableError:
        return UnenforceableError(self.keyword, self.pointer, self.reason)

    @property
    def is_droppable(self) -> bool:
        return self.keyword in _DROPPABLE_KEYWORDS

    def drop(self) -> None:
        """Remove the keyword from its schema, which then allows more values."""
        self.schema.pop(self.keyword, None)
        if self.keyword == "patternProperties":
            # Otherwise `additionalProperties` would apply to the properties that the patterns allowed.
            self.schema.pop("additionalProperties", None)


@dataclass(slots=True, frozen=True)
class _Trial:
    """A grammar that tests one keyword of one subschema."""

    root_index: int
    schema: Schema
    keyword: str
    pointer: str
    grammar: str


def find_faults(
    roots: Sequence[Schema], find_errors: Callable[[list[str]], dict[str, str]], bare_strings: bool = False
) -> list[list[Fault]]:
    """Return the faults of each schema in `roots`. They are found by compiling every keyword alone.

    `find_errors` maps the Lark grammars that do not compile to the reasons. With `bare_strings`, a pattern or a
    length must also compile for a string outside JSON.
    """
    trials: list[_Trial] = []
    for root_index, root in enumerate(roots):
        trials.extend(_trials_of(root, root_index, bare_strings))
    errors = find_errors([trial.grammar for trial in trials])

    faults: list[list[Fault]] = [[] for _ in roots]
    for trial in trials:
        if trial.grammar in errors:
            fault = Fault(trial.schema, trial.keyword, trial.pointer, reason=errors[trial.grammar])
            faults[trial.root_index].append(fault)
    return faults


def _trials_of(root: Schema, root_index: int, bare_strings: bool) -> Iterator[_Trial]:
    for pointer, schema in walk(root):
        for keyword in schema:
            for grammar in _trial_grammars(schema, keyword, bare_strings):
                yield _Trial(root_index, schema, keyword, pointer, grammar)


def _trial_grammars(schema: Schema, keyword: str, bare_strings: bool) -> list[str]:
    # A reference needs no trial, because llguidance's own error names a reference that leads nowhere.
    if keyword not in CONSTRAINT_KEYWORDS or keyword == "$ref":
        return []

    keywords = (keyword, *_COMPANION_KEYWORDS.get(keyword, ()))
    trial_schema = {name: _without_subschemas(name, schema[name]) for name in keywords if name in schema}

    grammars = [f"start: %json {json.dumps(enforceable(trial_schema))}"]
    if bare_strings and keyword in ("pattern", "minLength"):
        grammars.append(f"start: TEXT\nTEXT: {string_lexeme(trial_schema, strict=False)}")
    return grammars


def _without_subschemas(keyword: str, value: object) -> object:
    """Replace the schemas in a keyword's value by `true`, because each of those schemas has its own trials."""
    if keyword in NAMED_SCHEMA_KEYWORDS and isinstance(value, dict):
        return {name: _true_if_schema(child) for name, child in value.items()}
    if keyword not in SCHEMA_KEYWORDS:
        return value
    if isinstance(value, list):
        return [_true_if_schema(child) for child in value]
    return _true_if_schema(value)


def _true_if_schema(value: object) -> object:
    if isinstance(value, dict):
        return True
    return value
