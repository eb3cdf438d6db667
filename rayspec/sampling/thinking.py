"""Finds a thinking model's reasoning in its tokens, so that a grammar can begin after it and a budget can end it."""

import functools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from rayspec.protocol import Array, Thinking, Vocabulary
from rayspec.sampling.token_table import token_table

if TYPE_CHECKING:
    from llguidance import LLTokenizer

# One token with such a text may stand before the reasoning, and one may stand after it.
_LINE_BREAKS = (b"\n", b"\n\n")
_MAX_LEADING_WHITESPACE = max(len(line_break) for line_break in _LINE_BREAKS)

# An output is decoded in chunks of this many tokens. A full chunk is decoded once, and not again at later positions.
_CHUNK_TOKENS = 1024


@dataclass(slots=True, frozen=True)
class ThinkingState:
    """Where an output stands in its reasoning, and what that means for the output's next token."""

    # The number of tokens between the two tags, up to the budget.
    num_reasoning: int = 0
    # The index in the output of the first token that a grammar reads. It is None while the model is reasoning.
    answer_start: int | None = None
    # The tokens that may come next, whatever a grammar says.
    also_allowed: list[int] = field(default_factory=list)
    # The token that must come next, if the end tag is being forced.
    forced_token: int | None = None


@dataclass(slots=True, frozen=True)
class _Spellings:
    """The bytes of a vocabulary's tokens."""

    sizes: Array  # [vocabulary] The number of bytes in each token.
    token_ids: dict[bytes, int]  # The token that spells these bytes.


