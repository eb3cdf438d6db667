"""Checks what a strict tool's schema may contain, in the formats that do not write arguments as JSON.

The grammars of these formats are our own, and they read fewer keywords than llguidance's JSON grammar does.
Each check raises UnenforceableError for a keyword that the grammar would ignore.
"""

from collections.abc import Collection, Mapping
from typing import Any

from rayspec.frontend.parsers.tools.gemma4_grammar import KEYWORDS_COPIED_TO_BRANCHES
from rayspec.frontend.parsers.tools.tagged_arguments import parse_bare_value
from rayspec.frontend.structured_output.schemas.alternatives import follow_plain_ref, split_alternatives
from rayspec.frontend.structured_output.schemas.formats import FORMAT_PATTERNS
from rayspec.frontend.structured_output.schemas.kinds import ALL_KINDS, NUMBER_KINDS, allowed_kinds, kind_of
from rayspec.frontend.structured_output.schemas.overlap import ProofBudget, Prover
from rayspec.frontend.structured_output.schemas.structure import (
    ARRAY_KEYWORDS,
    COMBINING_KEYWORDS,
    CONSTRAINT_KEYWORDS,
    NUMBER_KEYWORDS,
    OBJECT_KEYWORDS,
    Schema,
    Subschema,
    UnenforceableError,
    children,
    constants_of,
    properties_of,
    required_of,
    resolve_ref,
    walk,
)

_BEYOND_FORMAT = "this model's format of tool calls cannot express it there"

# The schema of the arguments as a whole may have only these constraints.
_ROOT_KEYWORDS = ("type", "properties", "required", "additionalProperties")
# These keywords lead from a schema to its alternatives.
_BRANCHING_KEYWORDS = ("$ref", "anyOf", "oneOf")
_NON_STRING_KEYWORDS = (*NUMBER_KEYWORDS, *ARRAY_KEYWORDS, *OBJECT_KEYWORDS)
_KEYWORDS_OF_KIND = {
    "integer": NUMBER_KEYWORDS,
    "fraction": NUMBER_KEYWORDS,
    "array": ARRAY_KEYWORDS,
    "object": OBJECT_KEYWORDS,
}
# For these keywords, `Prover` tells exactly whether a constant matches.
_KEYWORDS_DECIDED_FOR_CONSTANTS = (
    "type",
    "const",
    "enum",
    "minLength",
    "maxLength",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
)
_KEYWORDS_BEYOND_GEMMA4 = ("patternProperties", "minProperties", "maxProperties", "additionalItems")


def check_tagged_arguments(root: Schema, budget: ProofBudget) -> None:
    """Check a tool's parameters for `tagged_arguments_grammar`, which writes strings bare and other values as JSON."""
    prover = Prover(root, budget)
    pointer, arguments = _check_arguments_object(root, prover)
    _check_required_are_listed(arguments, pointer)
    if "properties" not in arguments and arguments.get("additionalProperties") not in (None, True, False, {}):
        raise UnenforceableError("additionalProperties", pointer, _BEYOND_FORMAT)

    checked_ids: set[int] = set()
    for parameter in children(arguments, "properties", pointer):
        _check_parameter(parameter, root, prover, checked_ids)
        _check_strings_are_unambiguous(parameter, root)

    # The JSON grammar of a value is given only the root's definitions.
    for pointer, schema in walk(root):
        if "$ref" in schema and not str(schema["$ref"]).startswith(("#/$defs/", "#/definitions/")):
            raise UnenforceableError("$ref", pointer, "in this model's format of tool calls, it must point into $defs")


def check_gemma4_arguments(root: Schema, budget: ProofBudget) -> None:
    """Check a tool's parameters for Gemma 4's `ArgumentsGrammar`."""
    prover = Prover(root, budget)
    _check_arguments_object(root, prover)

    for pointer, schema in walk(root):
        _refuse_keywords(_KEYWORDS_BEYOND_GEMMA4, schema, pointer)
        if len(children(schema, "allOf")) > 1:
            raise UnenforceableError("allOf", pointer, _BEYOND_FORMAT)
        if schema is not root and not _can_copy_constraints_to_branches(schema):
            _check_combining_keyword(schema, pointer, root, prover)
        _check_format(schema, pointer)
        _check_gemma4_members(schema, pointer)


