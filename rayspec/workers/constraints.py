"""Which tokens a grammar allows next."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rayspec.grammar import token_table
from rayspec.protocol import Sampling, Vocabulary, shared_length

if TYPE_CHECKING:
    from llguidance import LLMatcher

_KEPT = 1024  # matchers; one that was dropped is rebuilt from the request's tokens


@dataclass(slots=True)
class _Parse:
    matcher: "LLMatcher"
    consumed: list[int]


class Constraints:
    """The mask is a function of the grammar and the output alone, so it cannot drift from the tokens.

    Matchers are only a cache: each is wound back to what it shares with the output, and then forward.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._parses: OrderedDict[tuple[str, int, int], _Parse] = OrderedDict()

    def forbidden(self, sampling: Sampling, history: list[int], width: int) -> Tensor:
        """[width] booleans. All are true after a token that the grammar does not allow."""
        if len(history) > sampling.prompt_length and history[-1] in self._vocabulary.end_tokens:
            return torch.zeros(width, dtype=torch.bool)  # a pick after a guessed end is never used
        mask = torch.ones(width, dtype=torch.bool)
        if matcher := self._matcher(sampling, history):
            allowed = torch.frombuffer(bytearray(matcher.compute_logit_bias()), dtype=torch.uint8)[:width]
            if not matcher.is_error():
                mask[: len(allowed)] = allowed == 0
        return mask

    def _matcher(self, sampling: Sampling, history: list[int]) -> "LLMatcher | None":
        from llguidance import LLMatcher

        grammar, output = sampling.grammar or "", history[sampling.prompt_length :]
        key = grammar, sampling.seed, hash(tuple(history[: sampling.prompt_length]))
        parse = self._parses.pop(key, None)
        kept = shared_length(parse.consumed, output) if parse else 0
        if parse is None or parse.matcher.is_error() or not parse.matcher.rollback(len(parse.consumed) - kept):
            parse, kept = _Parse(LLMatcher(token_table(self._vocabulary), grammar, log_level=0), []), 0
        parse.consumed = output[: kept + parse.matcher.try_consume_tokens(output[kept:])]
        self._parses[key] = parse
        if len(self._parses) > _KEPT:
            self._parses.popitem(last=False)
        return parse.matcher if len(parse.consumed) == len(output) else None
