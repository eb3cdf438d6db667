"""How much one request may ask for. Each limit is checked before the work that would grow with it."""

from rayspec.errors import ContextLengthError, RequestError
from rayspec.frontend.prompts import MAX_CHARACTERS_PER_TOKEN, PromptEncoder

# These limits are on the JSON of a body.
MAX_VALUES = 1 << 21
MAX_KEYS = 300_000  # A `logit_bias` can have a key for each token, and no vocabulary has this many tokens.
MAX_CONTAINERS = 300_000  # A container is a list or an object.
MAX_NESTING = 100

# These limits are on what a body asks for.
MAX_CHOICES = 128
MAX_SEQUENCES = 4096  # A body has `n` sequences for each of its prompts.
MAX_MESSAGES = 1 << 14
MAX_TOOLS = 512
MAX_PROMPT_TOKENS = 1 << 21  # This counts the tokens of all the prompts.
MAX_PROMPT_LOGPROBS = 1 << 21  # This counts the values of all the choices.

_MAX_TEXT_CHARACTERS = 1 << 21  # A model with a very long context has a higher limit.
_CHUNK_CHARACTERS = 1 << 16
_MAX_TOKENS_PER_CUT = 256  # Cutting a text in two adds far fewer tokens than this.


class BoundedTokenizer:
    """Tokenizes texts of any size, and refuses a text that is too long after little work."""

    def __init__(self, encoder: PromptEncoder) -> None:
        self._encoder = encoder
        self.max_model_len = encoder.max_model_len
        self._max_characters = max(_MAX_TEXT_CHARACTERS, MAX_CHARACTERS_PER_TOKEN * encoder.max_model_len)

    def encode(self, text: str, add_special_tokens: bool, must_fit: bool) -> list[int]:
        """Tokenize a text. With `must_fit`, a long text is refused as soon as it is known to exceed the context."""
        if must_fit and len(text) > _CHUNK_CHARACTERS and self._exceeds_context(text):
            raise ContextLengthError(
                f"This model's maximum context length is {self.max_model_len} tokens, and the prompt has more, in "
                f"{len(text)} characters. Shorten the prompt."
            )
        if len(text) > self._max_characters:
            raise RequestError(
                f"The text has {len(text)} characters, and the limit for one is {self._max_characters}. Split it."
            )
        return self._encoder.encode_text(text, add_special_tokens)

    def _exceeds_context(self, text: str) -> bool:
        """Tokenize a text in chunks, and stop once a lower bound on its number of tokens exceeds the context."""
        min_num_tokens = 0
        end = min(len(text), self._max_characters)
        for start in range(0, end, _CHUNK_CHARACTERS):
            chunk = text[start : start + _CHUNK_CHARACTERS]
            token_ids = self._encoder.encode_text(chunk, add_special_tokens=False)
            min_num_tokens += len(token_ids) - _MAX_TOKENS_PER_CUT
            if min_num_tokens > self.max_model_len:
                return True
        return False