def _check_arguments_object(root: Schema, prover: Prover) -> Subschema:
    """Check and return the schema of the arguments as a whole, which is the root or the schema that it refers to."""
    pointer = "#"
    arguments = root
    if "$ref" in root:
        root_without_type = {keyword: value for keyword, value in root.items() if keyword != "type"}
        _check_combining_keyword(root_without_type, pointer, root, prover)
        pointer, arguments = resolve_ref(root, root)
        if not isinstance(arguments, dict):
            arguments = {}

    _refuse_keywords(CONSTRAINT_KEYWORDS.difference(_ROOT_KEYWORDS), arguments, pointer)
    if "object" not in allowed_kinds(arguments):
        raise UnenforceableError("type", pointer, "a tool's arguments are an object")
    return Subschema(pointer, arguments)


def _check_parameter(parameter: Subschema, root: Schema, prover: Prover, checked_ids: set[int]) -> None:
    """Check a parameter, and the schemas that its references and branches lead to."""
    pending = [parameter]
    while pending:
        pointer, schema = pending.pop()
        if schema is False:
            raise UnenforceableError("false", pointer, _BEYOND_FORMAT)
        if not isinstance(schema, dict) or id(schema) in checked_ids:
            continue
        checked_ids.add(id(schema))

        has_branches = any(keyword in schema for keyword in _BRANCHING_KEYWORDS)
        if has_branches or constants_of(schema) is not None:
            _check_combining_keyword(schema, pointer, root, prover)
        elif "string" in allowed_kinds(schema):
            _refuse_keywords(["allOf"], schema, pointer)
            _check_format(schema, pointer)
            if "type" not in schema:
                # The grammar takes a schema without a type for a string's.
                _refuse_keywords(_NON_STRING_KEYWORDS, schema, pointer, reason="it needs a type")

        if "$ref" in schema:
            pending.append(resolve_ref(schema, root))
        pending.extend(children(schema, "anyOf", pointer))
        pending.extend(children(schema, "oneOf", pointer))


def _check_strings_are_unambiguous(parameter: Subschema, root: Schema) -> None:
    """Refuse a parameter that allows a string which, written bare, would be read as an invalid value of another type.

    For example, a parameter that is either any string or an integer over 10 allows the string "3".
    """
    pointer = parameter.pointer
    # An allowed string could be read as a value of one of these kinds.
    mistakable_kinds: set[str] = set()
    # Of each of these kinds, only some values are allowed.
    restricted_kinds: set[str] = set()

    for schema in split_alternatives(parameter.schema, root):
        _refuse_keywords(_BRANCHING_KEYWORDS, schema, pointer, "its alternatives are too many or too deeply nested")
        if isinstance(schema.get("type"), list):
            raise UnenforceableError("type", pointer, "its alternatives are too many")

        constants = constants_of(schema)
        if constants is not None:
            restricted_kinds |= {kind_of(value) for value in constants} - {"string", "null"}
            mistakable_kinds |= {_kind_when_read(value) for value in constants if isinstance(value, str)}
        elif "string" in allowed_kinds(schema):
            mistakable_kinds |= ALL_KINDS
        else:
            restricted_kinds |= {kind for kind in allowed_kinds(schema) if _restricts_kind(schema, kind)}

    if restricted_kinds & NUMBER_KINDS:
        restricted_kinds |= NUMBER_KINDS

    if mistakable_kinds & restricted_kinds:
        schema = follow_plain_ref(parameter.schema, root)
        culprit = next(keyword for keyword in ("anyOf", "oneOf", "enum", "type") if keyword in schema)
        reason = "this model writes strings without quotes, so one could be read as an invalid value of another type"
        raise UnenforceableError(culprit, pointer, reason)


def _kind_when_read(bare_string: str) -> str:
    try:
        return kind_of(parse_bare_value(bare_string))
    except ValueError:
        return "string"


def _restricts_kind(schema: Mapping[str, Any], kind: str) -> bool:
    """Return whether a schema allows only some of the values of this kind."""
    for keyword in ("allOf", *_KEYWORDS_OF_KIND.get(kind, ())):
        value = schema.get(keyword, True)
        allows_anything = value is True or value == {}
        if not allows_anything:
            return True
    return False


