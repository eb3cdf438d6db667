"""What the front end and the workers must agree on about llguidance."""

import functools
import json
import logging
from typing import TYPE_CHECKING, Any

from rayspec.errors import RequestError
from rayspec.protocol import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLTokenizer

logger = logging.getLogger("rayspec")

# An optional property takes four items of a parser's row, so the default of 2,000 would allow only 500 of them.
PARSER_LIMITS: dict[str, Any] = {"max_items_in_row": 10_000, "verbose_errors": False}


@functools.lru_cache(4)
def token_table(vocabulary: Vocabulary) -> "LLTokenizer":
    """Build llguidance's table of each token's bytes."""
    from llguidance import LLTokenizer

    try:
        return LLTokenizer(vocabulary.tokenizer, eos_token=list(vocabulary.end_tokens) or None)
    except ValueError as error:
        raise RequestError(f"This model's tokenizer cannot be used for this request ({error}).") from None


@functools.lru_cache(4)
def special_tokens(vocabulary: Vocabulary) -> frozenset[int]:
    """Return the tokens that the tokenizer itself marks as special. llguidance counts more tokens as special."""
    added_tokens = json.loads(vocabulary.tokenizer)["added_tokens"]
    return frozenset(token["id"] for token in added_tokens if token["special"])


def load_token_table(vocabulary: Vocabulary) -> None:
    """Build the token table before serving, since that holds Python's global lock and would pause every stream."""
    try:
        token_table(vocabulary)
    except RequestError:
        logger.warning("Requests that need a table of this tokenizer's tokens will be refused.", exc_info=True)
