"""What an input line asks for, and the result line that answers it.

A line is either enveloped, which is OpenAI's batch format with a `url` and a `body`, or plain. A plain line has its
request's fields at the top, among any other columns of its data set.
"""

import datetime
import difflib
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from rayspec.api.bodies import Json
from rayspec.api.errors import ApiError
from rayspec.api.openai.requests import ChatRequest, CompletionRequest, GenerationRequest
from rayspec.errors import RequestError
from rayspec.files.records import Record, is_missing
from rayspec.frontend.messages.conversation import is_conversation
from rayspec.frontend.prompts import seed_from

# A line's outcome is the body of its response, or an error.
Outcome = Json | ApiError

FORMAT_VERSION = 2
RESULT_PREFIX = b'{"id": "batch_req_'  # Every result line starts with these bytes.
REQUEST_FIELDS = {*ChatRequest.model_fields, *CompletionRequest.model_fields, *GenerationRequest.passed_on}

_CHAT_URL = "/v1/chat/completions"
_COMPLETIONS_URL = "/v1/completions"
_RESPONSES_URL = "/v1/responses"

_PLAIN_MAX_TOKENS = 256

# A column that is this similar to a request field is taken for a misspelling of that field.
_TYPO_SIMILARITY = 0.87

# This maps other programs' options to what rayspec has in their place. Such a key could also be a data set's own
# column, so it is copied to the result with a warning, and is not refused.
_FOREIGN_OPTIONS = {
    "max_new_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "max_length": "max_tokens",
    "num_predict": "max_tokens",
    "n_predict": "max_tokens",
    "system": "a system message in messages",
    "system_prompt": "a system message in messages",
    "instructions": "a system message in messages",
    "do_sample": "temperature",
    "num_beams": "temperature",
    "sampling_params": "fields of the line itself",
    "generation_config": "fields of the line itself",
    "options": "fields of the line itself",
    "parameters": "fields of the line itself",
    "lora": "model",
    "lora_path": "model",
    "lora_request": "model",
    "stop_sequences": "stop",
    "num_return_sequences": "n",
    "repeat_penalty": "repetition_penalty",
}


@dataclass(slots=True, frozen=True)
class Provenance:
    """What all the answers in one output share. Each result records it, so that a later run can keep to it."""

    run_id: str  # This is a digest of the target's name and the sampling flags.
    fingerprint: str  # This covers the engine with all its adapters.
    date: datetime.date  # This is the date of the first run, which a chat template prints in place of today's.


class ApiRequest(NamedTuple):
    url: str
    body: Json


@dataclass(slots=True, frozen=True)
class Line:
    """A record of the input that needs an answer."""

    record: Record
    custom_id: Any
    key: str  # `Ledger` explains the key.
    duplicate_of: int | None  # This is the number of an earlier line with the same id.

    def request(self, defaults: Mapping[str, Any]) -> ApiRequest:
        """Return the API route and the request body for this line, with the defaults filled in."""
        if self.record.error:
            raise ApiError(400, f"{self.record.error}.", code="invalid_json")
        if self.duplicate_of:
            message = f"line {self.duplicate_of} has the same custom_id or id. Give each its own."
            raise ApiError(400, message, code="duplicate_custom_id")

        # The key tells equal lines apart, so each copy of a line gets an answer of its own.
        body: Json = {"seed": seed_from(self.key)}
        if has_envelope(self.record.value):
            given = self._enveloped_request()
        else:
            given = self._plain_request()
            body["max_tokens"] = _PLAIN_MAX_TOKENS
        if given.body.get("stream"):
            raise RequestError("stream: a batch cannot be streamed. Remove it.")

        body.update(defaults)
        body.update(_without_missing(given.body))
        return ApiRequest(given.url, body)

    def result(self, provenance: Provenance, outcome: Outcome) -> bytes:
        """Return the line of the output that records this outcome."""
        error = None
        if isinstance(outcome, ApiError):
            response = {"status_code": outcome.status, "request_id": self.key, "body": outcome.openai_body()}
            error = {"code": outcome.code or "invalid_request", "message": f"line {self.record.line}: {outcome}"}
        else:
            response = {"status_code": 200, "request_id": self.key, "body": outcome}

        result = {
            "id": f"batch_req_{self.key}",
            "custom_id": self.custom_id,
            "response": response,
            "error": error,
            "line": self.record.line,
        }
        if not has_envelope(self.record.value):
            extra_columns = self._extra_columns()
            if extra_columns:
                result["extra"] = _nan_to_null(extra_columns)
        result["rayspec"] = {
            "version": FORMAT_VERSION,
            "run": provenance.run_id,
            "fingerprint": provenance.fingerprint,
            "date": provenance.date.isoformat(),
        }
        return json.dumps(result).encode() + b"\n"

    def _enveloped_request(self) -> ApiRequest:
        envelope = self.record.value
        given_url = str(envelope.get("url") or _implied_url(body_of(self.record)))
        url = "/v1/" + given_url.removeprefix("/").removeprefix("v1/")
        method = str(envelope.get("method") or "POST").upper()

        if url not in (_CHAT_URL, _COMPLETIONS_URL, _RESPONSES_URL) or method != "POST":
            message = f"give the method POST, and the url {_CHAT_URL}, {_COMPLETIONS_URL} or {_RESPONSES_URL}."
            raise ApiError(400, message, code="invalid_url")
        if not isinstance(envelope["body"], dict):
            raise RequestError("body: give a JSON object.")
        return ApiRequest(url, envelope["body"])

    def _plain_request(self) -> ApiRequest:
        for column in self._extra_columns():
            _require_no_misspelling(column)

        given = _without_missing(self.record.value)
        body = {key: value for key, value in given.items() if _is_request_field(key, value)}
        if "messages" in body:
            body.pop("prompt", None)
            return ApiRequest(_CHAT_URL, body)
        if "prompt" not in body:
            raise RequestError('nothing to answer. Give a "prompt", "messages", or OpenAI\'s "url" and "body".')
        if is_conversation(body["prompt"]):
            body["messages"] = body.pop("prompt")
            return ApiRequest(_CHAT_URL, body)
        return ApiRequest(_COMPLETIONS_URL, body)

    def _extra_columns(self) -> Json:
        """Return a plain line's own columns, which are copied to its result. Beside messages, a prompt is one too."""
        columns = self.record.value
        extra = {}
        for key, value in columns.items():
            if key != "custom_id" and not _is_request_field(key, value):
                extra[key] = value

        if not is_missing(columns.get("messages")) and not is_missing(columns.get("prompt")):
            extra["prompt"] = columns["prompt"]
        return extra


