"""Logprobs in the shapes that clients read."""

from collections.abc import Sequence
from typing import Any

from rayspec.protocol import Logprob, Vocabulary
from rayspec.sampling.token_table import token_table

_FLOOR = -9999.0  # JSON has no minus infinity


class LogprobWriter:
    def __init__(self, vocabulary: Vocabulary, as_ids: bool) -> None:
        self._table = token_table(vocabulary)
        self._as_ids = as_ids

    def for_chat(self, logprobs: Sequence[Logprob]) -> dict[str, Any]:
        content = [
            self._entry(each.token_id, each.logprob) | {"top_logprobs": [self._entry(*top) for top in each.top.items()]}
            for each in logprobs
        ]
        return {"content": content, "refusal": None}

    def for_completion(
        self, tokens: Sequence[int], logprobs: Sequence[Logprob | None], offsets: list[int]
    ) -> dict[str, Any]:
        return {
            "tokens": [self._name(token) for token in tokens],
            "token_logprobs": [each and max(each.logprob, _FLOOR) for each in logprobs],
            "top_logprobs": [each and self._top(each) for each in logprobs],
            "text_offset": offsets,
        }

    def for_prompt(self, logprobs: Sequence[Logprob]) -> list[dict[int, Any] | None]:
        """Format logprobs as vLLM's `prompt_logprobs`, in which the prompt's own token comes first in each row."""
        rows: list[dict[int, Any] | None] = [None]
        for each in logprobs:
            row = {each.token_id: self._ranked(each.token_id, each.logprob, each.rank)}
            for rank, (token, logprob) in enumerate(each.top.items(), 1):
                row[token] = self._ranked(token, logprob, rank)
            rows.append(row)
        return rows

    def _ranked(self, token: int, logprob: float, rank: int | None) -> dict[str, Any]:
        return {"logprob": max(logprob, _FLOOR), "rank": rank, "decoded_token": self._name(token)}

    def _top(self, logprob: Logprob) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, value in (logprob.top | {logprob.token_id: logprob.logprob}).items():
            top.setdefault(self._name(token), max(value, _FLOOR))  # two ids can spell the same text
        return top

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        return {
            "token": self._name(token),
            "logprob": max(logprob, _FLOOR),
            "bytes": [*self._table.decode_bytes([token])],
        }

    def _name(self, token: int) -> str:
        if self._as_ids:
            return f"token_id:{token}"
        data = self._table.decode_bytes([token])
        try:
            return data.decode()
        except UnicodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
