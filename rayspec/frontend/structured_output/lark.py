"""Builds a grammar in llguidance's Lark syntax."""

import json
import re
from typing import Any

from tokenizers import Tokenizer

from rayspec.frontend.structured_output.schemas.formats import with_exact_formats
from rayspec.frontend.structured_output.schemas.relaxing import enforceable
from rayspec.frontend.structured_output.schemas.strings import ANY_TEXT
from rayspec.protocol import Vocabulary
from rayspec.sampling.token_table import token_table


class Lark:
    """Collects a grammar's rules. Each method returns an expression for use in other rules."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: Vocabulary) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._names: dict[tuple[str, str], str] = {}
        self._declared: dict[str, str] = {}  # the body of each rule that was named first

    def grammar(self, start: str) -> str:
        bodies = {name: body for (_, body), name in self._names.items()} | self._declared
        logits_processors = (f"{name}: {body}" for name, body in bodies.items())
        return "\n".join(["%llguidance {}", f"start: {start}", *logits_processors])

    def rule(self, body: str) -> str:
        return self._named("rule", body)

    def declare(self) -> str:
        """Name a rule before `define` gives its body, so that it can refer to itself."""
        self._declared[name := f"declared_{len(self._declared)}"] = ""
        return name

    def define(self, name: str, body: str) -> None:
        self._declared[name] = body

    def json(self, schema: dict[str, Any], exact_formats: bool = False) -> str:
        if exact_formats:
            schema = with_exact_formats(schema)
        return self.rule(f"%json {json.dumps(enforceable(schema))}")

    def tag(self, text: str) -> str:
        """Match this text. A string never matches a special token, so that is named by its id."""
        token = self._special_token(text)
        return (literal(text) if text else "") if token is None else f"<[{token}]>"

    def text_without(self, tag: str) -> str:
        """Match any text that is not empty and does not hold the tag."""
        return self._named("TEXT", f"/(?s:.+)/ & {_lacking(tag)}")

    def text_and(self, tag: str, text: str = ANY_TEXT, gap: str = "") -> str:
        """Match a text that does not hold the tag, and then `gap` and the tag."""
        before = f"({text}) & {_lacking(tag)}"
        if self._special_token(tag) is None:  # one lexeme, or the text's would run on into the tag
            return self._named("TEXT", f"({before}) {literal(gap + tag)}")
        return f"{self._named('TEXT', f'({before}) {literal(gap)}' if gap else before)} {self.tag(tag)}"

    def _named(self, kind: str, body: str) -> str:
        """Add a rule, or with an upper-case `kind` a lexeme, unless it is there already."""
        return self._names.setdefault((kind, body), f"{kind}_{len(self._names)}")

    def _special_token(self, text: str) -> int | None:
        token = self._tokenizer.token_to_id(text)
        return token if token is not None and token_table(self._vocabulary).is_special_token(token) else None


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _lacking(tag: str) -> str:
    escaped = re.sub(r"[][/|]", r"\\\g<0>", tag)
    return f"~/(?s:.*){escaped}(?s:.*)/"
