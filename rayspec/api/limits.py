"""How much one request may ask for, checked before the work that would grow with it."""

from rayspec.errors import ContextLengthError, RequestError
from rayspec.frontend.prompts import CHARACTERS_A_TOKEN, PromptEncoder

MAX_VALUES = 1 << 21  # in a body's JSON
MAX_KEYS = 300_000  # more than any vocabulary has tokens, for `logit_bias`
MAX_LISTS = 300_000  # and objects
MAX_NESTING = 100
MAX_CHOICES = 128
MAX_SEQUENCES = 4096  # prompts times n
MAX_MESSAGES = 1 << 14
MAX_TOOLS = 512
MAX_PROMPT_TOKENS = 1 << 21  # of all its prompts
MAX_PROMPT_LOGPROBS = 1 << 21  # values, over all its choices

_TEXT_CHARACTERS = 1 << 21
_PART_CHARACTERS = 1 << 16
_CUT_TOKENS = 256  # far more than cutting a text in two can add to its tokens


class BoundedTokenizer:
    """Tokenizes texts of any size, and refuses one that is too long after little work."""

    def __init__(self, encoder: PromptEncoder) -> None:
        self._encoder = encoder
        self._context = encoder.max_model_len
        self._longest_text = max(_TEXT_CHARACTERS, CHARACTERS_A_TOKEN * self._context)

    def encode(self, text: str, add_special_tokens: bool, must_fit: bool) -> list[int]:
        """Tokenize a text. With `must_fit`, a long one is refused as soon as it is known to exceed the context."""
        if must_fit and len(text) > _PART_CHARACTERS and self._overflows(text):
            raise ContextLengthError(
                f"This model's maximum context length is {self._context} tokens, and the prompt has more, in "
                f"{len(text)} characters. Shorten the prompt."
            )
        if len(text) > self._longest_text:
            raise RequestError(
                f"The text has {len(text)} characters, and the limit for one is {self._longest_text}. Split it."
            )
        return self._encoder.encode_text(text, add_special_tokens)

    def _overflows(self, text: str) -> bool:
        tokens = 0
        for start in range(0, min(len(text), self._longest_text), _PART_CHARACTERS):
            tokens += len(self._encoder.encode_text(text[start : start + _PART_CHARACTERS], False)) - _CUT_TOKENS
            if tokens > self._context:
                return True
        return False
