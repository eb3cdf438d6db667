"""The values of a string's `format` that can be enforced, and patterns for them."""

import copy

from rayspec.frontend.structured_output.schemas.structure import Schema, walk

# llguidance has a pattern of its own for each of these formats.
ENFORCED_FORMATS = ("date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid")

# The formats uuid1 to uuid8 are pydantic's.
_VERSIONED_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%d[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
UUID_PATTERNS = {f"uuid{version}": _VERSIONED_UUID % version for version in range(1, 9)}

_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_MULTIPLE_OF_4 = "(0[48]|[2468][048]|[13579][26])"
_LEAP_DAY = f"([0-9][0-9]{_MULTIPLE_OF_4}|{_MULTIPLE_OF_4}00)-02-29"
_MONTH_AND_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_MONTH_AND_DAY}|{_LEAP_DAY})"
_HOUR_AND_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR_AND_MINUTE}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_HOUR_AND_MINUTE})"

# llguidance's patterns for these formats allow a leap day in any year, and a leap second in any minute.
_CALENDAR_PATTERNS = {"date": f"^{_DATE}$", "time": f"^{_TIME}$", "date-time": f"^{_DATE}T{_TIME}$"}
_MAX_HOSTNAME_LENGTH = 253

_DURATION_TIME = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_DURATION_DATE = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_DNS_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?"
_EMAIL_WORD = "[a-zA-Z0-9_%+'-]+"
_AUTHORITY = "//[a-zA-Z0-9._-]*(:[0-9]+)?"
_URI_TEXT = "([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2})*"

# These patterns are for strings outside JSON, where llguidance has no formats. A pattern allows only valid strings,
# although it may not allow every valid string.
FORMAT_PATTERNS = {
    **_CALENDAR_PATTERNS,
    **UUID_PATTERNS,
    "duration": f"^P({_DURATION_DATE}({_DURATION_TIME})?|{_DURATION_TIME}|[0-9]+W)$",
    "email": rf"^{_EMAIL_WORD}(\.{_EMAIL_WORD})*@{_DNS_LABEL}(\.{_DNS_LABEL})*$",
    "ipv4": rf"^{_OCTET}(\.{_OCTET}){{3}}$",
    "uri": f"^[a-z][a-z0-9+.-]*:({_AUTHORITY}([/?]{_URI_TEXT})?|[a-zA-Z0-9+]{_URI_TEXT})(#{_URI_TEXT})?$",
    "uuid": "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$",
}


def with_exact_formats(root: Schema) -> Schema:
    """Return a copy of a schema in which each format allows only the strings that a validator accepts."""
    root = copy.deepcopy(root)
    for _, schema in walk(root):
        format_name = str(schema.get("format"))
        # `enforceable` turns a versioned UUID into a pattern, but only if the schema has no pattern of its own.
        is_uuid_with_pattern = format_name in UUID_PATTERNS and "pattern" in schema

        if format_name in _CALENDAR_PATTERNS or is_uuid_with_pattern:
            del schema["format"]
            _add_constraint(schema, "pattern", FORMAT_PATTERNS[format_name])
        elif format_name == "hostname":
            _add_constraint(schema, "maxLength", _MAX_HOSTNAME_LENGTH)
    return root


def _add_constraint(schema: Schema, keyword: str, value: object) -> None:
    """Add a keyword to a schema. If the schema has that keyword already, both values apply, through `allOf`."""
    if keyword not in schema:
        schema[keyword] = value
        return
    all_of = schema.setdefault("allOf", [])
    if isinstance(all_of, list):
        all_of.append({keyword: value})
