"""Finds the tokens that a grammar allows next, with llguidance."""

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

# A grammar's mean time for a mask is a moving average over about this many masks.
_AVERAGED_MASKS = 16

# A grammar keeps at most this many sequences' matchers. A matcher that was dropped is rebuilt from its tokens.
_MAX_MATCHERS = 1024


@dataclass(slots=True)
class _Parse:
    """One sequence's matcher, and the tokens of the answer that the matcher has consumed."""

    matcher: "LLMatcher"
    consumed: list[int] = field(default_factory=list)
    # For each consumed token, the number of tokens that the matcher was given. An added token can take several.
    matcher_token_counts: list[int] = field(default_factory=list)


class Grammar:
    """A compiled grammar. Its token mask depends only on the answer so far, so the mask cannot drift from the tokens.

    A sequence's matcher is only a cache. For each mask, the matcher is rolled back to the prefix that it shares with
    the answer, and then consumes the rest of the answer.

    Where a grammar leaves only one text, llguidance forces the tokens that the tokenizer makes of that text. Those can
    include an added token such as <think>, which llguidance then refuses, because it takes every added token in angle
    brackets for a special token. The matcher is given such a token's text in ordinary tokens instead.
    """

    def __init__(self, grammar: str, vocabulary: Vocabulary) -> None:
        from llguidance import LLMatcher, LLParserLimits

        self.mean_mask_seconds = 0.0
        self._vocabulary = vocabulary
        self._token_table = token_table(vocabulary)
        limits = LLParserLimits(**PARSER_LIMITS)
        self._initial_matcher = LLMatcher(self._token_table, grammar, log_level=0, limits=limits)

        # A sequence is known by its seed and its prompt's checksum. The least recently used parse is first.
        self._parses: OrderedDict[tuple[int, int], _Parse] = OrderedDict()

    def record_mask_time(self, seconds: float) -> None:
        self.mean_mask_seconds += (seconds - self.mean_mask_seconds) / _AVERAGED_MASKS

    def forbidden(self, sampling: Sampling, history: Array, vocab_size: int, answer_start: int = 0) -> Tensor:
        """Mark the tokens that cannot come next: bool [vocab_size]. If the answer breaks the grammar, all are marked.

        `history` is the prompt and the generated tokens. The grammar begins after `answer_start` generated tokens.
        Raises `RequestError` if the grammar cannot be followed.
        """
        prompt_length = sampling.prompt_length
        has_ended = len(history) > prompt_length and history[-1] in self._vocabulary.end_tokens
        if has_ended:
            # The end token was drafted, and the sample after an end token is never used.
            return torch.zeros(vocab_size, dtype=torch.bool)

        answer = history[prompt_length + answer_start :].tolist()
        sequence_key = (sampling.seed, zlib.crc32(history[:prompt_length].data))
        parse = self._parse(sequence_key, answer)

        is_forbidden = torch.ones(vocab_size, dtype=torch.bool)
        follows_grammar = len(parse.consumed) == len(answer)
        if follows_grammar:
            allowed_bytes = parse.matcher.compute_logit_bias()  # A token's byte is zero if the token is forbidden.
            allowed = torch.frombuffer(bytearray(allowed_bytes), dtype=torch.uint8)[:vocab_size]
            is_forbidden[: len(allowed)] = allowed == 0
            for end_token in self._vocabulary.end_tokens:
                if allowed_bytes[end_token] and not parse.matcher.is_accepting():
                    self._require_complete_after(parse.matcher, end_token)

        if parse.matcher.is_error():
            cause, _, _ = parse.matcher.get_error().strip().partition("\n")
            raise RequestError(f"The schema or grammar is too complex to follow here ({cause:.200}). Simplify it.")
        return is_forbidden

    def _parse(self, sequence_key: tuple[int, int], answer: list[int]) -> _Parse:
        """Return the sequence's parse, after it has consumed as much of the answer as the grammar allows."""
        parse = self._parses.pop(sequence_key, None)
        if parse is None or not _roll_back(parse, answer):
            parse = _Parse(self._initial_matcher.deep_copy())
        self._consume(parse, answer)

        self._parses[sequence_key] = parse
        if len(self._parses) > _MAX_MATCHERS:
            self._parses.popitem(last=False)
        return parse

    def _consume(self, parse: _Parse, answer: list[int]) -> None:
        """Give the matcher the rest of the answer, up to the first token that the grammar does not allow."""
        while len(parse.consumed) < len(answer):
            new_tokens = answer[len(parse.consumed) :]
            num_accepted = parse.matcher.try_consume_tokens(new_tokens)
            parse.consumed += new_tokens[:num_accepted]
            parse.matcher_token_counts += [1] * num_accepted
            if num_accepted == len(new_tokens):
                return

            # The matcher may have refused an added token that it has forced itself. See the class's docstring.
            refused_token = new_tokens[num_accepted]
            spelling = self._spelling_if_forced(parse.matcher, refused_token)
            if not spelling:
                return
            if refused_token in special_tokens(self._vocabulary):
                raise self._special_token_error(refused_token)
            parse.matcher.consume_tokens(spelling)
            parse.consumed.append(refused_token)
            parse.matcher_token_counts.append(len(spelling))

    def _require_complete_after(self, matcher: "LLMatcher", end_token: int) -> None:
        """Refuse to force an end token for the sake of its text, unless that text completes the grammar."""
        spelling = self._spelling_if_forced(matcher, end_token)
        if not spelling:
            return

        trial_matcher = matcher.deep_copy()
        trial_matcher.consume_tokens(spelling)
        if not trial_matcher.is_accepting():
            raise self._special_token_error(end_token)

    def _spelling_if_forced(self, matcher: "LLMatcher", token: int) -> list[int]:
        """If the matcher forces this token for the sake of its text, return that text in ordinary tokens."""
        forced_tokens = matcher.compute_ff_tokens()
        if forced_tokens[:1] != [token]:
            return []

        text = self._token_table.decode_str([token])
        spelling = self._token_table.greedy_tokenize(text)
        if matcher.validate_tokens(spelling) < len(spelling):
            return []
        return spelling

    def _special_token_error(self, token: int) -> RequestError:
        text = self._token_table.decode_str([token])
        return RequestError(
            f"The schema or grammar demands the text {text}, which is a special token of this model, and so cannot be "
            "part of an answer. Remove it."
        )


def _roll_back(parse: _Parse, answer: list[int]) -> bool:
    """Undo the consumed tokens that the answer does not begin with. Returns False if the matcher is unusable."""
    if parse.matcher.is_error():
        return False

    num_kept = shared_length(parse.consumed, answer)
    num_to_undo = sum(parse.matcher_token_counts[num_kept:])
    if not parse.matcher.rollback(num_to_undo):
        return False

    del parse.consumed[num_kept:]
    del parse.matcher_token_counts[num_kept:]
    return True
