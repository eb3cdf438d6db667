"""Adapts a JSON schema to what llguidance can enforce."""

from collections.abc import Mapping
from typing import Any

from rayspec.frontend.structured_output.schemas.formats import ENFORCED_FORMATS, UUID_PATTERNS
from rayspec.frontend.structured_output.schemas.structure import NAMED_SCHEMA_KEYWORDS, SCHEMA_KEYWORDS, Schema

# The JSON has one layout, that of json.dumps. A model that is allowed free whitespace can emit whitespace for ever.
_GUIDANCE_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": True,
}

# pydantic writes these keywords for a set, and for a dict with typed keys. No grammar can enforce them.
_DROPPED_KEYWORDS = ("uniqueItems", "propertyNames")


def enforceable(schema: Mapping[str, Any]) -> Schema:
    """Return the schema with our JSON layout, and without what no grammar can enforce. `oneOf` is read as `anyOf`."""
    return {"x-guidance": _GUIDANCE_OPTIONS, **_relax(schema)}


def _relax(schema: Any) -> Any:
    """Return a relaxed copy of a schema, or of a list of schemas."""
    if isinstance(schema, list):
        return list(map(_relax, schema))
    if not isinstance(schema, Mapping):
        return schema

    relaxed = {}
    for keyword, value in schema.items():
        if keyword in SCHEMA_KEYWORDS:
            relaxed[keyword] = _relax(value)
        elif keyword in NAMED_SCHEMA_KEYWORDS and isinstance(value, Mapping):
            relaxed[keyword] = {name: _relax(child) for name, child in value.items()}
        elif keyword not in _DROPPED_KEYWORDS:
            relaxed[keyword] = value

    format_name = relaxed.get("format")
    if isinstance(format_name, str) and format_name not in ENFORCED_FORMATS:
        del relaxed["format"]
        if format_name in UUID_PATTERNS:
            relaxed.setdefault("pattern", UUID_PATTERNS[format_name])
    return relaxed
