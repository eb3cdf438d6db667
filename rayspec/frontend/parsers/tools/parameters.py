"""Arguments that are written one by one between tags, with strings unquoted. Only the schema tells their types."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rayspec.frontend.messages.conversation import Tool
from rayspec.frontend.parsers.reader import Write, parse_json
from rayspec.frontend.structured_output.lark import Lark, literal
from rayspec.frontend.structured_output.schemas.strings import string_pattern
from rayspec.frontend.structured_output.schemas.structure import constants_of, properties_of

_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as templates print them
_KINDS = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}
_SHORT = 8  # characters, beyond which a value cannot be null or a boolean
_MAX_PARTS = 64  # of one parameter's schema


class Arguments:
    """Writes a call's arguments as one JSON object, while they are read. A string is passed on as it arrives."""

    def __init__(self, tool: Tool, write: Write) -> None:
        self._schema, self._write, self._count = tool.parameters or {}, write, 0
        self._types: set[str] = set()
        self._held: str | None = ""  # the value so far, unless it is known to be a string
        write("{")

    def begin(self, key: str) -> None:
        self._write(", " * bool(self._count) + literal(key) + ": ")
        self._types = _types(_properties(self._schema).get(key), self._schema)
        self._held, self._count = "", self._count + 1

    def add(self, text: str) -> None:
        if self._held is None:
            self._write(literal(text)[1:-1])
            return
        self._held += text
        is_long = len(self._held.strip()) > _SHORT
        if self._types == {"string"} or (is_long and self._types - {"null", "boolean"} == {"string"}):
            self._write(literal(self._held)[:-1])
            self._held = None

    def end(self) -> None:
        self._write('"' if self._held is None else json.dumps(self._typed(self._held), ensure_ascii=False))

    def close(self) -> None:
        self._write("}")

    def _typed(self, text: str) -> Any:
        try:
            value = parse_value(text)
        except ValueError:
            return text
        kind = _KINDS.get(type(value))
        fits = kind in self._types or (kind == "integer" and "number" in self._types)
        return value if fits or (kind and "string" not in self._types) else text


def parse_value(text: str) -> Any:
    """Parse JSON, or Python's True, False or None. Raises ValueError for any other text."""
    return parse_json(_PYTHON.get(text.strip(), text))


def spell_values(arguments: Any) -> Iterator[tuple[str, str]]:
    """Each argument's name and text. Arguments that were no JSON object are kept as one."""
    for key, value in (arguments if isinstance(arguments, Mapping) else {"arguments": arguments}).items():
        yield key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def parameters_rule(lark: Lark, tool: Tool, pair: Callable[[str, str], str], closing: str, gap: str) -> str:
    """The grammar of a tool's parameters, in its schema's order.

    `pair` writes the grammar of one, given those of its name and of its value with `gap` and `closing` after it.
    """
    root = tool.parameters or {"properties": {}}
    schema = resolved(root, root)
    if "properties" not in schema and schema.get("additionalProperties") is not False:
        return f"({pair('/[A-Za-z0-9_.-]+/', lark.text_and(closing, gap=gap))})*"
    logits_processors, required = [], schema.get("required")
    for key, value in _properties(root).items():
        values = " | ".join(_value_rule(lark, each, tool, closing, gap) for each in alternatives(value, root))
        optional = not isinstance(required, list) or key not in required
        logits_processors.append(f"({pair(literal(key), lark.rule(values))})" + "?" * optional)
    return " ".join(logits_processors)


def _value_rule(lark: Lark, schema: Mapping[str, Any], tool: Tool, closing: str, gap: str) -> str:
    if (choices := constants_of(schema)) is not None:
        texts = (text for _, text in spell_values(dict(enumerate(choices))))
        return lark.text_and(closing, " | ".join(map(literal, texts)), gap)
    if schema.get("type", "string") == "string":
        return lark.text_and(closing, string_pattern(schema, bool(tool.strict)), gap)
    root = tool.parameters or {}
    definitions: dict[str, Any] = {key: root[key] for key in ("$defs", "definitions") if key in root}
    value = lark.json({**definitions, **schema}, exact_formats=bool(tool.strict))
    return f"{value} {lark.tag(gap)} {lark.tag(closing)}"


def _properties(root: Mapping[str, Any]) -> Mapping[str, Any]:
    return properties_of(resolved(root, root))


def _types(schema: Any, root: Mapping[str, Any]) -> set[str]:
    """The JSON types that a schema allows. Empty if it does not say."""
    types = set()
    for each in alternatives(schema, root):
        types |= {_KINDS.get(type(value), "string") for value in constants_of(each) or ()}
        types |= {each["type"]} if isinstance(each.get("type"), str) else set()
    return types


def alternatives(schema: Any, root: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Split a schema into schemas of one type each."""
    found, left = [], [schema]
    for _ in range(_MAX_PARTS):
        if not left:
            break
        each = resolved(left.pop(0), root)
        if isinstance(options := each.get("anyOf") or each.get("oneOf"), list):
            left += options
        elif isinstance(kinds := each.get("type"), list):
            left += [{**each, "type": kind} for kind in kinds]
        else:
            found.append(each)
    return found + [each for each in left if isinstance(each, Mapping)] or [{}]


def resolved(schema: Any, root: Mapping[str, Any]) -> Mapping[str, Any]:
    """Follow a reference into the schema's own definitions."""
    if isinstance(schema, Mapping) and isinstance(reference := schema.get("$ref"), str):
        schema = root
        for key in reference.split("/")[1:]:
            schema = schema.get(key) if isinstance(schema, Mapping) else None
    return schema if isinstance(schema, Mapping) else {}
