"""Builds a grammar in llguidance's Lark syntax."""

import json
import re

from tokenizers import Tokenizer

from rayspec.frontend.structured_output.schemas.formats import with_exact_formats
from rayspec.frontend.structured_output.schemas.relaxing import enforceable
from rayspec.frontend.structured_output.schemas.strings import ANY_TEXT
from rayspec.frontend.structured_output.schemas.structure import Schema
from rayspec.protocol import Vocabulary
from rayspec.sampling.token_table import token_table


class LarkBuilder:
    """Collects the rules of one grammar. Most methods return an expression for use in other rules.

    Rules are numbered in the order in which they are added, so that order is part of the grammar's text.
    """

    def __init__(self, tokenizer: Tokenizer, vocabulary: Vocabulary) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        # A key is the prefix of a name and the body that the name stands for.
        self._names: dict[tuple[str, str], str] = {}
        self._declared_bodies: dict[str, str] = {}

    def build(self, start: str) -> str:
        """Return the whole grammar, with this expression as its start rule."""
        lines = ["%llguidance {}", f"start: {start}"]
        for (_, body), name in self._names.items():
            lines.append(f"{name}: {body}")
        for name, body in self._declared_bodies.items():
            lines.append(f"{name}: {body}")
        return "\n".join(lines)

    def rule(self, body: str) -> str:
        """Add a rule unless the grammar has it already, and return its name."""
        return self._add("rule", body)

    def one_of(self, alternatives: list[str]) -> str:
        """Add a rule that matches any one of these expressions."""
        return self.rule(" | ".join(alternatives))

    def declare(self) -> str:
        """Name a rule before `define` gives its body, so that the rule can refer to itself."""
        name = f"declared_{len(self._declared_bodies)}"
        self._declared_bodies[name] = ""
        return name

    def define(self, name: str, body: str) -> None:
        self._declared_bodies[name] = body

    def json(self, schema: Schema, exact_formats: bool = False) -> str:
        """Match the JSON values that a schema allows."""
        if exact_formats:
            schema = with_exact_formats(schema)
        return self.rule(f"%json {json.dumps(enforceable(schema))}")

    def tag(self, text: str) -> str:
        """Match this text. A string in a grammar never matches a special token, so such a token is named by its id."""
        token_id = self._special_token_id(text)
        if token_id is not None:
            return f"<[{token_id}]>"
        if not text:
            return ""
        return quote(text)

    def text_without(self, tag: str) -> str:
        """Match any text that is not empty and does not contain the tag."""
        return self._lexeme(f"/(?s:.+)/ & {_not_containing(tag)}")

    def text_then_tag(self, tag: str, text: str = ANY_TEXT, gap: str = "") -> str:
        """Match the lexeme `text` where it does not contain the tag, then the string `gap`, and then the tag."""
        text_without_tag = f"({text}) & {_not_containing(tag)}"
        if self._special_token_id(tag) is None:
            # The text and the tag must be one lexeme, or the text's lexeme would run on into the tag.
            return self._lexeme(f"({text_without_tag}) {quote(gap + tag)}")

        before_tag = text_without_tag
        if gap:
            before_tag = f"({text_without_tag}) {quote(gap)}"
        return f"{self._lexeme(before_tag)} {self.tag(tag)}"

    def _lexeme(self, body: str) -> str:
        # In Lark, a name in upper case is a lexeme.
        return self._add("TEXT", body)

    def _add(self, prefix: str, body: str) -> str:
        new_name = f"{prefix}_{len(self._names)}"
        return self._names.setdefault((prefix, body), new_name)

    def _special_token_id(self, text: str) -> int | None:
        token_id = self._tokenizer.token_to_id(text)
        if token_id is not None and token_table(self._vocabulary).is_special_token(token_id):
            return token_id
        return None


def quote(text: str) -> str:
    """Return a text as a JSON string, which is also a string literal in Lark."""
    return json.dumps(text, ensure_ascii=False)


def _not_containing(tag: str) -> str:
    escaped_tag = re.sub(r"[][/|]", r"\\\g<0>", tag)
    return f"~/(?s:.*){escaped_tag}(?s:.*)/"
