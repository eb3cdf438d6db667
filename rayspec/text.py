"""Turns output tokens into text as they arrive, and finds stop strings in it."""

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from rayspec.protocol import Submission

_CONTEXT_TOKENS = 4  # of the prompt: a token's leading space can depend on what precedes it
_UNFINISHED = "\ufffd"


class TextStream:
    """The pieces from `take` join to the same text however the tokens were grouped."""

    def __init__(self, tokenizer: Tokenizer, submission: Submission) -> None:
        self._tokenizer = tokenizer
        self._skip_special = submission.skip_special_tokens
        self._stops = submission.stop
        self._include_stop = submission.include_stop_str_in_output
        self._longest_stop = max(map(len, self._stops), default=0)
        context = submission.prompt[-_CONTEXT_TOKENS:]
        if tokenizer.decode(context, self._skip_special).endswith(_UNFINISHED):
            context = []
        self._stream = DecodeStream(context, self._skip_special)
        self._undecoded: list[int] = []  # tokens that end inside a character
        self._unsent = ""

    def push(self, token: int, may_stop: bool) -> bool:
        known = len(self._unsent)
        self._unsent += self._decode(token)
        if not (may_stop and self._stops):
            return False
        found = [(self._unsent.find(stop, max(0, known - len(stop) + 1)), len(stop)) for stop in self._stops]
        ends = [(start + length, start) for start, length in found if start >= 0]
        if ends:
            end, start = min(ends)
            self._unsent = self._unsent[: end if self._include_stop else start]
        return bool(ends)

    def take(self, final: bool) -> str:
        if final and self._undecoded:
            self._unsent += self._tokenizer.decode(self._undecoded, self._skip_special)
            self._undecoded = []
        cut = len(self._unsent) if final else self._possible_stop_start()
        text, self._unsent = self._unsent[:cut], self._unsent[cut:]
        return text

    def _possible_stop_start(self) -> int:
        for start in range(max(0, len(self._unsent) - self._longest_stop + 1), len(self._unsent)):
            tail = self._unsent[start:]
            if any(stop.startswith(tail) for stop in self._stops):
                return start
        return len(self._unsent)

    def _decode(self, token: int) -> str:
        self._undecoded.append(token)
        try:
            piece = self._stream.step(self._tokenizer, token)
        except Exception:  # tokenizers raises nothing narrower when a token rewrites text already given out
            self._stream = DecodeStream([], self._skip_special)
            piece = self._tokenizer.decode(self._undecoded, self._skip_special)
        if piece:
            self._undecoded = []
        return piece or ""
