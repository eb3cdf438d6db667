"""Which tokens a grammar allows next."""

import zlib
from collections import OrderedDict
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rayspec.errors import RequestError
from rayspec.protocol import Array, Sampling, Vocabulary, shared_length
from rayspec.sampling.token_table import PARSER_LIMITS, token_table

if TYPE_CHECKING:
    from llguidance import LLMatcher

_AVERAGED_MASKS = 16
_MAX_MATCHERS = 1024  # one that was dropped is rebuilt from the request's tokens


@dataclass(slots=True)
class _Parse:
    matcher: "LLMatcher"
    consumed: list[int]


class Grammar:
    """A compiled grammar. Its token mask depends only on the output so far, so it cannot drift from the tokens.

    Each sequence's matcher is only a cache: it is wound back to what it shares with the output, and then forward.
    """

    def __init__(self, grammar: str, vocabulary: Vocabulary) -> None:
        from llguidance import LLMatcher, LLParserLimits

        self._end_tokens = vocabulary.end_tokens
        self._start = LLMatcher(token_table(vocabulary), grammar, log_level=0, limits=LLParserLimits(**PARSER_LIMITS))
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
            allowed = torch.frombuffer(bytearray(parse.matcher.compute_logit_bias()), dtype=torch.uint8)[:width]
            mask[: len(allowed)] = allowed == 0
        if parse.matcher.is_error():
            cause = parse.matcher.get_error().strip().partition("\n")[0]
            raise RequestError(f"The schema or grammar is too complex to follow here ({cause:.200}). Simplify it.")
        return mask

    def _parse(self, key: tuple[int, int], output: list[int]) -> _Parse:
        parse = self._parses.pop(key, None)
        kept = shared_length(parse.consumed, output) if parse else 0
        if parse is None or parse.matcher.is_error() or not parse.matcher.rollback(len(parse.consumed) - kept):
            parse, kept = _Parse(self._start.deep_copy(), []), 0
        parse.consumed = output[: kept + parse.matcher.try_consume_tokens(output[kept:])]
        self._parses[key] = parse
        if len(self._parses) > _MAX_MATCHERS:
            self._parses.popitem(last=False)
        return parse
