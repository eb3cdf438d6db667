"""The grammar of a bare string, which is written without JSON's quotes and escapes."""

import re
from collections.abc import Mapping
from typing import Any

from rayspec.frontend.structured_output.schemas.formats import FORMAT_PATTERNS

_ANY_CHARACTERS = "(?s:.*)"
ANY_TEXT = f"/{_ANY_CHARACTERS}/"


def string_lexeme(schema: Mapping[str, Any], strict: bool) -> str:
    """Return the Lark lexeme of a string with the schema's length and pattern. `strict` also enforces the format."""
    constraints = [_length_regex(schema)]

    pattern = schema.get("pattern")
    if isinstance(pattern, str):
        constraints.append(_search_regex(pattern))

    format_pattern = FORMAT_PATTERNS.get(str(schema.get("format")))
    if strict and format_pattern:
        constraints.append(_search_regex(format_pattern))
    return " & ".join(constraints)


def _length_regex(schema: Mapping[str, Any]) -> str:
    min_length = schema.get("minLength", 0)
    max_length = schema.get("maxLength", "")
    if not min_length and max_length == "":
        return ANY_TEXT
    return f"/(?s:.{{{min_length},{max_length}}})/"


def _search_regex(pattern: str) -> str:
    """Turn a schema's pattern, which matches anywhere unless it is anchored, into a regex for the whole string."""
    prefix = _ANY_CHARACTERS
    if pattern.startswith("^"):
        prefix = ""
        pattern = pattern[1:]

    # An escaped dollar sign is no anchor.
    suffix = _ANY_CHARACTERS
    pattern_without_escapes = re.sub(r"\\.", "_", pattern)
    if pattern_without_escapes.endswith("$"):
        suffix = ""
        pattern = pattern[:-1]

    # A slash would end the regex in Lark. Existing escapes are matched too, so that none is escaped twice.
    pattern = re.sub(r"\\.|/", _escape_slash, pattern)
    return f"/{prefix}(?:{pattern}){suffix}/"


def _escape_slash(match: re.Match[str]) -> str:
    if match[0] == "/":
        return "\\/"
    return match[0]
