"""The values of a string's `format` that can be enforced, and patterns for them."""

import copy

from rayspec.frontend.structured_output.schemas.structure import Schema, subschemas

# llguidance has a pattern of its own for each of these.
ENFORCED_FORMATS = ("date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid")

_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%d[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
UUID_PATTERNS = {f"uuid{version}": _UUID % version for version in range(1, 9)}  # These formats are pydantic's.

_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURFOLD = "(0[48]|[2468][048]|[13579][26])"
_LEAP_DAY = f"([0-9][0-9]{_FOURFOLD}|{_FOURFOLD}00)-02-29"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|{_LEAP_DAY})"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
# llguidance's patterns for these formats allow a leap day in any year, and a leap second in any minute.
_CALENDAR_PATTERNS = {"date": f"^{_DATE}$", "time": f"^{_TIME}$", "date-time": f"^{_DATE}T{_TIME}$"}
_LONGEST_HOSTNAME = 253

_HOURS = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_DAYS = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?"
_WORD = "[a-zA-Z0-9_%+'-]+"
_AUTHORITY = "//[a-zA-Z0-9._-]*(:[0-9]+)?"
_URI_TEXT = "([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2})*"
# These are for strings outside JSON, where llguidance has no formats. Each allows only valid strings, if not all.
FORMAT_PATTERNS = {
    **_CALENDAR_PATTERNS,
    **UUID_PATTERNS,
    "duration": f"^P({_DAYS}({_HOURS})?|{_HOURS}|[0-9]+W)$",
    "email": rf"^{_WORD}(\.{_WORD})*@{_LABEL}(\.{_LABEL})*$",
    "ipv4": rf"^{_BYTE}(\.{_BYTE}){{3}}$",
    "uri": f"^[a-z][a-z0-9+.-]*:({_AUTHORITY}([/?]{_URI_TEXT})?|[a-zA-Z0-9+]{_URI_TEXT})(#{_URI_TEXT})?$",
    "uuid": "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$",
}


def with_exact_formats(root: Schema) -> Schema:
    """Return a copy of a schema in which each format allows only the strings that a validator takes."""
    root = copy.deepcopy(root)
    for _, schema in subschemas(root):
        name = str(schema.get("format"))
        if name in _CALENDAR_PATTERNS or (name in UUID_PATTERNS and "pattern" in schema):
            del schema["format"]
            _add_constraint(schema, "pattern", FORMAT_PATTERNS[name])
        elif name == "hostname":
            _add_constraint(schema, "maxLength", _LONGEST_HOSTNAME)
    return root


def _add_constraint(schema: Schema, keyword: str, value: object) -> None:
    if keyword not in schema:
        schema[keyword] = value
    elif isinstance(parts := schema.setdefault("allOf", []), list):
        parts.append({keyword: value})
