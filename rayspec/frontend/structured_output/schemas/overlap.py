"""Proves that schemas have no value in common. A proof can fail although they have none, but is never wrong."""

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rayspec.frontend.cancellation import stop_if_cancelled
from rayspec.frontend.structured_output.schemas.structure import (
    Schema,
    constants_of,
    properties_of,
    required_of,
    target_of,
)

# A number is an integer or a fraction, so that no value has two kinds.
KINDS = frozenset(("null", "boolean", "integer", "fraction", "string", "array", "object"))

_MAX_STEPS = 300_000  # For all the schemas of a request, these take less than a second.
_DEPTHS = (1, 3, 8)  # A proof is first looked for near the top, where most are.
_KIND_OF_TYPE = {type(None): "null", bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}
_SIZE_KEYWORDS = {
    "string": ("minLength", "maxLength"),
    "array": ("minItems", "maxItems"),
    "object": ("minProperties", "maxProperties"),
}

# A constant is its kind and a hashable form of its value, so that 1 equals 1.0 and differs from true.
_Constant = tuple[str, Any]
# A bound is a number, and then 1 or -1 if it lies just above or below that number, or else 0.
_Bound = tuple[float, int]


@dataclass(slots=True)
class _Conjunction:
    """What a value must match: every schema's own keywords, and an option of each choice."""

    schemas: list[Schema] = field(default_factory=list)
    choices: list[list[Any]] = field(default_factory=list)
    is_false: bool = False


@dataclass(slots=True)
class ProofBudget:
    steps: int = _MAX_STEPS


class Prover:
    def __init__(self, root: Schema, budget: ProofBudget) -> None:
        self._root = root
        self._budget = budget

    @property
    def is_exhausted(self) -> bool:
        """Whether the budget is spent, so that every further proof fails."""
        return self._budget.steps <= 0

    def have_nothing_in_common(self, *schemas: Any) -> bool:
        conjunction = self._conjoin(schemas)
        return any(self._is_empty(conjunction, depth) for depth in _DEPTHS)

    def exclude_each_other(self, branches: Sequence[Any], context: Sequence[Schema]) -> bool:
        """Whether no value that matches the context can match two of the branches."""
        if self._differ_in_a_tag(branches, context):
            return True
        pairs = itertools.combinations(branches, 2)
        return all(self.have_nothing_in_common(*context, *pair) for pair in pairs)

    def _differ_in_a_tag(self, branches: Sequence[Any], context: Sequence[Schema]) -> bool:
        """Whether the branches have distinct constants in one place. That takes no comparison of pairs."""
        tags = [self._tags(self._conjoin([*context, branch])) for branch in branches]
        for place in tags[0] if tags else ():
            if all(place in own for own in tags):
                constants = [constant for own in tags for constant in own[place]]
                if len(constants) == len(set(constants)):
                    return True
        return False

    def _tags(self, conjunction: _Conjunction) -> dict[str | None, set[_Constant]]:
        """Return the constants that each required property can have, and under None those of the value itself."""
        places: dict[str | None, _Conjunction] = {None: conjunction}
        if _kinds(conjunction) == {"object"}:
            for name in self._required(conjunction):
                places[name] = self._property(conjunction, name)
        constants = {place: self._constants(each) for place, each in places.items()}
        return {place: each for place, each in constants.items() if each is not None}

    def _is_empty(self, conjunction: _Conjunction, depth: int) -> bool:
        stop_if_cancelled()
        if conjunction.is_false:
            return True
        if not self._spend(len(conjunction.schemas)):
            return False
        kinds = _kinds(conjunction)
        if (constants := self._constants(conjunction)) is not None:
            kinds &= {kind for kind, value in constants if _is_within_bounds(conjunction, kind, value)}
        if all(self._has_none_of_kind(conjunction, kind, depth) for kind in sorted(kinds, reverse=True)):
            return True
        if not (depth and conjunction.choices):
            return False
        options, *other_choices = conjunction.choices
        rest = _Conjunction(conjunction.schemas, other_choices)
        return all(self._is_empty(self._conjoin([option], rest), depth - 1) for option in options)

    def _has_none_of_kind(self, conjunction: _Conjunction, kind: str, depth: int) -> bool:
        lowest, highest = _bounds(conjunction, kind)
        if lowest > highest:
            return True
        if depth and kind == "object":
            properties = (self._property(conjunction, name) for name in self._required(conjunction))
            return any(self._is_empty(each, depth - 1) for each in properties)
        if depth and kind == "array" and lowest[0] >= 1:
            return self._is_empty(self._first_item(conjunction), depth - 1)
        return False

    def _conjoin(self, schemas: Sequence[Any], base: _Conjunction | None = None) -> _Conjunction:
        """Add schemas to a conjunction, with all that they refer to. What is left out only makes a proof harder."""
        base = base or _Conjunction()
        result = _Conjunction(list(base.schemas), list(base.choices))
        seen = {id(schema) for schema in base.schemas}
        left = list(schemas)
        while left and self._spend(1):
            schema = left.pop()
            if schema is False:
                result.is_false = True
            if not isinstance(schema, dict) or id(schema) in seen:
                continue
            seen.add(id(schema))
            result.schemas.append(schema)
            result.choices += [schema[key] for key in ("anyOf", "oneOf") if isinstance(schema.get(key), list)]
            if "$ref" in schema:
                left.append(target_of(schema, self._root)[1])
            if isinstance(schema.get("allOf"), list):
                left += schema["allOf"]
        return result

    def _required(self, conjunction: _Conjunction) -> list[str]:
        names = [name for schema in conjunction.schemas for name in required_of(schema)]
        return list(dict.fromkeys(names)) if self._spend(len(names)) else []

    def _property(self, conjunction: _Conjunction, name: str) -> _Conjunction:
        schemas = []
        for schema in conjunction.schemas:
            if name in properties_of(schema):
                schemas.append(schema["properties"][name])
            elif "patternProperties" not in schema:
                schemas.append(schema.get("additionalProperties"))
        return self._conjoin(schemas)

    def _first_item(self, conjunction: _Conjunction) -> _Conjunction:
        schemas: list[Any] = []
        for schema in conjunction.schemas:
            items = schema.get("prefixItems") or schema.get("items")
            schemas += items[:1] if isinstance(items, list) else [items]
        return self._conjoin(schemas)

    def _constants(self, conjunction: _Conjunction) -> set[_Constant] | None:
        """Return the constants that all the schemas list, or None if no schema lists any."""
        common = None
        for schema in conjunction.schemas:
            values = constants_of(schema)
            if values is not None and self._spend(len(values)):
                own = set(map(_constant, values))
                common = own if common is None else common & own
        return common

    def _spend(self, steps: int) -> bool:
        self._budget.steps -= steps
        return not self.is_exhausted


