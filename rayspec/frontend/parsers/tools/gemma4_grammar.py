"""The grammar of a tool's arguments in Gemma 4's notation, whose quote token llguidance's JSON cannot write."""

from collections.abc import Mapping
from typing import Any

from rayspec.frontend.messages.conversation import Tool
from rayspec.frontend.parsers.tools.gemma4_values import (
    BARE_KEY_PATTERN,
    QUOTE_TAG,
    is_bare_key,
    render_value,
    sorted_keys,
)
from rayspec.frontend.structured_output.lark import LarkBuilder, quote
from rayspec.frontend.structured_output.schemas.alternatives import follow_plain_ref
from rayspec.frontend.structured_output.schemas.strings import string_lexeme
from rayspec.frontend.structured_output.schemas.structure import (
    NUMBER_KEYWORDS,
    STRING_KEYWORDS,
    constants_of,
    properties_of,
    required_of,
    type_names_of,
)

_TYPE_NAMES = ("object", "array", "string", "number", "integer", "boolean", "null")

# A union that has one of these keywords is compiled from its own keywords, and its branches are ignored.
_MEMBER_KEYWORDS = ("properties", "additionalProperties", "items", "prefixItems")

# Any other union passes these keywords on to each of its branches.
KEYWORDS_COPIED_TO_BRANCHES = ("type", *NUMBER_KEYWORDS, *STRING_KEYWORDS, "required", "minItems", "maxItems")


