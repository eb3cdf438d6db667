"""The keywords of JSON Schema, and ways to walk the subschemas that the keywords hold.

A schema comes from a request, so any value can have the wrong type. The functions here pass over such values.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

Schema = dict[str, Any]

NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
STRING_KEYWORDS = ("minLength", "maxLength", "pattern", "format")
ARRAY_KEYWORDS = ("items", "prefixItems", "additionalItems", "minItems", "maxItems")
OBJECT_KEYWORDS = (
    "properties",
    "required",
    "additionalProperties",
    "patternProperties",
    "minProperties",
    "maxProperties",
)
COMBINING_KEYWORDS = ("$ref", "allOf", "anyOf", "oneOf", "const", "enum")

# llguidance supports none of these keywords.
UNSUPPORTED_KEYWORDS = (
    "not",
    "if",
    "then",
    "else",
    "contains",
    "minContains",
    "maxContains",
    "$dynamicRef",
    "$recursiveRef",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "unevaluatedItems",
    "unevaluatedProperties",
)

# Any other key of a schema is an annotation, except for uniqueItems and propertyNames, which `enforceable` drops.
CONSTRAINT_KEYWORDS = frozenset(
    (
        "type",
        *NUMBER_KEYWORDS,
        *STRING_KEYWORDS,
        *ARRAY_KEYWORDS,
        *OBJECT_KEYWORDS,
        *COMBINING_KEYWORDS,
        *UNSUPPORTED_KEYWORDS,
    )
)

# The value of each of these keywords is a schema or a list of schemas.
SCHEMA_KEYWORDS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
# The value of each of these keywords maps names to schemas.
NAMED_SCHEMA_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")

_MAX_POINTER_LENGTH = 200
_MAX_INDEX_DIGITS = 9


class Subschema(NamedTuple):
    """A part of a schema, and where that part lies."""

    pointer: str  # This JSON pointer, such as #/properties/name, is only for error messages, and may be shortened.
    schema: Any


class UnenforceableError(Exception):
    """A grammar cannot enforce one keyword of a schema."""

    def __init__(self, keyword: str, pointer: str, reason: str) -> None:
        super().__init__(f"{keyword} at {pointer} ({reason})")


def walk(root: Schema) -> Iterator[Subschema]:
    """Yield a schema and each schema object in it, once and depth first. The caller may change what is yielded."""
    pending = [Subschema("#", root)]
    seen_ids = set()
    while pending:
        subschema = pending.pop()
        pointer, schema = subschema
        if not isinstance(schema, dict) or id(schema) in seen_ids:
            continue
        seen_ids.add(id(schema))
        yield subschema

        if "$ref" in schema:
            pending.append(resolve_ref(schema, root))
        for keyword in reversed(schema):
            pending.extend(reversed(children(schema, keyword, pointer)))


def children(schema: Schema, keyword: str, pointer: str = "") -> list[Subschema]:
    """Return the schemas that one keyword holds. `pointer` says where `schema` itself lies."""
    if keyword not in schema:
        return []
    value = schema[keyword]

    if keyword in NAMED_SCHEMA_KEYWORDS and isinstance(value, Mapping):
        return [Subschema(_shorten(f"{pointer}/{keyword}/{name}"), child) for name, child in value.items()]
    if keyword not in SCHEMA_KEYWORDS:
        return []
    if isinstance(value, list):
        return [Subschema(_shorten(f"{pointer}/{keyword}/{index}"), child) for index, child in enumerate(value)]
    return [Subschema(_shorten(f"{pointer}/{keyword}"), value)]


def resolve_ref(schema: Schema, root: Schema) -> Subschema:
    """Follow a schema's `$ref`. The result's schema is None unless the reference is a JSON pointer into `root`."""
    reference = str(schema["$ref"])
    document, *segments = unquote(reference).split("/")

    target: Any = root if document == "#" else None
    for segment in segments:
        if isinstance(target, list) and _is_index_into(segment, target):
            target = target[int(segment)]
        elif isinstance(target, Mapping):
            key = segment.replace("~1", "/").replace("~0", "~")
            target = target.get(key)
        else:
            target = None
    return Subschema(_shorten(reference), target)


def constants_of(schema: Mapping[str, Any]) -> list[Any] | None:
    """Return the values that `const` or `enum` lists, or None if the schema has neither keyword."""
    if "const" in schema:
        return [schema["const"]]
    values = schema.get("enum")
    if isinstance(values, list):
        return values
    return None


def required_of(schema: Mapping[str, Any]) -> list[str]:
    """Return the names of a schema's required properties."""
    names = schema.get("required")
    if not isinstance(names, list):
        return []
    return [name for name in names if isinstance(name, str)]


def properties_of(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the schema of each property that a schema lists."""
    properties = schema.get("properties")
    if isinstance(properties, Mapping):
        return properties
    return {}


def type_names_of(schema: Mapping[str, Any]) -> list[Any]:
    """Return a schema's `type` as a list, whether the schema gives one name or several."""
    type_value = schema.get("type")
    if isinstance(type_value, list):
        return type_value
    return [type_value]


def _is_index_into(segment: str, items: list[Any]) -> bool:
    return segment.isdecimal() and len(segment) <= _MAX_INDEX_DIGITS and int(segment) < len(items)


def _shorten(pointer: str) -> str:
    if len(pointer) <= _MAX_POINTER_LENGTH:
        return pointer
    return "..." + pointer[-_MAX_POINTER_LENGTH:]
