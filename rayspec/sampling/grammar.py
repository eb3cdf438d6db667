"""Which tokens a grammar allows next."""

import zlib
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rayspec.errors import RequestError
from rayspec.protocol import Array, Sampling, Vocabulary, shared_length
from rayspec.sampling.token_table import PARSER_LIMITS, special_tokens, token_table

if TYPE_CHECKING:
    from llguidance import LLMatcher

_AVERAGED_MASKS = 16
_MAX_MATCHERS = 1024  # one that was dropped is rebuilt from the request's tokens


@dataclass(slots=True)
class _Parse:
    matcher: "LLMatcher"
    consumed: list[int] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)  # For each of those tokens, how many the matcher has taken.


class Grammar:
    """A compiled grammar. Its token mask depends only on the output so far, so it cannot drift from the tokens.

    Each sequence's matcher is only a cache: it is wound back to what it shares with the output, and then forward.

    Where a grammar leaves only one text, llguidance forces the tokens that the tokenizer makes of that text. Those can
    include an added token such as <think>, which llguidance then refuses, because it takes every added token in angle
    brackets for a special one. The matcher is given such a token's text in ordinary tokens instead.
    """

    def __init__(self, grammar: str, vocabulary: Vocabulary) -> None:
        from llguidance import LLMatcher, LLParserLimits

        self._end_tokens = vocabulary.end_tokens
        self._table = token_table(vocabulary)
        self._vocabulary = vocabulary
        self._start = LLMatcher(self._table, grammar, log_level=0, limits=LLParserLimits(**PARSER_LIMITS))
        self._parses: OrderedDict[tuple[int, int], _Parse] = OrderedDict()
        self.mean_seconds = 0.0  # of its latest masks

    def note_seconds(self, seconds: float) -> None:
        self.mean_seconds += (seconds - self.mean_seconds) / _AVERAGED_MASKS

    def forbidden(self, sampling: Sampling, history: Array, width: int, skipped: int = 0) -> Tensor:
        """Return a [width] mask of the tokens that cannot come next. It is all true if the output broke the grammar.

        The grammar begins after the output's first `skipped` tokens.
        """
        if len(history) > sampling.prompt_length and history[-1] in self._end_tokens:
            return torch.zeros(width, dtype=torch.bool)  # a sample after a drafted end is never used
        output, mask = history[sampling.prompt_length + skipped :].tolist(), torch.ones(width, dtype=torch.bool)
        parse = self._parse((sampling.seed, zlib.crc32(history[: sampling.prompt_length].data)), output)
        if len(parse.consumed) == len(output):
            biases = parse.matcher.compute_logit_bias()
            allowed = torch.frombuffer(bytearray(biases), dtype=torch.uint8)[:width]
            mask[: len(allowed)] = allowed == 0
            for token in self._end_tokens:
                if biases[token] and not parse.matcher.is_accepting():
                    self._require_complete_after(parse.matcher, token)
        if parse.matcher.is_error():
            cause = parse.matcher.get_error().strip().partition("\n")[0]
            raise RequestError(f"The schema or grammar is too complex to follow here ({cause:.200}). Simplify it.")
        return mask

    def _parse(self, key: tuple[int, int], output: list[int]) -> _Parse:
        parse = self._parses.pop(key, None)
        if parse is None or not _wind_back(parse, output):
            parse = _Parse(self._start.deep_copy())
        self._wind_forward(parse, output)
        self._parses[key] = parse
        if len(self._parses) > _MAX_MATCHERS:
            self._parses.popitem(last=False)
        return parse

    def _wind_forward(self, parse: _Parse, output: list[int]) -> None:
        """Consume as much of the output as the grammar allows."""
        while rest := output[len(parse.consumed) :]:
            count = parse.matcher.try_consume_tokens(rest)
            parse.consumed += rest[:count]
            parse.steps += [1] * count
            if count == len(rest):
                return
            refused = rest[count]
            spelling = self._spelling_if_forced(parse.matcher, refused)
            if not spelling:
                return
            if refused in special_tokens(self._vocabulary):
                raise self._special_token_error(refused)
            parse.matcher.consume_tokens(spelling)
            parse.consumed.append(refused)
            parse.steps.append(len(spelling))

    def _require_complete_after(self, matcher: "LLMatcher", end_token: int) -> None:
        """Refuse to force an end token for the sake of its text, unless that text completes the grammar."""
        spelling = self._spelling_if_forced(matcher, end_token)
        if not spelling:
            return
        after = matcher.deep_copy()
        after.consume_tokens(spelling)
        if not after.is_accepting():
            raise self._special_token_error(end_token)

    def _spelling_if_forced(self, matcher: "LLMatcher", token: int) -> list[int]:
        """If the matcher forces this token for the sake of its text, return that text in ordinary tokens."""
        if matcher.compute_ff_tokens()[:1] != [token]:
            return []
        spelling = self._table.greedy_tokenize(self._table.decode_str([token]))
        if matcher.validate_tokens(spelling) < len(spelling):
            return []
        return spelling

    def _special_token_error(self, token: int) -> RequestError:
        return RequestError(
            f"The schema or grammar demands the text {self._table.decode_str([token])}, which is a special token of "
            "this model, and so cannot be part of an answer. Remove it."
        )


def _wind_back(parse: _Parse, output: list[int]) -> bool:
    """Undo the tokens that the output does not begin with. Returns False if the matcher cannot be used again."""
    kept = shared_length(parse.consumed, output)
    if parse.matcher.is_error() or not parse.matcher.rollback(sum(parse.steps[kept:])):
        return False
    del parse.consumed[kept:]
    del parse.steps[kept:]
    return True
