"""The keywords of JSON Schema, and the subschemas that they hold."""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
STRING_KEYWORDS = ("minLength", "maxLength", "pattern", "format")
ARRAY_KEYWORDS = ("items", "prefixItems", "additionalItems", "minItems", "maxItems")
OBJECT_KEYWORDS = (
    *("properties", "required", "additionalProperties"),
    *("patternProperties", "minProperties", "maxProperties"),
)
COMBINING_KEYWORDS = ("$ref", "allOf", "anyOf", "oneOf", "const", "enum")
# llguidance has none of these.
UNSUPPORTED_KEYWORDS = (
    *("not", "if", "then", "else", "contains", "minContains", "maxContains", "$dynamicRef", "$recursiveRef"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
)
# Any other key is an annotation, except for uniqueItems and propertyNames, which `enforceable` drops.
CONSTRAINTS = frozenset(
    ("type", *NUMBER_KEYWORDS, *STRING_KEYWORDS, *ARRAY_KEYWORDS, *OBJECT_KEYWORDS, *COMBINING_KEYWORDS)
).union(UNSUPPORTED_KEYWORDS)

# The value of each of these is a schema or a list of schemas.
SCHEMA_KEYWORDS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
# The value of each of these maps names to schemas.
NAMED_SCHEMA_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")

_PLACE_CHARACTERS = 200


class UnenforceableError(Exception):
    """A grammar cannot enforce one keyword of a schema."""

    def __init__(self, keyword: str, place: str, reason: str) -> None:
        super().__init__(f"{keyword} at {place} ({reason})")


def subschemas(root: Schema) -> Iterator[tuple[str, Schema]]:
    """Yield a schema and each schema in it, once, after its place. The caller may change the one that it is given."""
    left: list[tuple[str, Any]] = [("#", root)]
    seen = set()
    while left:
        place, schema = left.pop()
        if not isinstance(schema, dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        yield place, schema
        if "$ref" in schema:
            left.append(target_of(schema, root))
        for keyword in reversed(schema):
            left += reversed(children(schema, keyword, place))


def children(schema: Schema, keyword: str, place: str) -> list[tuple[str, Any]]:
    """Return the schemas that a keyword holds, each after its place."""
    value = schema.get(keyword)
    if keyword in NAMED_SCHEMA_KEYWORDS and isinstance(value, Mapping):
        return [(_shortened(f"{place}/{keyword}/{name}"), child) for name, child in value.items()]
    if keyword not in SCHEMA_KEYWORDS or keyword not in schema:
        return []
    if isinstance(value, list):
        return [(_shortened(f"{place}/{keyword}/{index}"), child) for index, child in enumerate(value)]
    return [(_shortened(f"{place}/{keyword}"), value)]


def target_of(schema: Schema, root: Schema) -> tuple[str, Any]:
    """Return the place that a `$ref` names, and the schema there. That is None unless a JSON pointer leads to one."""
    reference = str(schema["$ref"])
    start, *steps = unquote(reference).split("/")
    target: Any = root if start == "#" else None
    for step in steps:
        if isinstance(target, list) and step.isdecimal() and len(step) < 10 and int(step) < len(target):
            target = target[int(step)]
        elif isinstance(target, Mapping):
            target = target.get(step.replace("~1", "/").replace("~0", "~"))
        else:
            target = None
    return _shortened(reference), target


def constants_of(schema: Mapping[str, Any]) -> list[Any] | None:
    """Return the values that `const` or `enum` lists, or None if the schema has neither."""
    if "const" in schema:
        return [schema["const"]]
    values = schema.get("enum")
    return values if isinstance(values, list) else None


def required_of(schema: Mapping[str, Any]) -> list[str]:
    names = schema.get("required")
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def properties_of(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    properties = schema.get("properties")
    return properties if isinstance(properties, Mapping) else {}


def _shortened(place: str) -> str:
    return place if len(place) <= _PLACE_CHARACTERS else "..." + place[-_PLACE_CHARACTERS:]
