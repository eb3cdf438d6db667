"""Splits a schema into alternatives of one type each, for the grammars and parsers that do not go through JSON."""

from collections import deque
from collections.abc import Mapping
from typing import Any

# At most this many parts of one schema are expanded, because references can form a cycle.
_MAX_EXPANSIONS = 64


def split_alternatives(schema: Any, root: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Expand a schema's unions and lists of types. The parts that lie beyond the limit are returned as they are."""
    alternatives = []
    pending = deque([schema])
    for _ in range(_MAX_EXPANSIONS):
        if not pending:
            break
        part = follow_plain_ref(pending.popleft(), root)
        branches = part.get("anyOf") or part.get("oneOf")
        type_names = part.get("type")

        if isinstance(branches, list):
            pending.extend(branches)
        elif isinstance(type_names, list):
            pending.extend({**part, "type": type_name} for type_name in type_names)
        else:
            alternatives.append(part)

    alternatives.extend(part for part in pending if isinstance(part, Mapping))
    if not alternatives:
        return [{}]
    return alternatives


def follow_plain_ref(schema: Any, root: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the schema that a `$ref` names, or the schema itself if it has no `$ref`.

    Unlike `resolve_ref`, this knows neither escapes nor list indices. If the result is not a schema object, this
    returns the empty schema, which allows any value.
    """
    if isinstance(schema, Mapping) and isinstance(schema.get("$ref"), str):
        keys = schema["$ref"].split("/")[1:]
        schema = root
        for key in keys:
            if not isinstance(schema, Mapping):
                return {}
            schema = schema.get(key)

    if isinstance(schema, Mapping):
        return schema
    return {}
