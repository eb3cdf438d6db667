"""Reads text that arrives in pieces, as if it were all there.

A parser is a generator that calls these methods with `yield from`. They pause it while the text so far leaves their
result open. So no parser can tell how the text was cut.
"""

import json
import re
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]
Write = Callable[[str], object]

SPACE = " \t\n\r\v\f"  # what `bytes.strip` takes for it, as the workers do

_SPACES = re.compile(f"[{SPACE}]*")
_IN_STRING = re.compile(r'[^"\\\x00-\x1f]*')
_IN_CONTAINER = re.compile(r'[^"{}\[\]]*')
_IN_SCALAR = re.compile(r"[\w.+-]*")


class Reader:
    def __init__(self) -> None:
        self._text, self._position, self._ended = "", 0, False
        self._mark: int | None = None

    @property
    def num_unread(self) -> int:
        return len(self._text) - self._position

    def add(self, text: str, final: bool) -> None:
        needless = self._position if self._mark is None else self._mark
        self._text, self._ended = self._text[needless:] + text, final
        self._position, self._mark = self._position - needless, self._mark and 0

    def mark(self) -> None:
        """Keep the text from here on, for `rewind`."""
        self._mark = self._position

    def rewind(self) -> None:
        self._position, self._mark = self._mark or 0, None

    def unmark(self) -> None:
        self._mark = None

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self._position == len(self._text) and not self._ended:
            yield
        return self._text[self._position : self._position + 1]

    def skip_space(self) -> Reading[None]:
        yield from self.run(_SPACES, len)

    def accept(self, text: str, after_space: bool = True) -> Reading[bool]:
        """Read this text if it comes next. Space before it is read in any case."""
        if after_space:
            yield from self.skip_space()
        while (ahead := self._text[self._position : self._position + len(text)]) != text:
            if self._ended or not text.startswith(ahead):
                return False
            yield
        self._position += len(text)
        return True

    def expect(self, *words: str) -> Reading[str]:
        """Read the longest of these words that comes next, after any space. Raises ValueError if none does."""
        for word in sorted(words, key=len, reverse=True):
            if (yield from self.accept(word)):
                return word
        raise ValueError("none of the words comes next")

    def until(self, tags: Sequence[str], write: Write) -> Reading[str | None]:
        """Write the text before the first of these tags, and read that tag. Returns it, or None at the end."""
        pattern, longest = re.compile("|".join(map(re.escape, tags)) or "(?!)"), max(map(len, tags), default=0)
        while not (found := pattern.search(self._text, self._position)):
            starts = range(max(self._position, len(self._text) - longest), len(self._text))
            held = (at for at in starts if any(tag.startswith(self._text[at:]) for tag in tags))
            write(self._take(len(self._text) if self._ended else next(held, len(self._text))))
            if self._ended:
                return None
            yield
        write(self._take(found.start()))
        return self._take(found.end())

    def run(self, pattern: re.Pattern[str], write: Write) -> Reading[None]:
        """Write the characters that match a pattern of the form [...]*."""
        while True:
            found = pattern.match(self._text, self._position)
            write(self._take(found.end() if found else self._position))
            if self._ended or self._position < len(self._text):
                return
            yield

    def json_text(self, write: Write) -> Reading[None]:
        """Write the text of the next JSON value, with the control characters in its strings escaped.

        It only finds the value's end. The text may be no valid JSON.
        """
        yield from self.skip_space()
        if (yield from self.peek()) not in ('"', "{", "["):
            yield from self.run(_IN_SCALAR, write)
            return
        depth = 0
        while character := (yield from self._character()):
            write(character)
            if character == '"':
                yield from self._rest_of_string(write)
            depth += (character in "{[") - (character in "}]")
            if not depth:
                return
            yield from self.run(_IN_CONTAINER, write)

    def json_value(self) -> Reading[Any]:
        """Read the next JSON value. Raises ValueError if it is none."""
        parts: list[str] = []
        yield from self.json_text(parts.append)
        return parse_json("".join(parts))

    def _rest_of_string(self, write: Write) -> Reading[None]:
        while True:
            yield from self.run(_IN_STRING, write)
            character = yield from self._character()
            if character in ('"', ""):
                write(character)
                return
            write(character + (yield from self._character()) if character == "\\" else json.dumps(character)[1:-1])

    def _character(self) -> Reading[str]:
        character = yield from self.peek()
        self._position += len(character)
        return character

    def _take(self, end: int) -> str:
        start, self._position = self._position, end
        return self._text[start:end]


def parse_json(text: str) -> Any:
    """Parse JSON that every client could parse too. Raises ValueError for any other text."""
    try:
        json.dumps(value := json.loads(text, strict=False), allow_nan=False)
    except RecursionError:
        raise ValueError("nested too deeply") from None
    return value
