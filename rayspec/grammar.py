"""Compiles structured-output requests into llguidance grammars."""

import functools
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from rayspec.errors import RequestError
from rayspec.protocol import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLTokenizer

MAX_GRAMMAR_CHARACTERS = 1 << 20

# One layout, that of json.dumps. Given free whitespace, a model can emit it for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@functools.lru_cache(4)
def token_table(vocabulary: Vocabulary) -> "LLTokenizer":
    """Each token's bytes, as llguidance sees them."""
    from llguidance import LLTokenizer

    try:
        return LLTokenizer(vocabulary.tokenizer, eos_token=list(vocabulary.end_tokens) or None)
    except ValueError as error:
        raise RequestError(f"This model's tokenizer cannot be used for this request ({error}).") from None


def laid_out(schema: Mapping[str, Any]) -> dict[str, Any]:
    """The schema with our layout options. `oneOf`, which pydantic writes for unions, is read as `anyOf`."""
    return {"x-guidance": _LAYOUT | {"coerce_one_of": True}, **schema}


def compile_grammar(kind: str, source: Any, vocabulary: Vocabulary) -> str:
    """`kind` is a key of `StructuredOutputs`."""
    try:
        if kind == "json_object":
            kind, source = "json", {"type": "object"}
        if kind == "json":
            source = laid_out(json.loads(source) if isinstance(source, str) else source)
        text = source if isinstance(source, str) else json.dumps(source, ensure_ascii=False)
        if len(text) > MAX_GRAMMAR_CHARACTERS:
            raise ValueError(f"it has {len(text)} characters, and the limit is {MAX_GRAMMAR_CHARACTERS}")
        return _checked(kind, text, vocabulary)
    except (ValueError, TypeError, RecursionError) as error:
        raise RequestError(f"Cannot use this schema or grammar: {error!s:.400}. Correct or simplify it.") from None


@functools.lru_cache(64)
def _checked(kind: Any, text: str, vocabulary: Vocabulary) -> str:
    from llguidance import LLMatcher, grammar_from

    grammar = grammar_from(kind, text)
    if problem := LLMatcher.validate_grammar(grammar, token_table(vocabulary)):
        raise ValueError(problem.strip().splitlines()[0])
    return grammar
