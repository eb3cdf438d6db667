"""Makes sure that the JSON grammar of a strict schema enforces every keyword."""

import copy
from dataclasses import dataclass

from rayspec.frontend.cancellation import stop_if_cancelled
from rayspec.frontend.structured_output.schemas.formats import ENFORCED_FORMATS, UUID_PATTERNS
from rayspec.frontend.structured_output.schemas.kinds import allowed_kinds
from rayspec.frontend.structured_output.schemas.overlap import ProofBudget, Prover
from rayspec.frontend.structured_output.schemas.structure import (
    NUMBER_KEYWORDS,
    UNSUPPORTED_KEYWORDS,
    Schema,
    UnenforceableError,
    children,
    constants_of,
    properties_of,
    required_of,
    resolve_ref,
    walk,
)

_UNSUPPORTED = "no grammar can follow this keyword"
_MAX_INTEGER = 2**63 - 1  # llguidance writes no integer that is larger.


@dataclass(slots=True, frozen=True)
class _MissingDiscriminator:
    """A property that a branch of a oneOf must require, so that the branch excludes the other branches."""

    branch: Schema
    property_name: str


def strict_schema(root: Schema, budget: ProofBudget) -> Schema:
    """Return a copy of a schema whose grammar allows only valid values, or raise UnenforceableError.

    The copy requires the property that a `discriminator` names, where only that keeps a oneOf's branches apart.
    """
    root = copy.deepcopy(root)
    guidance_options = root.get("x-guidance")
    if isinstance(guidance_options, dict) and guidance_options.get("lenient"):
        raise UnenforceableError("x-guidance", "#", "lenient lets the grammar ignore keywords")

    dialect = str(root.get("$schema"))
    prover = Prover(root, budget)
    missing_discriminators = []
    for pointer, schema in walk(root):
        stop_if_cancelled()
        for keyword in schema:
            reason = _why_not_enforced(keyword, schema, dialect)
            if reason:
                raise UnenforceableError(keyword, pointer, reason)
        if isinstance(schema.get("oneOf"), list):
            missing_discriminators += _check_one_of(schema, pointer, root, prover)

    # The proofs are about the schema as it was given, so the schema changes only after the last proof.
    for missing in missing_discriminators:
        required = required_of(missing.branch)
        if missing.property_name not in required:
            missing.branch["required"] = [*required, missing.property_name]
    return root


def _why_not_enforced(keyword: str, schema: Schema, dialect: str) -> str | None:
    """Return why llguidance would refuse or ignore a keyword, or None if llguidance enforces the keyword.

    `dialect` is the root's `$schema`, which names a draft of JSON Schema.
    """
    value = schema[keyword]
    if keyword in UNSUPPORTED_KEYWORDS:
        return _UNSUPPORTED
    if keyword == "uniqueItems" and value and schema.get("maxItems") not in (0, 1):
        return _UNSUPPORTED
    if keyword == "propertyNames" and value not in (True, {}, {"type": "string"}):
        return "list the names under properties or patternProperties instead"
    if keyword == "format" and "string" in allowed_kinds(schema) and value not in (*ENFORCED_FORMATS, *UUID_PATTERNS):
        return f"{value!r:.40} is none of {', '.join(ENFORCED_FORMATS)}"
    if keyword == "minProperties" and _can_repeat_a_name(schema):
        return "a name that the schema does not list could be written twice"

    if keyword == "prefixItems" and ("additionalItems" in schema or "draft-0" in dialect or "2019-09" in dialect):
        return "$schema or additionalItems belongs to a draft that lacks it"
    if keyword == "const" and "draft-04" in dialect:
        return "$schema names a draft that lacks it"

    if keyword in ("const", "enum") and any(map(_is_inexact_integer, constants_of(schema) or ())):
        return "it has an integer that is too large to be matched exactly"
    if keyword in NUMBER_KEYWORDS and _is_inexact_integer(value) and abs(value) < _MAX_INTEGER:
        return "it is too large to be matched exactly"
    return None


def _can_repeat_a_name(schema: Schema) -> bool:
    """Return whether minProperties can count two properties with free names, which a grammar cannot keep distinct."""
    has_free_names = schema.get("additionalProperties") is not False or "patternProperties" in schema
    min_properties = schema["minProperties"]
    if not has_free_names or not isinstance(min_properties, int):
        return False
    num_free_properties = min_properties - len(set(required_of(schema)))
    return num_free_properties >= 2


def _is_inexact_integer(value: object) -> bool:
    """Return whether a value is an integer that changes when llguidance reads it as a float."""
    if not isinstance(value, int):
        return False
    return abs(value) > _MAX_INTEGER or float(value) != value


def _check_one_of(schema: Schema, pointer: str, root: Schema, prover: Prover) -> list[_MissingDiscriminator]:
    """Check that a oneOf means the same as anyOf, which is how the grammar reads it.

    Returns the properties that the branches must require for that to be true.
    """
    branches = schema["oneOf"]
    other_keywords = {keyword: value for keyword, value in schema.items() if keyword != "oneOf"}
    if prover.exclude_each_other(branches, context=[other_keywords]):
        return []

    # pydantic leaves a discriminator that has a default out of `required`, and yet refuses a value without it.
    name = _discriminator_name(schema)
    if name is not None and prover.exclude_each_other(branches, context=[other_keywords, {"required": [name]}]):
        objects = _objects_with_property(branches, name, root)
        if objects:
            return [_MissingDiscriminator(branch, name) for branch in objects]

    if prover.is_exhausted:
        raise UnenforceableError("oneOf", pointer, "comparing its branches takes too long; use anyOf")
    reason = "a value might match two of its branches; use anyOf, or give each a required property with its own const"
    raise UnenforceableError("oneOf", pointer, reason)


def _discriminator_name(schema: Schema) -> str | None:
    match schema.get("discriminator"):
        case {"propertyName": str(name)}:
            return name
    return None


def _objects_with_property(branches: list[object], name: str, root: Schema) -> list[Schema]:
    """Return the object schemas that a union's branches lead to, through references and further unions.

    The result is empty unless all of those schemas list the property.
    """
    objects = []
    pending = list(branches)
    seen_ids = set()
    while pending:
        schema = pending.pop()
        if not isinstance(schema, dict):
            return []
        if id(schema) in seen_ids:
            continue
        seen_ids.add(id(schema))

        if name in properties_of(schema):
            objects.append(schema)
        elif "$ref" in schema:
            pending.append(resolve_ref(schema, root).schema)
        else:
            inner_branches = children(schema, "oneOf") or children(schema, "anyOf")
            if not inner_branches:
                return []
            pending.extend(branch.schema for branch in inner_branches)
    return objects