def _check_combining_keyword(schema: Schema, pointer: str, root: Schema, prover: Prover) -> None:
    """Refuse a constraint beside a keyword such as $ref or anyOf, unless it is redundant. The grammars ignore it."""
    combining_keyword = next((keyword for keyword in COMBINING_KEYWORDS if keyword in schema), None)
    if combining_keyword is None:
        return

    if combining_keyword == "$ref":
        target = resolve_ref(schema, root).schema
        if target is not True and target is not follow_plain_ref(schema, root):
            raise UnenforceableError("$ref", pointer, "it must be a plain pointer to a schema, such as #/$defs/name")
    if constants_of(schema) == []:
        raise UnenforceableError("enum", pointer, "it is empty")

    for keyword in schema:
        if keyword == combining_keyword or keyword not in CONSTRAINT_KEYWORDS:
            continue
        if not _is_redundant(keyword, combining_keyword, schema, prover):
            reason = f"this model's format cannot combine it with {combining_keyword}"
            raise UnenforceableError(keyword, pointer, reason)


def _is_redundant(keyword: str, combining_keyword: str, schema: Schema, prover: Prover) -> bool:
    """Return whether every value that the combining keyword allows is known to satisfy `keyword` too."""
    if combining_keyword in ("const", "enum"):
        if keyword not in _KEYWORDS_DECIDED_FOR_CONSTANTS:
            return False
        constraint = {keyword: schema[keyword]}
        for constant in constants_of(schema) or ():
            if prover.have_nothing_in_common(constraint, {"const": constant}):
                return False
        # A proof that failed for lack of budget says nothing about the constant.
        return not prover.is_exhausted

    if keyword != "type":
        return False
    combination = {combining_keyword: schema[combining_keyword]}
    other_types = {"type": sorted(ALL_KINDS - allowed_kinds(schema))}
    return prover.have_nothing_in_common(combination, other_types)


def _check_format(schema: Schema, pointer: str) -> None:
    if "format" in schema and "string" in allowed_kinds(schema) and str(schema["format"]) not in FORMAT_PATTERNS:
        raise UnenforceableError("format", pointer, f"this model's format of tool calls lacks {schema['format']!r:.40}")


def _check_required_are_listed(schema: Schema, pointer: str) -> None:
    if set(required_of(schema)) - properties_of(schema).keys():
        raise UnenforceableError("required", pointer, "it has a name that properties does not list")


def _can_copy_constraints_to_branches(schema: Schema) -> bool:
    """Return whether a schema is a union whose own constraints `ArgumentsGrammar` can copy into every branch."""
    union_keyword = "anyOf" if "anyOf" in schema else "oneOf"
    if union_keyword not in schema:
        return False
    own_constraints = CONSTRAINT_KEYWORDS.intersection(schema) - {union_keyword}
    if not own_constraints.issubset(KEYWORDS_COPIED_TO_BRANCHES):
        return False

    for _, branch in children(schema, union_keyword):
        if not isinstance(branch, dict) or any(keyword in branch for keyword in COMBINING_KEYWORDS):
            return False
        # A branch's own value of a keyword would replace the union's value.
        if any(branch[keyword] != schema[keyword] for keyword in own_constraints if keyword in branch):
            return False
    return True


def _check_gemma4_members(schema: Schema, pointer: str) -> None:
    """Check what a schema says about an array's items and an object's properties."""
    prefix_items = schema.get("prefixItems")
    min_items = schema.get("minItems")
    if isinstance(prefix_items, list) and isinstance(min_items, int) and min_items > len(prefix_items):
        raise UnenforceableError("minItems", pointer, "this model's format writes no items beyond prefixItems")

    items = schema.get("items")
    if isinstance(items, list) or (items is False and prefix_items is None):
        raise UnenforceableError("items", pointer, _BEYOND_FORMAT)

    if schema.get("additionalProperties") is False:
        _check_required_are_listed(schema, pointer)

    for keyword in ("properties", "prefixItems", "allOf", "anyOf", "oneOf"):
        for child in children(schema, keyword, pointer):
            if child.schema is False:
                raise UnenforceableError("false", child.pointer, _BEYOND_FORMAT)


def _refuse_keywords(
    keywords: Collection[str], schema: Mapping[str, Any], pointer: str, reason: str = _BEYOND_FORMAT
) -> None:
    for keyword in schema:
        if keyword in keywords:
            raise UnenforceableError(keyword, pointer, reason)
