"""Finds a thinking model's reasoning in its tokens, so that a grammar can begin after it and a budget can end it."""

import functools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from rayspec.protocol import Array, Thinking, Vocabulary
from rayspec.sampling.token_table import token_table

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_LINE_BREAKS = (b"\n", b"\n\n")  # one such token may stand before the reasoning, and one after it
_CHUNK = 1024  # tokens; an output's whole chunks are decoded once, and not again at each later position


@dataclass(slots=True, frozen=True)
class Phase:
    """Where an output stands in its reasoning, and what that means for its next token."""

    num_reasoning: int = 0  # the tokens between the two tags, up to the budget
    answer_start: int | None = None  # the first token that a grammar reads; None while the model is thinking
    also_allowed: list[int] = field(default_factory=list)  # whatever a grammar says
    forced: int | None = None


class ThinkingTracker:
    """Reads the phase from the output's bytes alone. So it is the same under any draft, and after any replay.

    A tag may be one token or several. The front end's `AnswerParser` finds the same tags in the text.
    """

    def __init__(self, thinking: Thinking, vocabulary: Vocabulary, has_grammar: bool = False) -> None:
        self._thinking, self._has_grammar = thinking, has_grammar
        self._start, self._end = thinking.start.encode(), thinking.end.encode()
        self._table = token_table(vocabulary)
        self._sizes, self._ids = _spellings(vocabulary)
        self._breaks = [self._ids[each] for each in _LINE_BREAKS if each in self._ids]

    def phase(self, output: Array) -> Phase:
        text, begin = self._decode(output), 0
        if not self._thinking.is_open:
            head = text.lstrip()
            if not head.startswith(self._start):
                may_think = self._start.startswith(head) and len(text) - len(head) <= len(_LINE_BREAKS[-1])
                return self._answering(output, 0, 0, [self._first_token(self._start[len(head) :])] if may_think else [])
            begin = len(text) - len(head) + len(self._start)
        ends = self._sizes.take(output).cumsum()  # of each token, in the text
        first, end = int(ends.searchsorted(begin, "right")), text.find(self._end, begin)
        count = len(output) - first if end < 0 else max(0, int(ends.searchsorted(end, "right")) - first)
        own = count if self._thinking.budget is None else min(count, self._thinking.budget)
        if end >= 0:
            return self._answering(output, int(ends.searchsorted(end + len(self._end))) + 1, own, [])
        return Phase(own, forced=self._closing(text[begin:], count))

    def _decode(self, output: Array) -> bytes:
        tokens, whole = np.asarray(output, np.int32), len(output) - len(output) % _CHUNK
        chunks = [_decode_chunk(self._table, tokens[at : at + _CHUNK].tobytes()) for at in range(0, whole, _CHUNK)]
        return b"".join([*chunks, self._table.decode_bytes(tokens[whole:].tolist())])

    def _answering(self, output: Array, start: int, num_reasoning: int, openings: list[int]) -> Phase:
        if len(output) == start:
            return Phase(num_reasoning, start, openings + self._breaks)
        return Phase(num_reasoning, start + (int(output[start]) in self._breaks), openings)

    def _closing(self, reasoning: bytes, num_reasoning: int) -> int | None:
        """The token that must come next for the end tag to be written, if it has to be."""
        end, budget = self._end, self._thinking.budget
        written = next((size for size in range(len(end) - 1, 0, -1) if reasoning.endswith(end[:size])), 0)
        if budget is not None and num_reasoning >= budget:
            if num_reasoning == budget and (end in self._ids or not written):
                return self._first_token(b"\n")  # after a tag in the middle of a line, models start thinking again
            return self._ids.get(end) if end in self._ids else self._first_token(end[written:])
        # Left free, the tag's last token could run on into the answer, unseen by the grammar.
        return self._first_token(end[written:]) if self._has_grammar and written == len(end) - 1 else None

    def _first_token(self, text: bytes) -> int:
        """The longest token with which the text can begin."""
        return next(self._ids[text[:size]] for size in range(len(text), 0, -1) if text[:size] in self._ids)


@functools.lru_cache(4096)
def _decode_chunk(table: "LLTokenizer", tokens: bytes) -> bytes:
    return table.decode_bytes(np.frombuffer(tokens, np.int32).tolist())


@functools.lru_cache(4)
def _spellings(vocabulary: Vocabulary) -> tuple[Array, dict[bytes, int]]:
    """Each token's size in bytes, and the token that spells some bytes."""
    table = token_table(vocabulary)
    spellings = [table.decode_bytes([token]) for token in range(table.vocab_size)]
    return np.array([*map(len, spellings)]), {spelling: token for token, spelling in enumerate(spellings)}
