"""Applies a request's logits processors to the logits of one position.

In this file, `logits` is one row: [vocabulary]. A mask forbids tokens by setting their logits to minus infinity.
A draft model's vocabulary can be smaller than the target's, so every function ignores token ids beyond the row.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from rayspec.errors import RequestError
from rayspec.protocol import Array, Sampling
from rayspec.sampling.logits_processors import LogitsProcessors
from rayspec.sampling.thinking import ThinkingState

# Without reasoning, a grammar begins at the output's first token.
_NO_REASONING = ThinkingState(answer_start=0)


@dataclass(slots=True)
class HostRow:
    """A position at which sampling needs work on the host, for a bias, a penalty or a mask."""

    sampling: Sampling  # The request's sampling parameters.
    position: int  # The position of the token to sample.
    history: Array  # Every token before that position, draft tokens included. It is empty unless the masks need it.
    processors: LogitsProcessors | None  # The request's logits processors. It is None if there are only penalties.
    grammar_error: str | None = None  # Why the grammar could not be followed, and so allowed no token.
    is_deferred: bool = False  # There was no time for the grammar's mask, so a later step must sample this position.

    @property
    def num_generated(self) -> int:
        """The length of the answer before this position."""
        return self.position - self.sampling.prompt_length

    @property
    def expected_mask_seconds(self) -> float:
        """The time that the row's masks are likely to take. Only a grammar takes any time to speak of."""
        if self.processors is None or self.processors.grammar is None:
            return 0.0
        return self.processors.grammar.mean_mask_seconds


@dataclass(slots=True)
class _Mask:
    """What one setting forbids at one position."""

    setting: str  # The name under which the user knows the setting.
    apply: Callable[[Tensor], None]  # This forbids the tokens in a row of logits, in place.


def add_logit_bias(logits: Tensor, processors: LogitsProcessors) -> None:
    in_vocabulary = processors.biased_tokens < len(logits)
    tokens = _to_device_of(logits, processors.biased_tokens[in_vocabulary])
    biases = _to_device_of(logits, processors.biases[in_vocabulary])
    logits[tokens] += biases


def apply_masks(logits: Tensor, row: HostRow) -> None:
    """Forbid every token that the request's settings do not allow at this position."""
    for mask in _masks_at(row):
        mask.apply(logits)


def explain_dead_end(row: HostRow, vocab_size: int) -> str | None:
    """Say why the request's settings allow no token at this position. Returns None if they allow a token."""
    if row.grammar_error:
        return row.grammar_error

    logits = torch.zeros(vocab_size)
    num_allowed = vocab_size
    narrowing_settings: list[str] = []
    for mask in _masks_at(row):
        mask.apply(logits)
        num_left = int(logits.isfinite().sum())
        if num_left == 0:
            tokens = "every token"
            if narrowing_settings:
                tokens += " that is left by " + " and ".join(narrowing_settings)
            return f"{mask.setting}: after {row.num_generated} tokens of the answer, it forbids {tokens}. Loosen it."
        if num_left < num_allowed:
            narrowing_settings.append(mask.setting)
        num_allowed = num_left
    return None


def _masks_at(row: HostRow) -> list[_Mask]:
    """List the masks that hold at this position, in the order in which they must be applied."""
    processors = row.processors
    if processors is None:
        return []

    output = row.history[row.sampling.prompt_length :]
    thinking = _NO_REASONING
    if processors.thinking is not None:
        thinking = processors.thinking.phase(output)

    masks = []
    if len(processors.allowed_tokens):
        masks.append(_Mask("allowed_token_ids", partial(_allow_only, tokens=processors.allowed_tokens)))

    if thinking.forced_token is not None:
        masks.append(_Mask("thinking_token_budget", partial(_allow_only, tokens=torch.tensor([thinking.forced_token]))))
    elif processors.grammar is not None and thinking.answer_start is None:
        # The model may not end while it is reasoning, since the answer that the grammar promises is still to come.
        masks.append(_Mask("structured_outputs", partial(_forbid, tokens=processors.end_tokens)))
    elif processors.grammar is not None:
        masks.append(_Mask("structured_outputs", partial(_apply_grammar, row=row, thinking=thinking)))

    bad_tokens = processors.tokens_ending_bad_words(output)
    if bad_tokens:
        masks.append(_Mask("bad_words", partial(_forbid, tokens=torch.tensor(bad_tokens))))

    if row.num_generated < row.sampling.min_tokens:
        masks.append(_Mask("min_tokens", partial(_forbid_stop_tokens, processors=processors)))
    return masks


def _apply_grammar(logits: Tensor, row: HostRow, thinking: ThinkingState) -> None:
    """Forbid the tokens that the grammar does not allow next. If the grammar cannot be followed, forbid all tokens."""
    processors = row.processors
    assert processors is not None and processors.grammar is not None and thinking.answer_start is not None

    try:
        is_forbidden = processors.grammar.forbidden(row.sampling, row.history, len(logits), thinking.answer_start)
    except RequestError as error:
        row.grammar_error = str(error)
        logits.fill_(-math.inf)
        return

    if thinking.also_allowed:
        also_allowed = [token for token in thinking.also_allowed if token < len(logits)]
        is_forbidden[also_allowed] = False
    is_forbidden = _to_device_of(logits, is_forbidden)

    is_start_of_answer = row.num_generated == thinking.answer_start
    if processors.call_openings and is_start_of_answer:
        _raise_json_openings(logits, is_forbidden, other_openings=processors.call_openings + thinking.also_allowed)
    logits.masked_fill_(is_forbidden, -math.inf)


def _raise_json_openings(logits: Tensor, is_forbidden: Tensor, other_openings: list[int]) -> None:
    """Where an answer is either a tool call or JSON, raise the JSON's first tokens to the best logit of any text.

    A model that is done with its tools wants to write a sentence. With the sentence forbidden, a call and JSON are
    both so unlikely that chance would choose between them, and an agent would repeat its call for ever.
    `other_openings` are the tokens that begin something other than text, such as a call.
    """
    text_logits = logits.clone()
    _forbid(text_logits, torch.tensor(other_openings))
    json_logits = text_logits.masked_fill(is_forbidden, -math.inf)

    boost = text_logits.max() - json_logits.max()
    opens_json = json_logits > -math.inf
    logits.copy_(torch.where(opens_json, logits + boost, logits))


def _forbid_stop_tokens(logits: Tensor, processors: LogitsProcessors) -> None:
    """Forbid the stop tokens, unless a grammar has left nothing else: a complete structure outranks `min_tokens`."""
    if processors.grammar is None:
        _forbid(logits, processors.stop_tokens)
        return

    without_stops = logits.clone()
    _forbid(without_stops, processors.stop_tokens)
    has_other_token = without_stops.max() > -math.inf  # This stays a tensor, so the host does not wait for the device.
    logits.copy_(torch.where(has_other_token, without_stops, logits))


def _forbid(logits: Tensor, tokens: Tensor) -> None:
    logits.index_fill_(0, _indices_into(logits, tokens), -math.inf)


def _allow_only(logits: Tensor, tokens: Tensor) -> None:
    indices = _indices_into(logits, tokens)
    allowed_logits = logits[indices]
    logits.fill_(-math.inf)
    logits[indices] = allowed_logits


def _indices_into(logits: Tensor, tokens: Tensor) -> Tensor:
    """Return those of the tokens that the row has a logit for, on the row's device."""
    return _to_device_of(logits, tokens[tokens < len(logits)])


def _to_device_of(logits: Tensor, values: Tensor) -> Tensor:
    return values.to(logits.device, non_blocking=True)
