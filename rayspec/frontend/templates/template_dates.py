"""Makes a chat template's `strftime_now` print a chosen date, in place of the clock's."""

import datetime
import functools
import string
from typing import Any

# transformers gives a template only plain data, so the function is written in Jinja, and looks each code up in a table.
_STRFTIME_NOW = """\
{%- macro strftime_now(format) -%}
  {%- for part in format.split('%%') -%}
    {{- '%' if not loop.first -}}
    {%- for piece in part.split('%') -%}
      {%- if loop.first -%}
        {{- piece -}}
      {%- elif piece[:2] in rayspec_date -%}
        {{- rayspec_date[piece[:2]] + piece[2:] -}}
      {%- else -%}
        {{- rayspec_date.get(piece[:1], '%' + piece[:1]) + piece[1:] -}}
      {%- endif -%}
    {%- endfor -%}
  {%- endfor -%}
{%- endmacro %}
"""
_FLAGS = ("", "-", "_", "0", "^")
# Dates this far apart differ in their year, their month, their day and their weekday.
_FAR_APART = datetime.timedelta(days=400)


def today() -> datetime.date:
    return datetime.date.today()


def dated_template(source: str, date: datetime.date) -> dict[str, Any]:
    """Return the arguments of `apply_chat_template` with which a template takes it to be midnight on this date."""
    return {"chat_template": _STRFTIME_NOW + source, "rayspec_date": _format_codes(date)}


def distant_date(date: datetime.date) -> datetime.date:
    """Return a date that prints differently from this one in any format."""
    if date - datetime.date.min < _FAR_APART:
        return date + _FAR_APART
    return date - _FAR_APART


@functools.lru_cache(8)
def _format_codes(date: datetime.date) -> dict[str, str]:
    codes = [flag + letter for flag in _FLAGS for letter in string.ascii_letters]
    return {code: date.strftime(f"%{code}") for code in codes}
