"""llguidance's view of a tokenizer, and its limits. The front end and the workers must use the same of both."""

import functools
import json
import logging
from typing import TYPE_CHECKING, Any

from rayspec.errors import RequestError
from rayspec.protocol import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLTokenizer

logger = logging.getLogger("rayspec")

# Each optional property of a schema takes four items in a row of the parser's chart. llguidance's default of 2,000
# items would allow only 500 such properties.
PARSER_LIMITS: dict[str, Any] = {"max_items_in_row": 10_000, "verbose_errors": False}


@functools.lru_cache(4)
def token_table(vocabulary: Vocabulary) -> "LLTokenizer":
    """Build llguidance's table of each token's bytes."""
    from llguidance import LLTokenizer

    end_tokens = None  # Without end tokens, llguidance finds them in the tokenizer.
    if vocabulary.end_tokens:
        end_tokens = list(vocabulary.end_tokens)

    try:
        return LLTokenizer(vocabulary.tokenizer, eos_token=end_tokens)
    except ValueError as error:
        raise RequestError(f"This model's tokenizer cannot be used for this request ({error}).") from None


@functools.lru_cache(4)
def special_tokens(vocabulary: Vocabulary) -> frozenset[int]:
    """Return the tokens that the tokenizer itself marks as special. llguidance counts more tokens as special."""
    added_tokens = json.loads(vocabulary.tokenizer)["added_tokens"]
    return frozenset(token["id"] for token in added_tokens if token["special"])


def load_token_table(vocabulary: Vocabulary) -> None:
    """Build the token table before serving. Building it holds the GIL, which would pause every stream."""
    try:
        token_table(vocabulary)
    except RequestError:
        logger.warning("Requests that need a table of this tokenizer's tokens will be refused.", exc_info=True)