def content_digest(record: Record) -> str:
    """Return a digest of a record's parsed content, which is the same however the file was saved."""
    text = json.dumps([record.value, record.error], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def body_of(record: Record) -> Json:
    """Return the fields that have a value in a line's `body`, or in the line itself if it has no `body`."""
    body = record.value.get("body", record.value)
    if not isinstance(body, Mapping):
        return {}
    return _without_missing(body)


def has_envelope(line: Mapping[str, Any]) -> bool:
    """Return whether a line is in OpenAI's batch format. Beside a prompt, `body` is a column of the data set's own."""
    return "body" in line and "prompt" not in line and "messages" not in line


def given_id(record: Record) -> Any:
    """Return a line's `custom_id`, or else its `id`, or None if the line has neither."""
    for key in ("custom_id", "id"):
        value = _nan_to_null(record.value.get(key))
        if value is not None:
            return value
    return None


def foreign_option_warnings(record: Record) -> dict[str, str]:
    """Return a warning for each key of a line that is another program's option, which rayspec ignores."""
    warnings = {}
    for key, value in record.value.items():
        if key in _FOREIGN_OPTIONS and value is not None:
            warnings[key] = (
                f"line {record.line}: {key} is no option, and is only copied to the result. "
                f"Use {_FOREIGN_OPTIONS[key]}."
            )
    return warnings


def _implied_url(body: Json) -> str:
    if "messages" in body:
        return _CHAT_URL
    if "input" in body:
        return _RESPONSES_URL
    return _COMPLETIONS_URL


def _is_request_field(key: str, value: Any) -> bool:
    """Return whether a plain line's key belongs to its request. A `prediction` that is not text is often a score."""
    if key == "prediction" and value is not None:
        return isinstance(value, str) or (isinstance(value, dict) and "content" in value)
    return key in REQUEST_FIELDS


def _require_no_misspelling(column: str) -> None:
    if column in REQUEST_FIELDS:
        return
    similar_fields = difflib.get_close_matches(column.strip().lower(), REQUEST_FIELDS, n=1, cutoff=_TYPO_SIMILARITY)
    if similar_fields:
        raise RequestError(f"{column}: unknown key. Did you mean {similar_fields[0]}?")


def _without_missing(fields: Mapping[str, Any]) -> Json:
    return {key: value for key, value in fields.items() if not is_missing(value)}


def _nan_to_null(value: Any) -> Any:
    """Replace NaN and Infinity with null, at any depth. Python reads and writes them, but JSON lacks them."""
    if not isinstance(value, float | list | dict):
        return value
    return json.loads(json.dumps(value), parse_constant=lambda _: None)