class ThinkingTracker:
    """Reads the state of the reasoning from the output's bytes alone.

    So the state is the same under any draft, and after any replay. A tag may be one token or several. The front end's
    `AnswerParser` finds the same tags in the text.
    """

    def __init__(self, thinking: Thinking, vocabulary: Vocabulary, has_grammar: bool = False) -> None:
        self._start_tag = thinking.start.encode()
        self._end_tag = thinking.end.encode()
        self._starts_open = thinking.is_open
        self._budget = thinking.budget
        self._has_grammar = has_grammar

        spellings = _spellings_of(vocabulary)
        self._token_table = token_table(vocabulary)
        self._token_sizes = spellings.sizes
        self._token_ids = spellings.token_ids
        self._line_break_tokens = [self._token_ids[text] for text in _LINE_BREAKS if text in self._token_ids]

    def phase(self, output: Array) -> ThinkingState:
        """Return the state after these generated tokens."""
        text = self._decode(output)

        # Find the reasoning's bytes.
        reasoning_start = 0
        if not self._starts_open:
            stripped = text.lstrip()
            num_whitespace = len(text) - len(stripped)
            if not stripped.startswith(self._start_tag):
                also_allowed = self._tokens_continuing_start_tag(stripped, num_whitespace)
                return self._answer_state(output, answer_start=0, num_reasoning=0, also_allowed=also_allowed)
            reasoning_start = num_whitespace + len(self._start_tag)
        reasoning_end = text.find(self._end_tag, reasoning_start)

        # Find the tokens of those bytes.
        token_ends = self._token_sizes.take(output).cumsum()  # The offset in the text at which each token ends.
        first_token = int(token_ends.searchsorted(reasoning_start, "right"))

        is_reasoning = reasoning_end < 0
        if is_reasoning:
            num_reasoning = len(output) - first_token
            forced_token = self._forced_token(text[reasoning_start:], num_reasoning)
            return ThinkingState(self._within_budget(num_reasoning), forced_token=forced_token)

        end_token = int(token_ends.searchsorted(reasoning_end, "right"))
        num_reasoning = self._within_budget(max(0, end_token - first_token))
        last_tag_token = int(token_ends.searchsorted(reasoning_end + len(self._end_tag)))
        return self._answer_state(output, answer_start=last_tag_token + 1, num_reasoning=num_reasoning, also_allowed=[])

    def _decode(self, output: Array) -> bytes:
        tokens = np.asarray(output, np.int32)
        full_chunks_end = len(tokens) - len(tokens) % _CHUNK_TOKENS

        pieces = []
        for start in range(0, full_chunks_end, _CHUNK_TOKENS):
            chunk = tokens[start : start + _CHUNK_TOKENS]
            pieces.append(_decode_chunk(self._token_table, chunk.tobytes()))
        pieces.append(self._token_table.decode_bytes(tokens[full_chunks_end:].tolist()))
        return b"".join(pieces)

    def _within_budget(self, num_reasoning: int) -> int:
        """Leave out of a count the tokens that were forced after the budget was spent."""
        if self._budget is None:
            return num_reasoning
        return min(num_reasoning, self._budget)

    def _tokens_continuing_start_tag(self, written: bytes, num_whitespace: int) -> list[int]:
        """If the output so far could still become the start tag, return the tag's next token in a list."""
        if self._start_tag.startswith(written) and num_whitespace <= _MAX_LEADING_WHITESPACE:
            return [self._first_token(self._start_tag[len(written) :])]
        return []

    def _answer_state(
        self, output: Array, answer_start: int, num_reasoning: int, also_allowed: list[int]
    ) -> ThinkingState:
        """Return the state outside the reasoning. One line break may come first, and a grammar does not read it."""
        if len(output) == answer_start:
            return ThinkingState(num_reasoning, answer_start, also_allowed + self._line_break_tokens)

        if int(output[answer_start]) in self._line_break_tokens:
            answer_start += 1
        return ThinkingState(num_reasoning, answer_start, also_allowed)

    def _forced_token(self, reasoning: bytes, num_reasoning: int) -> int | None:
        """Return the token that must come next in order to end the reasoning, or None if the model is free."""
        num_written = self._end_tag_bytes_written(reasoning)
        rest_of_tag = self._end_tag[num_written:]

        has_budget_left = self._budget is None or num_reasoning < self._budget
        if has_budget_left:
            # If the model chose the tag's last token, that token could run on into the answer, unseen by the grammar.
            if self._has_grammar and len(rest_of_tag) == 1:
                return self._first_token(rest_of_tag)
            return None

        # A line break comes before the tag, because models start to think again after a tag in the middle of a line.
        tag_is_one_token = self._end_tag in self._token_ids
        is_inside_tag = num_written > 0 and not tag_is_one_token
        if num_reasoning == self._budget and not is_inside_tag:
            return self._first_token(b"\n")

        if tag_is_one_token:
            return self._token_ids[self._end_tag]
        return self._first_token(rest_of_tag)

    def _end_tag_bytes_written(self, reasoning: bytes) -> int:
        """Return the length of the longest unfinished end tag with which the reasoning ends."""
        for size in range(len(self._end_tag) - 1, 0, -1):
            if reasoning.endswith(self._end_tag[:size]):
                return size
        return 0

    def _first_token(self, text: bytes) -> int:
        """Return the longest token with which the text can begin."""
        prefixes = (text[:size] for size in range(len(text), 0, -1))
        return next(self._token_ids[prefix] for prefix in prefixes if prefix in self._token_ids)


@functools.lru_cache(4096)
def _decode_chunk(table: "LLTokenizer", tokens: bytes) -> bytes:
    """Decode int32 tokens. They are passed as bytes, because the cache needs a key that can be hashed."""
    return table.decode_bytes(np.frombuffer(tokens, np.int32).tolist())


@functools.lru_cache(4)
def _spellings_of(vocabulary: Vocabulary) -> _Spellings:
    table = token_table(vocabulary)
    spellings = [table.decode_bytes([token]) for token in range(table.vocab_size)]
    return _Spellings(
        sizes=np.array([len(spelling) for spelling in spellings]),
        token_ids={spelling: token for token, spelling in enumerate(spellings)},
    )
