"""Turns output tokens into text as they arrive, and finds stop strings in it."""

import logging

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from rayspec.frontend.parsers.content_finder import ContentFinder
from rayspec.protocol import EngineOutput, EngineRequest, Stats

logger = logging.getLogger("rayspec")

_CONTEXT_TOKENS = 4  # of the prompt: a token's leading space can depend on what precedes it
_UNFINISHED = "\ufffd"
_MARKS = range(0xD800, 0xE000)  # surrogates, which neither decoded text nor a stop string can hold


class Detokenizer:
    """Gives the text that each token adds."""

    def __init__(self, tokenizer: Tokenizer, context: list[int], skip_special: bool) -> None:
        self._tokenizer = tokenizer
        self._skip_special = skip_special
        if tokenizer.decode(context, skip_special).endswith(_UNFINISHED):
            context = []
        self._stream = DecodeStream(context, skip_special)
        self._undecoded: list[int] = []  # tokens that end inside a character

    @classmethod
    def of_answer(cls, tokenizer: Tokenizer, request: EngineRequest) -> "Detokenizer":
        context = request.prompt[-_CONTEXT_TOKENS:] if request.continues_prompt else []
        return cls(tokenizer, context, request.skip_special_tokens)

    def step(self, token: int) -> str:
        self._undecoded.append(token)
        try:
            piece = self._stream.step(self._tokenizer, token)
        except Exception:  # tokenizers raises nothing narrower when a token rewrites text already given out
            logger.debug("Token %d rewrites earlier text, so it is decoded by itself.", token, exc_info=True)
            self._stream = DecodeStream([], self._skip_special)
            piece = self._tokenizer.decode(self._undecoded, self._skip_special)
        if piece:
            self._undecoded = []
        return piece or ""

    def flush(self) -> str:
        """Return the text of the tokens that are held back because they end inside a character."""
        undecoded, self._undecoded = self._undecoded, []
        return self._tokenizer.decode(undecoded, self._skip_special) if undecoded else ""


class TextStream:
    """Turns an answer's tokens into text, and finds its stop strings, with the same result however they are grouped.

    A stop string can spell a special token that the text leaves out. A mark (a placeholder character) then stands in
    for that token, in the unsent text and in a copy of the stop string.

    If the request has reasoning tags, stop strings are looked for only in the content.
    """

    def __init__(self, tokenizer: Tokenizer, request: EngineRequest) -> None:
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer.of_answer(tokenizer, request)
        self._skip_special = request.skip_special_tokens
        self._stops = request.stop
        self._include_stop = request.include_stop_str_in_output
        self._longest_stop = max(map(len, self._stops), default=0)
        self._marks: dict[int, str] = {}  # from a mark's code point to its special token's text
        self._content_finder: ContentFinder | None = None
        if request.stop and request.reasoning_tags:
            self._content_finder = ContentFinder(request.reasoning_tags)
        self._passed = ""  # Unsent text that can be no part of a stop string. It comes before `_unsent`.
        self._unsent = ""
        self.stop_string: str | None = None  # the one that was found

    def push(self, token: int, may_stop: bool) -> bool:
        """Add a token. Returns True if it completes a stop string."""
        return self._add(self._detokenizer.step(token) or self._mark(token), may_stop, final=False)

    def finish(self, may_stop: bool) -> bool:
        """End the answer. Returns True if text that could have opened the reasoning now completes a stop string."""
        stopped = self._add("", may_stop, final=True)
        self._content_finder = None
        return stopped

    def take(self, final: bool) -> str:
        """Return the new text that is safe to show."""
        if final:
            self._unsent += self._detokenizer.flush()
        cut = len(self._unsent) if final else self._possible_stop_start()
        text = self._passed + self._unsent[:cut]
        self._passed = ""
        self._unsent = self._unsent[cut:]
        return text.translate(dict.fromkeys(self._marks)) if self._marks else text

    def _add(self, text: str, may_stop: bool, final: bool) -> bool:
        if self._content_finder is None:
            return self._add_content(text, may_stop)
        for span in self._content_finder.feed(text, final):
            if not span.is_content:
                self._passed += self._unsent + span.text
                self._unsent = ""
            elif self._add_content(span.text, may_stop):
                return True
        return False

    def _add_content(self, text: str, may_stop: bool) -> bool:
        known = len(self._unsent)
        self._unsent += text
        if not (may_stop and self._stops):
            return False
        found = [(self._unsent.find(stop, max(0, known - len(stop) + 1)), len(stop)) for stop in self._stops]
        ends = [(start + length, start) for start, length in found if start >= 0]
        if ends:
            end, start = min(ends)
            self.stop_string = self._unsent[start:end].translate(self._marks)
            self._unsent = self._unsent[:start] + self.stop_string * self._include_stop
        return bool(ends)

    def _possible_stop_start(self) -> int:
        for start in range(max(0, len(self._unsent) - self._longest_stop + 1), len(self._unsent)):
            tail = self._unsent[start:]
            if any(stop.startswith(tail) for stop in self._stops):
                return start
        return len(self._unsent)

    def _mark(self, token: int) -> str:
        """The mark for a token that added no text, if it is a special token that a stop string spells."""
        if not (self._stops and self._skip_special) or self._tokenizer.decode([token], True):
            return ""
        special = self._tokenizer.decode([token], False)
        if known := next((code for code, text in self._marks.items() if text == special), None):
            return chr(known)
        spelling = [stop for stop in self._stops if special and special in stop]
        if not spelling or len(self._stops) > len(_MARKS):  # each mark adds a stop string, so this bounds both
            return ""
        code = _MARKS[len(self._marks)]
        self._marks[code] = special
        self._stops = self._stops + [stop.replace(special, chr(code)) for stop in spelling]
        return chr(code)


