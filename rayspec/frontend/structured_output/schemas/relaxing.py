"""Adapts a JSON schema to what llguidance can enforce."""

from collections.abc import Mapping
from typing import Any

from rayspec.frontend.structured_output.schemas.formats import ENFORCED_FORMATS, UUID_PATTERNS
from rayspec.frontend.structured_output.schemas.structure import NAMED_SCHEMA_KEYWORDS, SCHEMA_KEYWORDS

# One layout, that of json.dumps. Given free whitespace, a model can emit it for ever.
_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}
_NOT_ENFORCED = ("uniqueItems", "propertyNames")  # pydantic writes them for a set, and for a dict with typed keys


def enforceable(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Return the schema with our JSON layout, and without what no grammar can enforce. `oneOf` is read as `anyOf`."""
    return {"x-guidance": _OPTIONS, **_relaxed(schema)}


def _relaxed(schema: Any) -> Any:
    if isinstance(schema, list):
        return [*map(_relaxed, schema)]
    if not isinstance(schema, Mapping):
        return schema
    relaxed = {key: value for key, value in schema.items() if key not in _NOT_ENFORCED}
    for key, value in relaxed.items():
        if key in SCHEMA_KEYWORDS:
            relaxed[key] = _relaxed(value)
        elif key in NAMED_SCHEMA_KEYWORDS and isinstance(value, Mapping):
            relaxed[key] = {name: _relaxed(each) for name, each in value.items()}
    if isinstance(name := relaxed.get("format"), str) and name not in ENFORCED_FORMATS:
        del relaxed["format"]
        if name in UUID_PATTERNS:
            relaxed.setdefault("pattern", UUID_PATTERNS[name])
    return relaxed
