"""What a strict tool's schema may hold in the formats that do not write arguments as JSON.

Their grammars are our own, and read fewer keywords than llguidance's JSON does. Each check raises UnenforceableError.
"""

import contextlib
from collections.abc import Collection
from typing import Any

from rayspec.frontend.parsers.tools.gemma4_grammar import SHARED_BY_BRANCHES
from rayspec.frontend.parsers.tools.parameters import alternatives, parse_value, resolved
from rayspec.frontend.structured_output.schemas.formats import FORMAT_PATTERNS
from rayspec.frontend.structured_output.schemas.overlap import KINDS, ProofBudget, Prover, kind_of, kinds_of
from rayspec.frontend.structured_output.schemas.structure import (
    ARRAY_KEYWORDS,
    COMBINING_KEYWORDS,
    CONSTRAINTS,
    NUMBER_KEYWORDS,
    OBJECT_KEYWORDS,
    Schema,
    UnenforceableError,
    children,
    constants_of,
    properties_of,
    required_of,
    subschemas,
    target_of,
)

_BEYOND_FORMAT = "this model's format of tool calls cannot express it there"
_ROOT_KEYWORDS = ("type", "properties", "required", "additionalProperties")
_KEYWORDS_OF_KIND = {
    "integer": NUMBER_KEYWORDS,
    "fraction": NUMBER_KEYWORDS,
    "array": ARRAY_KEYWORDS,
    "object": OBJECT_KEYWORDS,
}
# `Prover` tells exactly whether a constant matches these.
_CHECKED_IN_CONSTANTS = (
    *("type", "const", "enum", "minLength", "maxLength"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
)
_NOT_IN_GEMMA4 = ("patternProperties", "minProperties", "maxProperties", "additionalItems")


def check_tagged_arguments(root: Schema, budget: ProofBudget) -> None:
    """Check the parameters for `parameters_rule`, which writes each value bare if it is a string, or else as JSON."""
    prover = Prover(root, budget)
    place, arguments = _arguments_object(root, prover)
    if set(required_of(arguments)) - properties_of(arguments).keys():
        raise UnenforceableError("required", place, "it has a name that properties does not list")
    if "properties" not in arguments and arguments.get("additionalProperties") not in (None, True, False, {}):
        raise UnenforceableError("additionalProperties", place, _BEYOND_FORMAT)
    checked: set[int] = set()
    for own_place, parameter in children(arguments, "properties", place):
        _check_parameter(parameter, own_place, root, prover, checked)
        _check_types_can_be_told(parameter, own_place, root)
    for place, schema in subschemas(root):
        # The JSON grammar of a value is given only the root's definitions.
        if "$ref" in schema and not str(schema["$ref"]).startswith(("#/$defs/", "#/definitions/")):
            raise UnenforceableError("$ref", place, "in this model's format of tool calls, it must point into $defs")


def check_gemma4_arguments(root: Schema, budget: ProofBudget) -> None:
    """Check the parameters for `ArgumentsGrammar`."""
    prover = Prover(root, budget)
    _arguments_object(root, prover)
    for place, schema in subschemas(root):
        _refuse_any(_NOT_IN_GEMMA4, schema, place)
        if len(children(schema, "allOf", place)) > 1:
            raise UnenforceableError("allOf", place, _BEYOND_FORMAT)
        if schema is not root and not _branches_can_share(schema):
            _check_combination(schema, place, root, prover)
        _check_format(schema, place)
        _check_gemma4_members(schema, place)


def _arguments_object(root: Schema, prover: Prover) -> tuple[str, Schema]:
    """Check the schema of the arguments as a whole, and return its place and that schema."""
    place = "#"
    arguments = root
    if "$ref" in root:
        _check_combination({key: value for key, value in root.items() if key != "type"}, place, root, prover)
        place, target = target_of(root, root)
        arguments = target if isinstance(target, dict) else {}
    _refuse_any(CONSTRAINTS.difference(_ROOT_KEYWORDS), arguments, place)
    if "object" not in kinds_of(arguments):
        raise UnenforceableError("type", place, "a tool's arguments are an object")
    return place, arguments


def _check_parameter(parameter: Any, place: str, root: Schema, prover: Prover, checked: set[int]) -> None:
    """Check a parameter, and the schemas that its references and branches lead to."""
    left = [(place, parameter)]
    while left:
        place, schema = left.pop()
        if schema is False:
            raise UnenforceableError("false", place, _BEYOND_FORMAT)
        if not isinstance(schema, dict) or id(schema) in checked:
            continue
        checked.add(id(schema))
        is_split = not schema.keys().isdisjoint(("$ref", "anyOf", "oneOf"))
        if is_split or constants_of(schema) is not None:
            _check_combination(schema, place, root, prover)
        elif "string" in kinds_of(schema):
            _refuse_any(["allOf"], schema, place)
            _check_format(schema, place)
            if "type" not in schema:
                _refuse_any([*NUMBER_KEYWORDS, *ARRAY_KEYWORDS, *OBJECT_KEYWORDS], schema, place, "it needs a type")
        if "$ref" in schema:
            left.append(target_of(schema, root))
        left += children(schema, "anyOf", place) + children(schema, "oneOf", place)


def _check_types_can_be_told(parameter: Any, place: str, root: Schema) -> None:
    """Refuse a parameter that can be a string which, being bare, would be read as an invalid value of another type."""
    mistakable: set[str] = set()  # The kinds as which an allowed string could be read.
    limited: set[str] = set()  # The kinds of which only some values are allowed.
    for schema in alternatives(parameter, root):
        _refuse_any(("$ref", "anyOf", "oneOf"), schema, place, "its alternatives are too many or too deeply nested")
        if isinstance(schema.get("type"), list):
            raise UnenforceableError("type", place, "its alternatives are too many")
        if (constants := constants_of(schema)) is not None:
            limited |= {kind_of(value) for value in constants} - {"string", "null"}
            mistakable |= {_kind_when_read(value) for value in constants if isinstance(value, str)}
        elif "string" in kinds_of(schema):
            mistakable |= KINDS
        else:
            limited |= {kind for kind in kinds_of(schema) if _limits(schema, kind)}
    if {"integer", "fraction"} & limited:
        limited |= {"integer", "fraction"}
    if mistakable & limited:
        keyword = next(each for each in ("anyOf", "oneOf", "enum", "type") if each in resolved(parameter, root))
        reason = "this model writes strings without quotes, so one could be read as an invalid value of another type"
        raise UnenforceableError(keyword, place, reason)


def _kind_when_read(text: str) -> str:
    with contextlib.suppress(ValueError):
        return kind_of(parse_value(text))
    return "string"


def _limits(schema: Any, kind: str) -> bool:
    """Whether a schema allows only some of the values of this kind."""
    values = [schema[keyword] for keyword in ("allOf", *_KEYWORDS_OF_KIND.get(kind, ())) if keyword in schema]
    return any(value is not True and value != {} for value in values)


def _check_combination(schema: Schema, place: str, root: Schema, prover: Prover) -> None:
    """Refuse a constraint beside a keyword such as $ref or anyOf, unless it is redundant. The grammars ignore it."""
    combining = next((keyword for keyword in COMBINING_KEYWORDS if keyword in schema), None)
    if combining is None:
        return
    if combining == "$ref":
        target = target_of(schema, root)[1]
        if target is not True and target is not resolved(schema, root):
            raise UnenforceableError("$ref", place, "it must be a plain pointer to a schema, such as #/$defs/name")
    if constants_of(schema) == []:
        raise UnenforceableError("enum", place, "it is empty")
    for keyword in schema:
        if keyword in CONSTRAINTS and keyword != combining and not _is_redundant(keyword, combining, schema, prover):
            raise UnenforceableError(keyword, place, f"this model's format cannot combine it with {combining}")


def _is_redundant(keyword: str, combining: str, schema: Schema, prover: Prover) -> bool:
    if combining in ("const", "enum"):
        constraint = {keyword: schema[keyword]}
        failing = (prover.have_nothing_in_common(constraint, {"const": each}) for each in constants_of(schema) or ())
        return keyword in _CHECKED_IN_CONSTANTS and not any(failing) and not prover.is_exhausted
    other_kinds = {"type": sorted(KINDS - kinds_of(schema))}
    return keyword == "type" and prover.have_nothing_in_common({combining: schema[combining]}, other_kinds)


def _check_format(schema: Schema, place: str) -> None:
    if "format" in schema and "string" in kinds_of(schema) and str(schema["format"]) not in FORMAT_PATTERNS:
        raise UnenforceableError("format", place, f"this model's format of tool calls lacks {schema['format']!r:.40}")


def _branches_can_share(schema: Schema) -> bool:
    """Whether a union's own constraints can be copied into its branches, as `ArgumentsGrammar` does."""
    keyword = "anyOf" if "anyOf" in schema else "oneOf"
    shared = CONSTRAINTS.intersection(schema) - {keyword}
    if keyword not in schema or not shared.issubset(SHARED_BY_BRANCHES):
        return False
    for _, branch in children(schema, keyword, ""):
        if not isinstance(branch, dict) or not branch.keys().isdisjoint(COMBINING_KEYWORDS):
            return False
        if any(branch[each] != schema[each] for each in shared if each in branch):
            return False
    return True


def _check_gemma4_members(schema: Schema, place: str) -> None:
    prefix = schema.get("prefixItems")
    least = schema.get("minItems")
    if isinstance(prefix, list) and isinstance(least, int) and least > len(prefix):
        raise UnenforceableError("minItems", place, "this model's format writes no items beyond prefixItems")
    if isinstance(schema.get("items"), list) or (schema.get("items") is False and prefix is None):
        raise UnenforceableError("items", place, _BEYOND_FORMAT)
    if schema.get("additionalProperties") is False and set(required_of(schema)) - properties_of(schema).keys():
        raise UnenforceableError("required", place, "it has a name that properties does not list")
    for keyword in "properties", "prefixItems", "allOf", "anyOf", "oneOf":
        for own_place, child in children(schema, keyword, place):
            if child is False:
                raise UnenforceableError("false", own_place, _BEYOND_FORMAT)


def _refuse_any(keywords: Collection[str], schema: Any, place: str, reason: str = _BEYOND_FORMAT) -> None:
    for keyword in schema:
        if keyword in keywords:
            raise UnenforceableError(keyword, place, reason)