class ArgumentsGrammar:
    """Compiles a tool's schema. It leaves out the keywords that it cannot enforce, which a strict tool may not have.

    `check_gemma4_arguments` lists those keywords.
    """

    def __init__(self, lark: LarkBuilder, tool: Tool) -> None:
        self._lark = lark
        self._is_strict = bool(tool.strict)
        self._root = tool.parameters or {"properties": {}}
        # Each `$ref` has a rule, which can refer to itself. So does "any value", whose reference is None.
        self._rule_of_reference: dict[str | None, str] = {}
        self._undefined_references: list[str | None] = []

    def build(self) -> str:
        """Add the rules to the builder, and return the expression for the arguments."""
        arguments = self._object(follow_plain_ref(self._root, self._root))

        # References are defined in a loop and not by recursion, because they can form a cycle or a long chain.
        while self._undefined_references:
            reference = self._undefined_references.pop()
            if reference is None:
                body = self._typed_value({})
            else:
                body = self._value(follow_plain_ref({"$ref": reference}, self._root))
            self._lark.define(self._rule_of_reference[reference], body)
        return arguments

    def _value(self, schema: Any) -> str:
        if not isinstance(schema, Mapping) or not schema:
            return self._reference(None)

        all_of = schema.get("allOf")
        if isinstance(all_of, list) and len(all_of) == 1:
            return self._value(all_of[0])

        reference = schema.get("$ref")
        if isinstance(reference, str):
            return self._reference(reference)

        constants = constants_of(schema)
        if constants:
            return self._lark.one_of([self._constant(constant) for constant in constants])

        branches = schema.get("anyOf") or schema.get("oneOf")
        if isinstance(branches, list) and schema.keys().isdisjoint(_MEMBER_KEYWORDS):
            return self._union(schema, branches)
        return self._typed_value(schema)

    def _union(self, schema: Mapping[str, Any], branches: list[Any]) -> str:
        inherited = {keyword: schema[keyword] for keyword in KEYWORDS_COPIED_TO_BRANCHES if keyword in schema}
        alternatives = []
        for branch in branches:
            merged = dict(inherited)
            if isinstance(branch, Mapping):
                merged.update(branch)
            alternatives.append(self._value(merged))
        return self._lark.one_of(alternatives)

    def _typed_value(self, schema: Mapping[str, Any]) -> str:
        """Match a value of any type that the schema allows."""
        alternatives = []
        for type_name in _type_names(schema):
            if type_name == "object":
                alternatives.append(self._object(schema))
            elif type_name == "array":
                alternatives.append(self._array(schema))
            elif type_name == "string":
                alternatives.append(self._string(schema))
            else:
                # Numbers, booleans and null are written as in JSON.
                bounds = {keyword: schema[keyword] for keyword in NUMBER_KEYWORDS if keyword in schema}
                alternatives.append(self._lark.json({"type": type_name, **bounds}))
        return self._lark.one_of(alternatives)

    def _object(self, schema: Mapping[str, Any]) -> str:
        required_keys = set(required_of(schema))
        additional_properties = schema.get("additionalProperties")

        lists_keys = isinstance(schema.get("properties"), Mapping) or required_keys or additional_properties is False
        if not lists_keys:
            member = self._lark.rule(f"/{BARE_KEY_PATTERN}:/ {self._value(additional_properties)}")
            return f'"{{" ({member} ("," {member})*)? "}}"'

        value_of_key = {key: self._value(value_schema) for key, value_schema in properties_of(schema).items()}
        unlisted_keys = required_keys - value_of_key.keys()
        if unlisted_keys:
            value_of_key |= dict.fromkeys(unlisted_keys, self._value(additional_properties))
        return f'"{{" {self._members(value_of_key, required_keys)} "}}"'

    def _members(self, value_of_key: dict[str, str], required_keys: set[str]) -> str:
        """Match an object's members in their order, with a comma between any two members that are present.

        The rules are built from the last key back to the first. Two rules match the members from the current key on:
        `without_comma` applies if no member has been written yet, and `with_comma` applies after an earlier member.
        """
        without_comma = ""
        with_comma = ""
        for key in reversed(sorted_keys(value_of_key)):
            member = f"{self._key(key)} {value_of_key[key]}"
            if key in required_keys:
                without_comma = self._lark.rule(f"{member} {with_comma}")
                with_comma = self._lark.rule(f'("," {member}) {with_comma}')
            else:
                without_comma = self._lark.rule(f"{member} {with_comma} | {without_comma}")
                with_comma = self._lark.rule(f'("," {member})? {with_comma}')
        return without_comma

    def _key(self, key: str) -> str:
        """Match a key and its colon."""
        if is_bare_key(key):
            return quote(key + ":")
        return self._constant(key) + quote(":")

    def _array(self, schema: Mapping[str, Any]) -> str:
        min_items = schema.get("minItems")
        if not isinstance(min_items, int):
            min_items = 0
        max_items = schema.get("maxItems")
        if not isinstance(max_items, int):
            max_items = None

        prefix_items = schema.get("prefixItems")
        if isinstance(prefix_items, list) and min_items <= len(prefix_items):
            # A tuple is written whole, and no items follow it.
            items = ' "," '.join(map(self._value, prefix_items[:max_items]))
            return f'"[" {items} "]"'
        if max_items == 0:
            return '"[" "]"'

        item = self._value(schema.get("items"))
        further_items = ""
        if max_items != 1:
            min_further = max(min_items - 1, 0)
            max_further = "" if max_items is None else max_items - 1
            further_items = f'("," {item}){{{min_further},{max_further}}}'

        items = f"({item} {further_items})"
        if not min_items:
            items += "?"
        return f'"[" {items} "]"'

    def _string(self, schema: Mapping[str, Any]) -> str:
        text = string_lexeme(schema, self._is_strict)
        return f"{self._lark.tag(QUOTE_TAG)} {self._lark.text_then_tag(QUOTE_TAG, text)}"

    def _constant(self, value: Any) -> str:
        """Match exactly this value. The quote tags in the value's text may be special tokens."""
        pieces = render_value(value).split(QUOTE_TAG)
        literals = [quote(piece) if piece else "" for piece in pieces]
        return f" {self._lark.tag(QUOTE_TAG)} ".join(literals)

    def _reference(self, reference: str | None) -> str:
        """Return the name of a reference's rule. `build` defines the rule later."""
        if reference not in self._rule_of_reference:
            self._rule_of_reference[reference] = self._lark.declare()
            self._undefined_references.append(reference)
        return self._rule_of_reference[reference]


def _type_names(schema: Mapping[str, Any]) -> list[str]:
    """Return the types that a schema names. Without any, a schema with properties is taken for an object's."""
    given_names = type_names_of(schema)
    known_names = [name for name in _TYPE_NAMES if name in given_names]
    if known_names:
        return known_names
    if "properties" in schema:
        return ["object"]
    # The type `number` includes the integers.
    return [name for name in _TYPE_NAMES if name != "integer"]
