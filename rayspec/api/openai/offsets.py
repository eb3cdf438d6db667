"""Where each token starts in the text that a completion returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer

from rayspec.frontend.detokenizer import Detokenizer

_REPLACEMENT_CHARACTER = "\ufffd"


@dataclass(slots=True, frozen=True)
class Echo:
    """A prompt as it is returned before the answer. It has offsets only if logprobs were asked for."""

    text: str
    offsets: list[int]

    @classmethod
    def of_text(cls, tokenizer: Any, text: str, add_special_tokens: bool, with_offsets: bool) -> "Echo":
        """Make the echo of a text prompt. A token that the tokenizer added, such as BOS, has no width in the echo."""
        if not with_offsets:
            return cls(text, offsets=[])

        encoding = tokenizer(text, add_special_tokens=add_special_tokens, return_offsets_mapping=True, verbose=False)
        offsets = []
        previous_end = 0
        for start, end in encoding["offset_mapping"]:
            if end == 0:  # The tokenizer added this token.
                offsets.append(previous_end)
            else:  # A token's span can leave out its leading space, so the token starts where the last one ended.
                offsets.append(min(start, previous_end))
            previous_end = max(previous_end, end)
        return cls(text, offsets)

    @classmethod
    def of_tokens(cls, tokenizer: Tokenizer, token_ids: list[int], with_offsets: bool) -> "Echo":
        """Make the echo of a prompt that was given as token ids, or that was truncated."""
        text = tokenizer.decode(token_ids, skip_special_tokens=False)
        if not with_offsets:
            return cls(text, offsets=[])

        detokenizer = Detokenizer(tokenizer, [], False)
        return cls(text, TextOffsets(tokenizer, detokenizer).advance(token_ids))


class TextOffsets:
    """Finds where each token starts in the decoded text. The tokens of one character all start at that character."""

    def __init__(self, tokenizer: Tokenizer, detokenizer: Detokenizer, start: int = 0) -> None:
        self._tokenizer = tokenizer
        self._detokenizer = detokenizer
        self._text_length = start

    def advance(self, token_ids: Sequence[int]) -> list[int]:
        """Decode the next tokens, and return their offsets."""
        offsets = []
        for token_id in token_ids:
            new_text = self._detokenizer.step(token_id)
            offset = self._text_length

            # Earlier bytes that made no character come out with this token, ahead of the token's own text.
            if _REPLACEMENT_CHARACTER in new_text:
                own_text = self._tokenizer.decode([token_id], skip_special_tokens=False)
                if new_text.endswith(own_text):
                    offset += len(new_text) - len(own_text)

            offsets.append(offset)
            self._text_length += len(new_text)
        return offsets
