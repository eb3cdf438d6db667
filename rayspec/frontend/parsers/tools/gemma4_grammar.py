"""The grammar of a tool's arguments in Gemma 4's notation, whose quote token llguidance's JSON cannot write."""

from collections.abc import Mapping
from typing import Any

from rayspec.frontend.messages.conversation import Tool
from rayspec.frontend.parsers.tools.gemma4_values import BARE_KEY, QUOTE, in_order, is_bare, spell_value
from rayspec.frontend.parsers.tools.parameters import resolved
from rayspec.frontend.structured_output.lark import Lark, literal
from rayspec.frontend.structured_output.schemas.strings import string_pattern
from rayspec.frontend.structured_output.schemas.structure import NUMBER_KEYWORDS, STRING_KEYWORDS, constants_of

Schema = Mapping[str, Any]

_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_MEMBERS = ("properties", "additionalProperties", "items", "prefixItems")
# These keywords of a union are copied into each of its branches.
SHARED_BY_BRANCHES = ("type", *NUMBER_KEYWORDS, *STRING_KEYWORDS, "required", "minItems", "maxItems")


class ArgumentsGrammar:
    """Compiles a tool's schema. It leaves out what it cannot enforce, which `check_gemma4_arguments` lists."""

    def __init__(self, lark: Lark, tool: Tool) -> None:
        self._lark, self._tool = lark, tool
        self._root = tool.parameters or {"properties": {}}
        self._rules: dict[str | None, str] = {}  # by reference; None is that of any value
        self._undefined: list[str | None] = []

    def rule(self) -> str:
        schema = resolved(self._root, self._root)
        start = self._object(schema)
        while self._undefined:  # a loop, since references can form a cycle or a long chain
            reference = self._undefined.pop()
            body = self._typed({}) if reference is None else self._value(resolved({"$ref": reference}, self._root))
            self._lark.define(self._rules[reference], body)
        return start

    def _value(self, schema: Any) -> str:
        if not isinstance(schema, Mapping) or not schema:
            return self._referred(None)
        if isinstance(parts := schema.get("allOf"), list) and len(parts) == 1:
            return self._value(parts[0])
        if isinstance(reference := schema.get("$ref"), str):
            return self._referred(reference)
        if choices := constants_of(schema):
            return self._lark.rule(" | ".join(map(self._constant, choices)))
        options = schema.get("anyOf") or schema.get("oneOf")
        if isinstance(options, list) and schema.keys().isdisjoint(_MEMBERS):
            shared = {key: schema[key] for key in SHARED_BY_BRANCHES if key in schema}
            merged = (shared | dict(each) if isinstance(each, Mapping) else shared for each in options)
            return self._lark.rule(" | ".join(map(self._value, merged)))
        return self._typed(schema)

    def _typed(self, schema: Schema) -> str:
        lark, given = self._lark, schema.get("type")
        kinds = [kind for kind in _TYPES if kind in (given if isinstance(given, list) else [given])]
        if not kinds:
            kinds = ["object"] if "properties" in schema else [kind for kind in _TYPES if kind != "integer"]
        bounds = {key: schema[key] for key in NUMBER_KEYWORDS if key in schema}
        own = {"object": self._object, "array": self._array, "string": self._string}
        logits_processors = (own[kind](schema) if kind in own else lark.json({"type": kind} | bounds) for kind in kinds)
        return lark.rule(" | ".join(logits_processors))

    def _object(self, schema: Schema) -> str:
        listed, required, others = (schema.get(key) for key in ("properties", "required", "additionalProperties"))
        needed = {key for key in required if isinstance(key, str)} if isinstance(required, list) else set()
        if not (isinstance(listed, Mapping) or needed or others is False):
            pair = self._lark.rule(f"/{BARE_KEY}:/ {self._value(others)}")
            return f'"{{" ({pair} ("," {pair})*)? "}}"'
        values = {key: self._value(each) for key, each in listed.items()} if isinstance(listed, Mapping) else {}
        if unlisted := needed - values.keys():
            values |= dict.fromkeys(unlisted, self._value(others))
        # From the last key back: `first` matches the keys from here on, and `later` the same after an earlier key.
        first = later = ""
        for key in reversed(in_order(values)):
            pair = f"{literal(key + ':') if is_bare(key) else self._constant(key) + literal(':')} {values[key]}"
            first = self._lark.rule(f"{pair} {later}" + ("" if key in needed else f" | {first}"))
            later = self._lark.rule(f'("," {pair}){"" if key in needed else "?"} {later}')
        return f'"{{" {first} "}}"'

    def _array(self, schema: Schema) -> str:
        least, most = schema.get("minItems"), schema.get("maxItems")
        least, most = least if isinstance(least, int) else 0, most if isinstance(most, int) else None
        fixed = schema.get("prefixItems")
        if isinstance(fixed, list) and least <= len(fixed):  # A tuple is written whole, and no further.
            return '"[" ' + ' "," '.join(map(self._value, fixed[:most])) + ' "]"'
        if most == 0:
            return '"[" "]"'
        item = self._value(schema.get("items"))
        more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}'
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _string(self, schema: Schema) -> str:
        text = string_pattern(schema, bool(self._tool.strict))
        return f"{self._lark.tag(QUOTE)} {self._lark.text_and(QUOTE, text)}"

    def _constant(self, value: Any) -> str:
        quote = f" {self._lark.tag(QUOTE)} "
        return quote.join(literal(part) if part else "" for part in spell_value(value).split(QUOTE))

    def _referred(self, reference: str | None) -> str:
        if reference not in self._rules:
            self._rules[reference] = self._lark.declare()
            self._undefined.append(reference)
        return self._rules[reference]
