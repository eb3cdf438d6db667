"""Reads text that arrives in pieces, as if all of the text were there.

A parser is a generator that calls the reader's methods with `yield from`. A method suspends the parser while the text
so far leaves the method's result open. So no parser can tell how the text was cut into pieces.
"""

import json
import re
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

_Result = TypeVar("_Result")

# A part of a parser, which yields whenever it needs more text, and finally returns its result.
Parsing = Generator[None, None, _Result]
# A function that is given text piece by piece, while the text is read.
Writer = Callable[[str], None]

# These are the characters that `bytes.strip` removes, so the workers and the parsers agree on what whitespace is.
WHITESPACE = " \t\n\r\v\f"

_WHITESPACE_RUN = re.compile(f"[{WHITESPACE}]*")
_PLAIN_STRING_RUN = re.compile(r'[^"\\\x00-\x1f]*')
_NON_STRUCTURAL_RUN = re.compile(r'[^"{}\[\]]*')
_SCALAR_RUN = re.compile(r"[\w.+-]*")
_MATCHES_NOTHING = "(?!)"


class Reader:
    """A cursor over a text that is still growing. The reader forgets text once no parser can return to that text."""

    def __init__(self) -> None:
        self._text = ""
        self._position = 0
        self._is_final = False
        self._checkpoint: int | None = None

    @property
    def num_unread(self) -> int:
        return len(self._text) - self._position

    def append(self, text: str, final: bool) -> None:
        """Add the next piece of text. `final` says that no more text will come."""
        if self._checkpoint is None:
            num_forgotten = self._position
        else:
            num_forgotten = self._checkpoint
            self._checkpoint = 0

        self._text = self._text[num_forgotten:] + text
        self._position -= num_forgotten
        self._is_final = final

    def set_checkpoint(self) -> None:
        """Keep the text from the current position on, so that `rewind` can return to that position."""
        self._checkpoint = self._position

    def clear_checkpoint(self) -> None:
        self._checkpoint = None

    def rewind(self) -> None:
        """Return to the checkpoint, and clear it."""
        self._position = self._checkpoint or 0
        self._checkpoint = None

    def peek(self) -> Parsing[str]:
        """Return the next character without reading it, or "" at the end of the text."""
        while self._position == len(self._text) and not self._is_final:
            yield
        return self._text[self._position : self._position + 1]

    def skip_whitespace(self) -> Parsing[None]:
        yield from self.read_while(_WHITESPACE_RUN, discard)

    def accept(self, text: str, skip_whitespace: bool = True) -> Parsing[bool]:
        """Read this text if it comes next, and return whether it did. Leading whitespace is read in either case."""
        if skip_whitespace:
            yield from self.skip_whitespace()

        while True:
            ahead = self._text[self._position : self._position + len(text)]
            if ahead == text:
                self._position += len(text)
                return True
            if self._is_final or not text.startswith(ahead):
                return False
            yield

    def expect(self, *words: str) -> Parsing[str]:
        """Read the longest of these words that comes next, after any whitespace. Raises ValueError if none does."""
        for word in sorted(words, key=len, reverse=True):
            if (yield from self.accept(word)):
                return word
        raise ValueError("none of the words comes next")

    def read_until(self, tags: Sequence[str], write: Writer) -> Parsing[str | None]:
        """Write the text before the first of these tags, and read that tag. Returns the tag, or None at the end."""
        any_tag = re.compile("|".join(map(re.escape, tags)) or _MATCHES_NOTHING)
        max_tag_length = max(map(len, tags), default=0)

        while True:
            match = any_tag.search(self._text, self._position)
            if match:
                write(self._read_to(match.start()))
                return self._read_to(match.end())
            if self._is_final:
                write(self._read_to(len(self._text)))
                return None
            write(self._read_to(self._start_of_partial_tag(tags, max_tag_length)))
            yield

    def read_while(self, pattern: re.Pattern[str], write: Writer) -> Parsing[None]:
        """Write the next characters for as long as they match a pattern of the form [...]*."""
        while True:
            match = pattern.match(self._text, self._position)
            assert match  # Such a pattern also matches an empty text.
            write(self._read_to(match.end()))
            if self._is_final or self._position < len(self._text):
                return
            yield

    def copy_json(self, write: Writer) -> Parsing[None]:
        """Write the text of the next JSON value, with the control characters in its strings escaped.

        This only finds the value's end, so the text that is written may not be valid JSON.
        """
        yield from self.skip_whitespace()
        first_character = yield from self.peek()
        if first_character not in ('"', "{", "["):
            yield from self.read_while(_SCALAR_RUN, write)
            return

        depth = 0
        while True:
            character = yield from self._read_character()
            if not character:
                return
            write(character)

            if character == '"':
                yield from self._copy_rest_of_string(write)
            elif character in "{[":
                depth += 1
            elif character in "}]":
                depth -= 1

            if depth == 0:
                return
            yield from self.read_while(_NON_STRUCTURAL_RUN, write)

    def read_json(self) -> Parsing[Any]:
        """Read and parse the next JSON value. Raises ValueError if no valid value comes next."""
        pieces: list[str] = []
        yield from self.copy_json(pieces.append)
        return parse_json("".join(pieces))

    def _copy_rest_of_string(self, write: Writer) -> Parsing[None]:
        """Write a JSON string whose opening quote has been read, up to and including its closing quote."""
        while True:
            yield from self.read_while(_PLAIN_STRING_RUN, write)
            character = yield from self._read_character()
            if character in ('"', ""):
                write(character)
                return

            if character == "\\":
                escaped_character = yield from self._read_character()
                write(character + escaped_character)
            else:
                # The model wrote a control character as it is, which JSON does not allow.
                write(json.dumps(character)[1:-1])

    def _start_of_partial_tag(self, tags: Sequence[str], max_tag_length: int) -> int:
        """Return the first position from which the unread text could still grow into a tag, or else the text's end."""
        text = self._text
        first_candidate = max(self._position, len(text) - max_tag_length)
        for start in range(first_candidate, len(text)):
            tail = text[start:]
            for tag in tags:
                if tag.startswith(tail):
                    return start
        return len(text)

    def _read_character(self) -> Parsing[str]:
        character = yield from self.peek()
        self._position += len(character)
        return character

    def _read_to(self, end: int) -> str:
        text = self._text[self._position : end]
        self._position = end
        return text


def discard(text: str) -> None:
    """The `Writer` for text that is read and not needed."""


def parse_json(text: str) -> Any:
    """Parse JSON that every client could parse too. Raises ValueError for any other text."""
    try:
        value = json.loads(text, strict=False)
        # Python's parser accepts NaN and the infinities, so the value is written once more to refuse them.
        json.dumps(value, allow_nan=False)
    except RecursionError:
        raise ValueError("nested too deeply") from None
    return value
