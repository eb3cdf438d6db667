"""Logprobs in the shapes that clients read."""

from collections.abc import Sequence

from rayspec.api.bodies import Json
from rayspec.protocol import Logprob, Vocabulary
from rayspec.sampling.token_table import token_table

_MIN_LOGPROB = -9999.0  # JSON has no minus infinity.


class LogprobWriter:
    """Writes logprobs with each token as its text or, with `as_token_ids`, as `token_id:N`."""

    def __init__(self, vocabulary: Vocabulary, as_token_ids: bool) -> None:
        self._token_table = token_table(vocabulary)
        self._as_token_ids = as_token_ids

    def for_chat(self, logprobs: Sequence[Logprob]) -> Json:
        """Format logprobs as the chat route does, with an object for each token."""
        content = []
        for sampled in logprobs:
            entry = self._chat_entry(sampled.token_id, sampled.logprob)
            entry["top_logprobs"] = [self._chat_entry(token_id, value) for token_id, value in sampled.top.items()]
            content.append(entry)
        return {"content": content, "refusal": None}

    def for_completion(self, token_ids: Sequence[int], logprobs: Sequence[Logprob | None], offsets: list[int]) -> Json:
        """Format logprobs as the completions route does, in parallel lists."""
        token_logprobs: list[float | None] = []
        top_logprobs: list[dict[str, float] | None] = []
        for sampled in logprobs:
            if sampled is None:
                token_logprobs.append(None)
                top_logprobs.append(None)
            else:
                token_logprobs.append(max(sampled.logprob, _MIN_LOGPROB))
                top_logprobs.append(self._top_by_text(sampled))

        return {
            "tokens": [self._token_text(token_id) for token_id in token_ids],
            "token_logprobs": token_logprobs,
            "top_logprobs": top_logprobs,
            "text_offset": offsets,
        }

    def for_prompt(self, logprobs: Sequence[Logprob]) -> list[dict[int, Json] | None]:
        """Format logprobs as vLLM's `prompt_logprobs`, in which the prompt's own token comes first in each row."""
        rows: list[dict[int, Json] | None] = [None]  # The prompt's first token has no logprob.
        for given in logprobs:
            row = {given.token_id: self._prompt_entry(given.token_id, given.logprob, given.rank)}
            for rank, (token_id, value) in enumerate(given.top.items(), start=1):
                row[token_id] = self._prompt_entry(token_id, value, rank)
            rows.append(row)
        return rows

    def _chat_entry(self, token_id: int, logprob: float) -> Json:
        return {
            "token": self._token_text(token_id),
            "logprob": max(logprob, _MIN_LOGPROB),
            "bytes": list(self._token_table.decode_bytes([token_id])),
        }

    def _prompt_entry(self, token_id: int, logprob: float, rank: int | None) -> Json:
        return {
            "logprob": max(logprob, _MIN_LOGPROB),
            "rank": rank,
            "decoded_token": self._token_text(token_id),
        }

    def _top_by_text(self, sampled: Logprob) -> dict[str, float]:
        """Map the likeliest tokens, and the sampled token, from their texts to their logprobs."""
        by_token_id = {**sampled.top, sampled.token_id: sampled.logprob}
        by_text: dict[str, float] = {}
        for token_id, value in by_token_id.items():
            # Two tokens can have the same text. The likelier token comes first, and keeps the entry.
            by_text.setdefault(self._token_text(token_id), max(value, _MIN_LOGPROB))
        return by_text

    def _token_text(self, token_id: int) -> str:
        """Return a token's text. A token that is only part of a character is written as its bytes."""
        if self._as_token_ids:
            return f"token_id:{token_id}"
        data = self._token_table.decode_bytes([token_id])
        try:
            return data.decode()
        except UnicodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
