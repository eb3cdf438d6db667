"""Proves that schemas have no value in common. A proof can fail although they have none, but it is never wrong."""

import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rayspec.frontend.cancellation import stop_if_cancelled
from rayspec.frontend.structured_output.schemas.kinds import ALL_KINDS, NUMBER_KINDS, allowed_kinds, kind_of
from rayspec.frontend.structured_output.schemas.structure import (
    Schema,
    constants_of,
    properties_of,
    required_of,
    resolve_ref,
)

# All the schemas of a request share this many steps, which take less than a second.
_MAX_STEPS = 300_000

# A proof is looked for down to each of these depths in turn, because most proofs lie near the top.
_SEARCH_DEPTHS = (1, 3, 8)

_MIN_SIZE_KEYWORDS = {"string": "minLength", "array": "minItems", "object": "minProperties"}
_MAX_SIZE_KEYWORDS = {"string": "maxLength", "array": "maxItems", "object": "maxProperties"}


class _Constant(NamedTuple):
    """A hashable form of a JSON value, in which 1 equals 1.0 and differs from true."""

    kind: str
    value: Any


class _Bound(NamedTuple):
    """A limit on a number or on a size. Bounds compare in the order in which they lie on the number line."""

    number: float
    # This is 1 for a bound just above the number, -1 for a bound just below it, and 0 for the number itself.
    side: int = 0


@dataclass(slots=True)
class _Conjunction:
    """What a value must match: the own keywords of every schema, and one branch of every union."""

    schemas: list[Schema] = field(default_factory=list)
    unions: list[list[Any]] = field(default_factory=list)
    has_false_schema: bool = False

    def kinds(self) -> frozenset[str]:
        """Return the kinds of value that every schema's `type` allows."""
        return ALL_KINDS.intersection(*map(allowed_kinds, self.schemas))

    def bounds(self, kind: str) -> tuple[_Bound, _Bound]:
        """Return the lower and upper bound of a number, or of the size of a string, an array or an object."""
        lower_bounds = [_Bound(-math.inf)]
        upper_bounds = [_Bound(math.inf)]
        if kind in _MIN_SIZE_KEYWORDS:
            lower_bounds += self._bounds_from(_MIN_SIZE_KEYWORDS[kind])
            upper_bounds += self._bounds_from(_MAX_SIZE_KEYWORDS[kind])
        elif kind in NUMBER_KINDS:
            lower_bounds += self._bounds_from("minimum")
            lower_bounds += self._bounds_from("exclusiveMinimum", side=1)
            upper_bounds += self._bounds_from("maximum")
            upper_bounds += self._bounds_from("exclusiveMaximum", side=-1)
        return max(lower_bounds), min(upper_bounds)

    def is_within_bounds(self, constant: _Constant) -> bool:
        if constant.kind in ("null", "boolean"):
            return True
        lower, upper = self.bounds(constant.kind)
        if constant.kind in NUMBER_KINDS:
            return lower <= _Bound(constant.value) <= upper
        return lower <= _Bound(len(constant.value)) <= upper

    def _bounds_from(self, keyword: str, side: int = 0) -> list[_Bound]:
        # The exact type is compared, because a boolean is an instance of int.
        return [_Bound(schema[keyword], side) for schema in self.schemas if type(schema.get(keyword)) in (int, float)]


@dataclass(slots=True)
class ProofBudget:
    """The work that the proofs for one request may still do."""

    steps: int = _MAX_STEPS