class OutputProcessor:
    """Adds the text to one request's outputs, and ends the request at a stop string.

    The engine may have run past the stop string by then. The cut depends on the tokens alone, so that never shows.
    """

    def __init__(self, tokenizer: Tokenizer, request: EngineRequest) -> None:
        self.num_tokens = 0
        self._request = request
        self._text = TextStream(tokenizer, request)

    def process(self, output: EngineOutput) -> bool:
        """Complete the output in place. Returns True if that ends a request which the engine is still running."""
        running = output.finish_reason is None
        count = self._push(output)
        if self._text.stop_string is not None:
            self._cut(output, count)
        output.text = self._text.take(final=output.finish_reason is not None)
        output.stats = output.stats if output.finish_reason else None
        return running and output.finish_reason is not None

    def _push(self, output: EngineOutput) -> int:
        """Add the output's tokens to the text, up to one that completes a stop string. Returns their number."""
        has_stop_token = output.finish_reason == "stop"
        tokens = output.token_ids[:-1] if has_stop_token else output.token_ids
        for count, token in enumerate(tokens, 1):
            self.num_tokens += 1
            if self._text.push(token, self._may_stop):
                return count
        if output.finish_reason:
            self._text.finish(self._may_stop and output.finish_reason in ("stop", "length"))
        if has_stop_token and self._request.include_stop_str_in_output and self._text.stop_string is None:
            self._text.push(output.token_ids[-1], may_stop=False)
        return len(tokens)

    @property
    def _may_stop(self) -> bool:
        return self.num_tokens > self._request.sampling.min_tokens

    def _cut(self, output: EngineOutput, count: int) -> None:
        output.finish_reason, output.error, output.stats = "stop", None, output.stats or Stats()
        output.stop_string, output.stats.generated_tokens = self._text.stop_string, self.num_tokens
        # The tokens past the cut count as rejected. The first token is never a draft's, nor a round's.
        output.stats.rounds = min(output.stats.rounds, self.num_tokens - 1)
        output.stats.accepted_tokens = min(output.stats.accepted_tokens, self.num_tokens - 1)
        output.stats.drafter_tokens -= (len(output.token_ids) - count) * bool(output.drafter_tokens)
        output.token_ids, output.logprobs = output.token_ids[:count], output.logprobs and output.logprobs[:count]