def kinds_of(schema: Mapping[str, Any]) -> frozenset[str]:
    """Return the kinds of value that a schema's `type` allows."""
    if "type" not in schema:
        return KINDS
    given = schema["type"]
    names = given if isinstance(given, list) else [given]
    kinds = frozenset(kind for kind in KINDS if kind in names)
    return kinds | {"integer", "fraction"} if "number" in names else kinds


def kind_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "fraction"
    return _KIND_OF_TYPE[type(value)]


def _kinds(conjunction: _Conjunction) -> frozenset[str]:
    return KINDS.intersection(*map(kinds_of, conjunction.schemas))


def _constant(value: Any) -> _Constant:
    hashable: Hashable = value
    if isinstance(value, list):
        hashable = tuple(map(_constant, value))
    elif isinstance(value, dict):
        hashable = frozenset((key, _constant(each)) for key, each in value.items())
    return kind_of(value), hashable


def _is_within_bounds(conjunction: _Conjunction, kind: str, value: Any) -> bool:
    if kind in ("null", "boolean"):
        return True
    lowest, highest = _bounds(conjunction, kind)
    size = len(value) if kind in _SIZE_KEYWORDS else value
    return lowest <= (size, 0) <= highest


def _bounds(conjunction: _Conjunction, kind: str) -> tuple[_Bound, _Bound]:
    """Return the bounds of a number, or those of the size of a string, an array or an object."""
    lower: list[_Bound] = [(-math.inf, 0)]
    upper: list[_Bound] = [(math.inf, 0)]
    if kind in _SIZE_KEYWORDS:
        least, most = _SIZE_KEYWORDS[kind]
        lower += _given(conjunction, least, 0)
        upper += _given(conjunction, most, 0)
    elif kind in ("integer", "fraction"):
        lower += _given(conjunction, "minimum", 0) + _given(conjunction, "exclusiveMinimum", 1)
        upper += _given(conjunction, "maximum", 0) + _given(conjunction, "exclusiveMaximum", -1)
    return max(lower), min(upper)


def _given(conjunction: _Conjunction, keyword: str, side: int) -> list[_Bound]:
    return [(schema[keyword], side) for schema in conjunction.schemas if type(schema.get(keyword)) in (int, float)]