class Prover:
    """Proves statements about the subschemas of one root schema, against which references are resolved."""

    def __init__(self, root: Schema, budget: ProofBudget) -> None:
        self._root = root
        self._budget = budget

    @property
    def is_exhausted(self) -> bool:
        """Whether the budget is spent, so that every further proof fails."""
        return self._budget.steps <= 0

    def have_nothing_in_common(self, *schemas: Any) -> bool:
        """Try to prove that no value matches all of these schemas."""
        conjunction = self._conjoin(schemas)
        return any(self._is_unsatisfiable(conjunction, depth) for depth in _SEARCH_DEPTHS)

    def exclude_each_other(self, branches: Sequence[Any], context: Sequence[Schema]) -> bool:
        """Try to prove that no value which matches the context can match two of the branches."""
        if self._have_discriminator(branches, context):
            return True
        pairs = itertools.combinations(branches, 2)
        return all(self.have_nothing_in_common(*context, *pair) for pair in pairs)

    def _have_discriminator(self, branches: Sequence[Any], context: Sequence[Schema]) -> bool:
        """Return whether the branches have distinct constants in one property. This needs no comparison of pairs."""
        if not branches:
            return False
        constants_of_branches = [self._constants_by_property(self._conjoin([*context, branch])) for branch in branches]

        for name in constants_of_branches[0]:
            if not all(name in by_property for by_property in constants_of_branches):
                continue
            constants: list[_Constant] = []
            for by_property in constants_of_branches:
                constants.extend(by_property[name])
            if len(constants) == len(set(constants)):
                return True
        return False

    def _constants_by_property(self, conjunction: _Conjunction) -> dict[str | None, set[_Constant]]:
        """Return the constants that each required property can have. Under None are the whole value's constants."""
        conjunctions: dict[str | None, _Conjunction] = {None: conjunction}
        if conjunction.kinds() == {"object"}:
            for name in self._required_names(conjunction):
                conjunctions[name] = self._conjoin_property(conjunction, name)

        constants_by_property = {}
        for key, property_conjunction in conjunctions.items():
            constants = self._common_constants(property_conjunction)
            if constants is not None:
                constants_by_property[key] = constants
        return constants_by_property

    def _is_unsatisfiable(self, conjunction: _Conjunction, depth: int) -> bool:
        """Try to prove that no value matches. The proof may enter `depth` levels of properties, items and unions."""
        stop_if_cancelled()
        if conjunction.has_false_schema:
            return True
        if not self._spend(len(conjunction.schemas)):
            return False

        kinds = conjunction.kinds()
        constants = self._common_constants(conjunction)
        if constants is not None:
            kinds &= {constant.kind for constant in constants if conjunction.is_within_bounds(constant)}
        if all(self._excludes_kind(conjunction, kind, depth) for kind in sorted(kinds, reverse=True)):
            return True

        # Otherwise every branch of the first union must be unsatisfiable.
        if depth == 0 or not conjunction.unions:
            return False
        branches, *other_unions = conjunction.unions
        rest = _Conjunction(conjunction.schemas, other_unions)
        return all(self._is_unsatisfiable(self._conjoin([branch], base=rest), depth - 1) for branch in branches)

    def _excludes_kind(self, conjunction: _Conjunction, kind: str, depth: int) -> bool:
        """Try to prove that no value of this kind matches."""
        lower, upper = conjunction.bounds(kind)
        if lower > upper:
            return True
        if depth == 0:
            return False

        if kind == "object":
            for name in self._required_names(conjunction):
                if self._is_unsatisfiable(self._conjoin_property(conjunction, name), depth - 1):
                    return True
        elif kind == "array" and lower.number >= 1:
            return self._is_unsatisfiable(self._conjoin_first_item(conjunction), depth - 1)
        return False

    def _conjoin(self, schemas: Sequence[Any], base: _Conjunction | None = None) -> _Conjunction:
        """Return `base` with these schemas added, and with all the schemas that they refer to.

        A schema that is left out, as when the budget ends, only makes a proof harder.
        """
        conjunction = _Conjunction()
        if base is not None:
            conjunction.schemas.extend(base.schemas)
            conjunction.unions.extend(base.unions)

        seen_ids = {id(schema) for schema in conjunction.schemas}
        pending = list(schemas)
        while pending and self._spend(1):
            schema = pending.pop()
            if schema is False:
                conjunction.has_false_schema = True
            if not isinstance(schema, dict) or id(schema) in seen_ids:
                continue
            seen_ids.add(id(schema))

            conjunction.schemas.append(schema)
            for keyword in ("anyOf", "oneOf"):
                if isinstance(schema.get(keyword), list):
                    conjunction.unions.append(schema[keyword])
            if "$ref" in schema:
                pending.append(resolve_ref(schema, self._root).schema)
            if isinstance(schema.get("allOf"), list):
                pending.extend(schema["allOf"])
        return conjunction

    def _conjoin_property(self, conjunction: _Conjunction, name: str) -> _Conjunction:
        """Return what one property of a matching object must match."""
        schemas = []
        for schema in conjunction.schemas:
            if name in properties_of(schema):
                schemas.append(schema["properties"][name])
            elif "patternProperties" not in schema:
                schemas.append(schema.get("additionalProperties"))
        return self._conjoin(schemas)

    def _conjoin_first_item(self, conjunction: _Conjunction) -> _Conjunction:
        """Return what the first item of a matching array must match."""
        schemas: list[Any] = []
        for schema in conjunction.schemas:
            items = schema.get("prefixItems") or schema.get("items")
            if isinstance(items, list):
                schemas.extend(items[:1])
            else:
                schemas.append(items)
        return self._conjoin(schemas)

    def _required_names(self, conjunction: _Conjunction) -> list[str]:
        names = []
        for schema in conjunction.schemas:
            names.extend(required_of(schema))
        if not self._spend(len(names)):
            return []
        return list(dict.fromkeys(names))

    def _common_constants(self, conjunction: _Conjunction) -> set[_Constant] | None:
        """Return the constants that are in every schema's `const` or `enum`, or None if no schema has either."""
        common = None
        for schema in conjunction.schemas:
            values = constants_of(schema)
            if values is None or not self._spend(len(values)):
                continue
            constants = {_as_constant(value) for value in values}
            if common is None:
                common = constants
            else:
                common &= constants
        return common

    def _spend(self, num_steps: int) -> bool:
        """Charge the budget, and return whether any of it is left."""
        self._budget.steps -= num_steps
        return not self.is_exhausted


def _as_constant(value: Any) -> _Constant:
    hashable: Hashable = value
    if isinstance(value, list):
        hashable = tuple(map(_as_constant, value))
    elif isinstance(value, dict):
        hashable = frozenset((key, _as_constant(member)) for key, member in value.items())
    return _Constant(kind_of(value), hashable)
