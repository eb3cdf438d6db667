"""The grammar of a string that is written bare, without JSON's quotes and escapes."""

import re
from collections.abc import Mapping
from typing import Any

from rayspec.frontend.structured_output.schemas.formats import FORMAT_PATTERNS

ANY_TEXT = "/(?s:.*)/"


def string_pattern(schema: Mapping[str, Any], strict: bool) -> str:
    """Return the Lark lexeme of a string with the schema's length and pattern and, if it is strict, its format."""
    least = schema.get("minLength", 0)
    most = schema.get("maxLength", "")
    parts = [f"/(?s:.{{{least},{most}}})/" if least or most != "" else ANY_TEXT]
    if isinstance(pattern := schema.get("pattern"), str):
        parts.append(_search_for(pattern))
    if strict and (pattern := FORMAT_PATTERNS.get(str(schema.get("format")))):
        parts.append(_search_for(pattern))
    return " & ".join(parts)


def _search_for(pattern: str) -> str:
    """A schema's pattern may match anywhere in the string, unless it is anchored."""
    before = after = "(?s:.*)"
    if pattern.startswith("^"):
        before = ""
        pattern = pattern[1:]
    if re.sub(r"\\.", "_", pattern).endswith("$"):
        after = ""
        pattern = pattern[:-1]
    with_escaped_slashes = re.sub(r"\\.|/", lambda found: found[0].rjust(2, "\\"), pattern)
    return f"/{before}(?:{with_escaped_slashes}){after}/"
