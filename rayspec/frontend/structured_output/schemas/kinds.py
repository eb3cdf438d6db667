"""The kinds of JSON value. They are JSON Schema's types, but a number is either an integer or a fraction.

So no value has two kinds, whereas 1 has both the types `integer` and `number`.
"""

from collections.abc import Mapping
from typing import Any

from rayspec.frontend.structured_output.schemas.structure import type_names_of

NUMBER_KINDS = frozenset(("integer", "fraction"))
ALL_KINDS = NUMBER_KINDS | {"null", "boolean", "string", "array", "object"}

_KIND_OF_PYTHON_TYPE = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    str: "string",
    list: "array",
    dict: "object",
}


def allowed_kinds(schema: Mapping[str, Any]) -> frozenset[str]:
    """Return the kinds of value that a schema's `type` allows."""
    if "type" not in schema:
        return ALL_KINDS
    type_names = type_names_of(schema)
    kinds = frozenset(kind for kind in ALL_KINDS if kind in type_names)
    if "number" in type_names:
        return kinds | NUMBER_KINDS
    return kinds


def kind_of(value: object) -> str:
    """Return the kind of a parsed JSON value. As in JSON Schema, 1.0 is an integer."""
    if isinstance(value, float):
        return "integer" if value.is_integer() else "fraction"
    return _KIND_OF_PYTHON_TYPE[type(value)]
