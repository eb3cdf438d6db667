"""What an input line asks for, and the result line that answers it."""

import datetime
import difflib
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rayspec.api.errors import ApiError
from rayspec.api.openai.requests import ChatRequest, CompletionRequest, Generation
from rayspec.errors import RequestError
from rayspec.files.records import Record, is_missing
from rayspec.frontend.messages.conversation import is_conversation
from rayspec.frontend.prompts import seed_from

FORMAT_VERSION = 2
RESULT_START = b'{"id": "batch_req_'
REQUEST_FIELDS = {*ChatRequest.model_fields, *CompletionRequest.model_fields, *Generation.passed_on}

_CHAT, _COMPLETIONS, _RESPONSES = _URLS = "/v1/chat/completions", "/v1/completions", "/v1/responses"
_PLAIN_MAX_TOKENS = 256
# Other programs' options. They could also be a data set's own columns, so they are copied, with a warning.
_FOREIGN_OPTIONS = {
    **dict.fromkeys(("max_new_tokens", "max_output_tokens", "max_length", "num_predict", "n_predict"), "max_tokens"),
    **dict.fromkeys(("system", "system_prompt", "instructions"), "a system message in messages"),
    **dict.fromkeys(("do_sample", "num_beams"), "temperature"),
    **dict.fromkeys(("sampling_params", "generation_config", "options", "parameters"), "fields of the line itself"),
    **dict.fromkeys(("lora", "lora_path", "lora_request"), "model"),
    "stop_sequences": "stop",
    "num_return_sequences": "n",
    "repeat_penalty": "repetition_penalty",
}


@dataclass(slots=True, frozen=True)
class Provenance:
    """What all the answers in one output share. Each result records it, so that a later run can keep to it."""

    run: str  # a digest of the target's name and the sampling flags
    fingerprint: str  # of the engine with all its adapters
    date: datetime.date  # of the first run, for a chat template that prints today's


def content_digest(record: Record) -> str:
    """A digest of a record's parsed content, which is the same however the file was saved."""
    return hashlib.sha256(json.dumps([record.value, record.error], sort_keys=True).encode()).hexdigest()[:24]


def body_of(record: Record) -> Mapping[str, Any]:
    body = record.value.get("body", record.value)
    return _given(body) if isinstance(body, Mapping) else {}


def has_envelope(value: Mapping[str, Any]) -> bool:
    """Whether a line is in OpenAI's batch format. Beside a prompt, `body` is a column of the data set's own."""
    return "body" in value and not {"prompt", "messages"} & set(value)


def given_id(record: Record) -> Any:
    """The line's `custom_id`, or else its `id`. None if it has neither."""
    given = (_plain_json(record.value.get(key)) for key in ("custom_id", "id"))
    return next((each for each in given if each is not None), None)


def ignored_options(record: Record) -> dict[str, str]:
    """A warning for each key of the line that is another program's option, and that rayspec ignores."""
    return {
        key: f"line {record.line}: {key} is no option, and is only copied to the result. Use {_FOREIGN_OPTIONS[key]}."
        for key, value in record.value.items()
        if key in _FOREIGN_OPTIONS and value is not None
    }


def _given(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if not is_missing(value)}


def _is_option(key: str, value: Any) -> bool:
    """Whether a plain line's key is a request field. A data set's own `prediction` often holds a score, and is none."""
    if key == "prediction" and value is not None:
        return isinstance(value, str) or (isinstance(value, dict) and "content" in value)
    return key in REQUEST_FIELDS


def _plain_json(value: Any) -> Any:
    """Replace NaN and Infinity with null. Python reads and writes them, but JSON lacks them."""
    return (
        json.loads(json.dumps(value), parse_constant=lambda _: None)
        if isinstance(value, float | list | dict)
        else value
    )


@dataclass(slots=True, frozen=True)
class Line:
    record: Record
    custom_id: Any
    key: str  # the digest of its content, and its number among the records with that digest
    repeats: int | None  # the earlier line that has the same id

    def request(self, defaults: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
        """Return the API route and the request body for this line, with the defaults filled in."""
        if self.record.error:
            raise ApiError(400, f"{self.record.error}.", "invalid_json")
        if self.repeats:
            raise ApiError(
                400, f"line {self.repeats} has the same custom_id or id. Give each its own.", "duplicate_custom_id"
            )
        url, body = self._enveloped() if self._has_envelope else self._plain()
        if body.get("stream"):
            raise RequestError("stream: a batch cannot be streamed. Remove it.")
        # The key tells equal lines apart, so each copy of a line gets an answer of its own.
        implied: dict[str, Any] = {"seed": seed_from(self.key)}
        if not self._has_envelope:
            implied["max_tokens"] = _PLAIN_MAX_TOKENS
        return url, {**implied, **defaults, **_given(body)}

    def result(self, provenance: Provenance, outcome: dict[str, Any] | ApiError) -> bytes:
        status, body, error = 200, outcome, None
        if isinstance(outcome, ApiError):
            status, body = outcome.status, outcome.body()
            error = {"code": outcome.code or "invalid_request", "message": f"line {self.record.line}: {outcome}"}
        result = {
            "id": f"batch_req_{self.key}",
            "custom_id": self.custom_id,
            "response": {"status_code": status, "request_id": self.key, "body": body},
            "error": error,
            "line": self.record.line,
            **({"extra": _plain_json(extra)} if not self._has_envelope and (extra := self._extra()) else {}),
            "rayspec": {
                "version": FORMAT_VERSION,
                "run": provenance.run,
                "fingerprint": provenance.fingerprint,
                "date": provenance.date.isoformat(),
            },
        }
        return json.dumps(result).encode() + b"\n"

    @property
    def _has_envelope(self) -> bool:
        return has_envelope(self.record.value)

    def _enveloped(self) -> tuple[str, dict[str, Any]]:
        value = self.record.value
        given = body_of(self.record)
        implied = _CHAT if "messages" in given else _RESPONSES if "input" in given else _COMPLETIONS
        url = "/v1/" + str(value.get("url") or implied).removeprefix("/").removeprefix("v1/")
        if url not in _URLS or str(value.get("method") or "POST").upper() != "POST":
            raise ApiError(
                400, f"give the method POST, and the url {_CHAT}, {_COMPLETIONS} or {_RESPONSES}.", "invalid_url"
            )
        if not isinstance(value["body"], dict):
            raise RequestError("body: give a JSON object.")
        return url, value["body"]

    def _plain(self) -> tuple[str, dict[str, Any]]:
        body = {key: value for key, value in _given(self.record.value).items() if _is_option(key, value)}
        for key in self._extra():
            near = difflib.get_close_matches(key.strip().lower(), REQUEST_FIELDS, n=1, cutoff=0.87)
            if near and key not in REQUEST_FIELDS:
                raise RequestError(f"{key}: unknown key. Did you mean {near[0]}?")
        if not {"prompt", "messages"} & set(body):
            raise RequestError('nothing to answer. Give a "prompt", "messages", or OpenAI\'s "url" and "body".')
        if "messages" not in body and not is_conversation(body["prompt"]):
            return _COMPLETIONS, body
        prompt = body.pop("prompt", None)
        return _CHAT, {"messages": prompt} | body

    def _extra(self) -> dict[str, Any]:
        """A plain line's own columns, which are copied to its result. Beside messages, a prompt is one of them."""
        value = self.record.value
        extra = {key: each for key, each in value.items() if key != "custom_id" and not _is_option(key, each)}
        if {"prompt", "messages"} <= set(_given(value)):
            extra["prompt"] = value["prompt"]
        return extra
