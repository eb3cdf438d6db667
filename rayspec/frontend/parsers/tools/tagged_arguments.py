"""Arguments that are written one by one between tags, as GLM and Qwen3-Coder write them.

A string is written bare, without quotes, so only the tool's schema tells the string "12" from the number 12.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any

from rayspec.frontend.messages.conversation import Tool
from rayspec.frontend.parsers.reader import Parsing, Reader, Writer, parse_json
from rayspec.frontend.structured_output.lark import LarkBuilder, quote
from rayspec.frontend.structured_output.schemas.alternatives import follow_plain_ref, split_alternatives
from rayspec.frontend.structured_output.schemas.strings import string_lexeme
from rayspec.frontend.structured_output.schemas.structure import constants_of, properties_of, required_of

# Chat templates print these values as Python does, and models copy that.
_JSON_OF_PYTHON_LITERAL = {"True": "true", "False": "false", "None": "null"}

_SCHEMA_TYPE_OF_PYTHON_TYPE = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
    type(None): "null",
}

# A value with more characters than this cannot be null or a boolean.
_MAX_LITERAL_LENGTH = 8

_ANY_KEY = "/[A-Za-z0-9_.-]+/"


class ArgumentsWriter:
    """Writes a call's arguments as one JSON object, while they are read.

    A value that must be a string is passed on as it arrives. Any other value is buffered until it ends.
    """

    def __init__(self, tool: Tool, write: Writer) -> None:
        self._root = tool.parameters or {}
        self._write = write
        self._has_values = False

        # These fields describe the value that is being read.
        self._allowed_types: set[str] = set()
        self._buffered_text = ""
        self._is_streaming_string = False

        write("{")

    def begin_value(self, key: str) -> None:
        separator = ", " if self._has_values else ""
        self._write(f"{separator}{quote(key)}: ")
        self._has_values = True

        properties = properties_of(follow_plain_ref(self._root, self._root))
        self._allowed_types = _allowed_types(properties.get(key), self._root)
        self._buffered_text = ""
        self._is_streaming_string = False

    def add_text(self, text: str) -> None:
        if self._is_streaming_string:
            self._write(escape_string(text))
            return

        self._buffered_text += text
        if self._must_be_string():
            self._write('"' + escape_string(self._buffered_text))
            self._is_streaming_string = True

    def end_value(self) -> None:
        if self._is_streaming_string:
            self._write('"')
        else:
            self._write(json.dumps(self._convert(self._buffered_text), ensure_ascii=False))

    def close(self) -> None:
        self._write("}")

    def _must_be_string(self) -> bool:
        """Return whether the value is a string, whatever text may still follow."""
        possible_types = self._allowed_types
        if len(self._buffered_text.strip()) > _MAX_LITERAL_LENGTH:
            possible_types = possible_types - {"null", "boolean"}
        return possible_types == {"string"}

    def _convert(self, text: str) -> Any:
        """Return the value that a whole text stands for. The text stays a string where that suits the schema better."""
        try:
            value = parse_bare_value(text)
        except ValueError:
            return text

        value_type = _SCHEMA_TYPE_OF_PYTHON_TYPE[type(value)]
        if value_type == "string":
            # Strings are bare in this format, so the quotes are part of the string.
            return text

        is_allowed = value_type in self._allowed_types or (value_type == "integer" and "number" in self._allowed_types)
        if is_allowed or "string" not in self._allowed_types:
            return value
        return text


def read_key(reader: Reader, end_tag: str) -> Parsing[str]:
    """Read an argument's name, and the tag that ends the name."""
    pieces: list[str] = []
    yield from reader.read_until([end_tag], pieces.append)
    return "".join(pieces).strip()


def escape_string(text: str) -> str:
    """Return a text as it stands between the quotes of a JSON string."""
    return quote(text)[1:-1]


def parse_bare_value(text: str) -> Any:
    """Parse JSON, or Python's True, False or None. Raises ValueError for any other text."""
    return parse_json(_JSON_OF_PYTHON_LITERAL.get(text.strip(), text))


def render_arguments(arguments: Any) -> dict[str, str]:
    """Return the text of each argument. Arguments that are not a JSON object become one argument, named `arguments`."""
    if not isinstance(arguments, Mapping):
        arguments = {"arguments": arguments}
    return {key: _render_bare_value(value) for key, value in arguments.items()}


def tagged_arguments_grammar(
    lark: LarkBuilder, tool: Tool, argument_grammar: Callable[[str, str], str], end_tag: str, gap: str
) -> str:
    """Return the grammar of a tool's arguments, in the order of its schema.

    `argument_grammar` returns the grammar of one argument, given the grammars of the name and of the value.
    The grammar of the value includes the `gap` and the `end_tag` that follow the value.
    """
    root = tool.parameters or {"properties": {}}
    schema = follow_plain_ref(root, root)

    has_free_names = "properties" not in schema and schema.get("additionalProperties") is not False
    if has_free_names:
        any_value = lark.text_then_tag(end_tag, gap=gap)
        return f"({argument_grammar(_ANY_KEY, any_value)})*"

    required_keys = set(required_of(schema))
    grammars = []
    for key, property_schema in properties_of(schema).items():
        alternatives = split_alternatives(property_schema, root)
        value = lark.one_of([_value_grammar(lark, tool, alternative, end_tag, gap) for alternative in alternatives])

        grammar = f"({argument_grammar(quote(key), value)})"
        if key not in required_keys:
            grammar += "?"
        grammars.append(grammar)
    return " ".join(grammars)


def _value_grammar(lark: LarkBuilder, tool: Tool, schema: Mapping[str, Any], end_tag: str, gap: str) -> str:
    """Return the grammar of a value that has one type, followed by `gap` and `end_tag`."""
    is_strict = bool(tool.strict)

    constants = constants_of(schema)
    if constants is not None:
        choices = " | ".join(quote(_render_bare_value(constant)) for constant in constants)
        return lark.text_then_tag(end_tag, text=choices, gap=gap)

    if schema.get("type", "string") == "string":
        return lark.text_then_tag(end_tag, text=string_lexeme(schema, is_strict), gap=gap)

    # Any other value is JSON. Its schema is compiled alone, so it needs a copy of the root's definitions.
    root = tool.parameters or {}
    definitions: dict[str, Any] = {key: root[key] for key in ("$defs", "definitions") if key in root}
    value = lark.json({**definitions, **schema}, exact_formats=is_strict)
    return f"{value} {lark.tag(gap)} {lark.tag(end_tag)}"


def _render_bare_value(value: object) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False)


def _allowed_types(schema: Any, root: Mapping[str, Any]) -> set[str]:
    """Return the JSON Schema types that a schema allows. The set is empty if the schema does not say."""
    types = set()
    for alternative in split_alternatives(schema, root):
        for constant in constants_of(alternative) or ():
            types.add(_SCHEMA_TYPE_OF_PYTHON_TYPE.get(type(constant), "string"))
        if isinstance(alternative.get("type"), str):
            types.add(alternative["type"])
    return types
