"""Turns output tokens into text as they arrive, and finds stop strings in it."""

import logging

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from rayspec.frontend.parsers.content_finder import ContentFinder
from rayspec.protocol import EngineOutput, EngineRequest, Stats

logger = logging.getLogger("rayspec")

# A token's leading space can depend on the tokens before it, so decoding starts with this many of the prompt's tokens.
_CONTEXT_TOKENS = 4
# Decoded text ends with this character if its tokens end in the middle of a character.
_UNFINISHED = "\ufffd"
# Marks are surrogates, because neither decoded text nor a stop string can contain a surrogate.
_MARKS = range(0xD800, 0xE000)


class Detokenizer:
    """Gives the text that each token adds."""

    def __init__(self, tokenizer: Tokenizer, context: list[int], skip_special: bool) -> None:
        self._tokenizer = tokenizer
        self._skip_special = skip_special
        if tokenizer.decode(context, skip_special).endswith(_UNFINISHED):
            context = []
        self._stream = DecodeStream(context, skip_special)
        self._undecoded: list[int] = []  # These tokens end in the middle of a character.

    @classmethod
    def of_answer(cls, tokenizer: Tokenizer, request: EngineRequest) -> "Detokenizer":
        context = request.prompt[-_CONTEXT_TOKENS:] if request.continues_prompt else []
        return cls(tokenizer, context, request.skip_special_tokens)

    def step(self, token: int) -> str:
        self._undecoded.append(token)
        try:
            piece = self._stream.step(self._tokenizer, token)
        except Exception:  # tokenizers raises nothing narrower when a token rewrites text that it has given out.
            logger.debug("Token %d rewrites earlier text, so it is decoded by itself.", token, exc_info=True)
            self._stream = DecodeStream([], self._skip_special)
            piece = self._tokenizer.decode(self._undecoded, self._skip_special)
        if piece:
            self._undecoded = []
        return piece or ""

    def flush(self) -> str:
        """Return the text of the tokens that are held back because they end inside a character."""
        if not self._undecoded:
            return ""
        text = self._tokenizer.decode(self._undecoded, self._skip_special)
        self._undecoded = []
        return text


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
        self._marks: dict[int, str] = {}  # This maps a mark's code point to its special token's text.
        self._content_finder: ContentFinder | None = None
        if request.stop and request.reasoning_tags:
            self._content_finder = ContentFinder(request.reasoning_tags)
        self._passed = ""  # This unsent text can be no part of a stop string. It comes before `_unsent`.
        self._unsent = ""
        self.stop_string: str | None = None  # This is the stop string that was found.

    def push(self, token: int, may_stop: bool) -> bool:
        """Add a token. Returns True if it completes a stop string."""
        text = self._detokenizer.step(token) or self._mark(token)
        return self._add(text, may_stop, final=False)

    def finish(self, may_stop: bool) -> bool:
        """End the answer. Returns True if text that could have opened the reasoning now completes a stop string."""
        stopped = self._add("", may_stop, final=True)
        self._content_finder = None
        return stopped

    def take(self, final: bool) -> str:
        """Return the new text that is safe to show."""
        if final:
            self._unsent += self._detokenizer.flush()
            cut = len(self._unsent)
        else:
            cut = self._possible_stop_start()

        text = self._passed + self._unsent[:cut]
        self._passed = ""
        self._unsent = self._unsent[cut:]
        if self._marks:
            text = text.translate(dict.fromkeys(self._marks))  # Mapping a character to None deletes it.
        return text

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
        """Add text in which stop strings count. If the text completes one, cut the text there and return True."""
        num_searched = len(self._unsent)
        self._unsent += text
        if not may_stop:
            return False

        matches = []
        for stop in self._stops:
            start = self._unsent.find(stop, max(0, num_searched - len(stop) + 1))
            if start >= 0:
                matches.append((start + len(stop), start))
        if not matches:
            return False

        # The stop string that ends first wins, and among those the longest.
        end, start = min(matches)
        self.stop_string = self._unsent[start:end].translate(self._marks)
        self._unsent = self._unsent[:start]
        if self._include_stop:
            self._unsent += self.stop_string
        return True

    def _possible_stop_start(self) -> int:
        """Return the index from which the unsent text could still grow into a stop string."""
        earliest = max(0, len(self._unsent) - self._longest_stop + 1)
        for start in range(earliest, len(self._unsent)):
            tail = self._unsent[start:]
            if any(stop.startswith(tail) for stop in self._stops):
                return start
        return len(self._unsent)

    def _mark(self, token: int) -> str:
        """Return the mark for a token that added no text, if it is a special token that a stop string spells."""
        if not self._stops or not self._skip_special:
            return ""
        if self._tokenizer.decode([token], skip_special_tokens=True):
            return ""

        special = self._tokenizer.decode([token], skip_special_tokens=False)
        for code, text in self._marks.items():
            if text == special:
                return chr(code)

        # Each mark adds a stop string, so a limit on the stop strings also keeps the marks within their range.
        spelling_stops = [stop for stop in self._stops if special and special in stop]
        if not spelling_stops or len(self._stops) > len(_MARKS):
            return ""
        code = _MARKS[len(self._marks)]
        self._marks[code] = special
        self._stops = self._stops + [stop.replace(special, chr(code)) for stop in spelling_stops]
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
        was_running = output.finish_reason is None
        count = self._push(output)
        if self._text.stop_string is not None:
            self._cut(output, count)
        output.text = self._text.take(final=output.finish_reason is not None)
        if not output.finish_reason:
            output.stats = None
        return was_running and output.finish_reason is not None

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

    def _cut(self, output: EngineOutput, num_kept: int) -> None:
        """Make an output the last, and drop its tokens after the stop string."""
        stats = output.stats or Stats()
        stats.generated_tokens = self.num_tokens
        # The tokens past the cut count as rejected. The first token comes from the prefill, and not from a round.
        stats.rounds = min(stats.rounds, self.num_tokens - 1)
        stats.accepted_tokens = min(stats.accepted_tokens, self.num_tokens - 1)
        if output.drafter_tokens:
            stats.drafter_tokens -= len(output.token_ids) - num_kept

        output.stats = stats
        output.finish_reason = "stop"
        output.stop_string = self._text.stop_string
        output.error = None
        output.token_ids = output.token_ids[:num_kept]
        if output.logprobs:
            output.logprobs = output.logprobs[:num_kept]
