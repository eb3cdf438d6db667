"""What an input line asks for, and the result line that answers it."""

import difflib
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rayspec.api.errors import ApiError
from rayspec.api.requests import ChatRequest, CompletionRequest, Generation
from rayspec.errors import RequestError
from rayspec.records import Record

FORMAT_VERSION = 1
RESULT_START = b'{"id": "batch_req_'

_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_PLAIN_MAX_TOKENS = 256
_OPTIONS = {*ChatRequest.model_fields, *CompletionRequest.model_fields, *Generation.passed_on}


def fingerprint(record: Record) -> str:
    """The same however the file was saved."""
    return hashlib.sha256(json.dumps([record.value, record.error], sort_keys=True).encode()).hexdigest()[:24]


def body_of(record: Record) -> Mapping[str, Any]:
    body = record.value.get("body", record.value)
    return body if isinstance(body, Mapping) else {}


@dataclass(slots=True, frozen=True)
class Line:
    record: Record
    number: int  # among the records, from 1
    key: str  # the fingerprint, and which of the records with that fingerprint this is
    repeats: int | None  # the earlier line that has the same custom_id

    def request(self, defaults: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
        """The route and the body."""
        if self.record.error:
            raise ApiError(400, f"{self.record.error}.", "invalid_json")
        if self.repeats:
            raise ApiError(
                400, f"line {self.repeats} has the same custom_id. Give each its own.", "duplicate_custom_id"
            )
        url, body = self._enveloped() if self._has_envelope else self._plain()
        if body.get("stream"):
            raise RequestError("stream: a batch cannot be streamed. Remove it.")
        # A seed from the line itself makes a resumed run equal to an undisturbed one.
        implied: dict[str, Any] = {"seed": int(hashlib.sha256(self.key.encode()).hexdigest()[:13], 16)}
        if not self._has_envelope:
            implied["max_tokens"] = _PLAIN_MAX_TOKENS
        return url, {**implied, **defaults, **{key: value for key, value in body.items() if value is not None}}

    def result(self, run: str, outcome: dict[str, Any] | ApiError) -> bytes:
        value, error = self.record.value, None
        status, body = 200, outcome
        if isinstance(outcome, ApiError):
            status, body = outcome.status, outcome.body()
            error = {"code": outcome.code or "invalid_request", "message": f"line {self.record.line}: {outcome}"}
        result = {
            "id": f"batch_req_{self.key}",
            "custom_id": value.get("custom_id", value.get("id", f"request-{self.number}")),
            "response": {"status_code": status, "request_id": self.key, "body": body},
            "error": error,
            "line": self.record.line,
            **({"extra": extra} if not self._has_envelope and (extra := self._extra()) else {}),
            "rayspec": {"version": FORMAT_VERSION, "run": run},
        }
        return json.dumps(result).encode() + b"\n"

    @property
    def _has_envelope(self) -> bool:
        return "body" in self.record.value and not {"prompt", "messages"} & set(self.record.value)

    def _enveloped(self) -> tuple[str, dict[str, Any]]:
        value = self.record.value
        url = "/v1/" + str(value.get("url")).removeprefix("/").removeprefix("v1/")
        if url not in (_CHAT, _COMPLETIONS) or str(value.get("method", "POST")).upper() != "POST":
            raise ApiError(400, f"give the method POST, and the url {_CHAT} or {_COMPLETIONS}.", "invalid_url")
        if not isinstance(value["body"], dict):
            raise RequestError("body: give a JSON object.")
        return url, value["body"]

    def _plain(self) -> tuple[str, dict[str, Any]]:
        body = {key: value for key, value in self.record.value.items() if key in _OPTIONS and value is not None}
        for key in self._extra():
            if near := difflib.get_close_matches(key.strip().lower(), _OPTIONS, 1, 0.87):
                raise RequestError(f"{key}: unknown key. Did you mean {near[0]}?")
        if not {"prompt", "messages"} & set(body):
            raise RequestError('nothing to answer. Give a "prompt", "messages", or OpenAI\'s "url" and "body".')
        return _CHAT if "messages" in body else _COMPLETIONS, body

    def _extra(self) -> dict[str, Any]:
        """A plain line's own columns, which are copied to its result."""
        return {key: value for key, value in self.record.value.items() if key not in (*_OPTIONS, "custom_id")}
