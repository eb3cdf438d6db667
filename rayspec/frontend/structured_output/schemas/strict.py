"""Makes sure that the JSON grammar of a strict schema enforces every keyword."""

import copy
from typing import Any

from rayspec.frontend.cancellation import stop_if_cancelled
from rayspec.frontend.structured_output.schemas.formats import ENFORCED_FORMATS, UUID_PATTERNS
from rayspec.frontend.structured_output.schemas.overlap import ProofBudget, Prover, kinds_of
from rayspec.frontend.structured_output.schemas.structure import (
    NUMBER_KEYWORDS,
    UNSUPPORTED_KEYWORDS,
    Schema,
    UnenforceableError,
    children,
    constants_of,
    properties_of,
    required_of,
    subschemas,
    target_of,
)

_UNSUPPORTED = "no grammar can follow this keyword"
_LARGEST_INTEGER = 2**63 - 1  # llguidance writes none that is larger.


def strict_schema(root: Schema, budget: ProofBudget) -> Schema:
    """Return a copy of a schema whose grammar allows only valid values, or raise UnenforceableError.

    The copy requires the property that a `discriminator` names, where only that keeps a oneOf's branches apart.
    """
    root = copy.deepcopy(root)
    options = root.get("x-guidance")
    if isinstance(options, dict) and options.get("lenient"):
        raise UnenforceableError("x-guidance", "#", "lenient lets the grammar ignore keywords")
    prover = Prover(root, budget)
    missing_tags = []
    for place, schema in subschemas(root):
        stop_if_cancelled()
        for keyword in schema:
            if reason := _why_unenforced(keyword, schema, str(root.get("$schema"))):
                raise UnenforceableError(keyword, place, reason)
        if isinstance(schema.get("oneOf"), list):
            missing_tags += _tags_to_require(schema, place, root, prover)
    # The proofs are about the schema as it was given, so it changes only now.
    for branch, tag in missing_tags:
        if tag not in required_of(branch):
            branch["required"] = [*required_of(branch), tag]
    return root


def _why_unenforced(keyword: str, schema: Schema, draft: str) -> str:
    """Return why llguidance would refuse or ignore a keyword, or "" if it enforces it."""
    value = schema[keyword]
    if keyword in UNSUPPORTED_KEYWORDS:
        return _UNSUPPORTED
    if keyword == "uniqueItems" and value and schema.get("maxItems") not in (0, 1):
        return _UNSUPPORTED
    if keyword == "propertyNames" and value not in (True, {}, {"type": "string"}):
        return "list the names under properties or patternProperties instead"
    if keyword == "format" and "string" in kinds_of(schema) and value not in (*ENFORCED_FORMATS, *UUID_PATTERNS):
        return f"{value!r:.40} is none of {', '.join(ENFORCED_FORMATS)}"
    if keyword == "minProperties" and _can_repeat_a_name(schema):
        return "a name that the schema does not list could be written twice"
    if keyword == "prefixItems" and ("additionalItems" in schema or "draft-0" in draft or "2019-09" in draft):
        return "$schema or additionalItems belongs to a draft that lacks it"
    if keyword == "const" and "draft-04" in draft:
        return "$schema names a draft that lacks it"
    if keyword in ("const", "enum") and any(map(_is_rounded, constants_of(schema) or ())):
        return "it has an integer that is too large to be matched exactly"
    if keyword in NUMBER_KEYWORDS and _is_rounded(value) and abs(value) < _LARGEST_INTEGER:
        return "it is too large to be matched exactly"
    return ""


def _can_repeat_a_name(schema: Schema) -> bool:
    """Whether minProperties can count two properties of free names, which a grammar cannot keep distinct."""
    has_free_names = schema.get("additionalProperties") is not False or "patternProperties" in schema
    least = schema["minProperties"]
    return has_free_names and isinstance(least, int) and least > len(set(required_of(schema))) + 1


def _is_rounded(value: Any) -> bool:
    """Whether a value is an integer that changes when llguidance reads it as a float."""
    return isinstance(value, int) and (abs(value) > _LARGEST_INTEGER or float(value) != value)


def _tags_to_require(schema: Schema, place: str, root: Schema, prover: Prover) -> list[tuple[Schema, str]]:
    """Return each branch that must require a property, and its name, for a oneOf to be read as anyOf."""
    siblings = {keyword: value for keyword, value in schema.items() if keyword != "oneOf"}
    if prover.exclude_each_other(schema["oneOf"], [siblings]):
        return []
    # pydantic leaves a tag that has a default out of `required`, and yet refuses a value without it.
    match schema.get("discriminator"):
        case {"propertyName": str(tag)} if prover.exclude_each_other(schema["oneOf"], [siblings, {"required": [tag]}]):
            if branches := _branches_with(tag, schema, root):
                return [(branch, tag) for branch in branches]
    if prover.is_exhausted:
        raise UnenforceableError("oneOf", place, "comparing its branches takes too long; use anyOf")
    reason = "a value might match two of its branches; use anyOf, or give each a required property with its own const"
    raise UnenforceableError("oneOf", place, reason)


def _branches_with(tag: str, union: Schema, root: Schema) -> list[Schema]:
    """Return the objects that a union leads to, through any further unions. Empty unless they all list the tag."""
    found = []
    left = list(union["oneOf"])
    seen = set()
    while left:
        schema = left.pop()
        if not isinstance(schema, dict):
            return []
        if id(schema) in seen:
            continue
        seen.add(id(schema))
        if tag in properties_of(schema):
            found.append(schema)
        elif "$ref" in schema:
            left.append(target_of(schema, root)[1])
        elif branches := children(schema, "oneOf", "") or children(schema, "anyOf", ""):
            left += [branch for _, branch in branches]
        else:
            return []
    return found
