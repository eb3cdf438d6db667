"""What all protocols' bodies share. Every field is honoured, or cannot change the answer, or is refused."""

import datetime
import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, ValidationError

from rayspec.api.limits import MAX_CONTAINERS, MAX_KEYS, MAX_NESTING, MAX_VALUES
from rayspec.config.sampling_params import SamplingParams
from rayspec.config.validation import Strict, explain
from rayspec.errors import RequestError
from rayspec.frontend.messages.conversation import text_of

Json = dict[str, Any]

# These keys cannot change an answer, so every route accepts them.
HARMLESS = {
    "cache_prompt",
    "guided_decoding_backend",
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "spaces_between_special_tokens",
    "store",
    "user",
}

# These keys go from a body to `SamplingParams` as they are. The protocols have their own forms of the other fields.
SAMPLING_KEYS = set(SamplingParams.model_fields) - {"logprobs", "prompt_logprobs", "prediction", "n", "lora"}


class Body(Strict):
    """The base class of every route's body."""

    # A body can also have these keys. `SamplingParams` or the route's own code checks them.
    passed_on: ClassVar[set[str]] = set()

    model: str | None = None

    @classmethod
    def read(cls, body: Mapping[str, Any]) -> Self:
        """Validate a request body. A field that is null counts as absent."""
        _require_shallow(body)
        skipped_keys = HARMLESS | cls.passed_on
        fields = {key: value for key, value in body.items() if value is not None and key not in skipped_keys}
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise RequestError(explain(error, cls, cls.passed_on)) from None


class ChatOptions(Body):
    """The fields beyond a protocol's own that steer the chat template."""

    chat_template_kwargs: Json = Field(default_factory=dict)
    template_date: datetime.date | None = None
    thinking_token_budget: Annotated[int, Field(ge=-1, lt=2**31)] | None = None

    @property
    def reasoning_budget(self) -> int | None:
        """The most tokens of reasoning, or None for no limit, which vLLM's clients write as -1."""
        if self.thinking_token_budget == -1:
            return None
        return self.thinking_token_budget


def parse_json(data: bytes) -> Json:
    """Parse a body that must be one JSON object.

    Parsing holds Python's global lock, and so pauses every stream. Counting the punctuation first bounds that pause.
    """
    _require_few(data, "values", marks=",", limit=MAX_VALUES)
    _require_few(data, "keys", marks=":", limit=MAX_KEYS)
    _require_few(data, "lists and objects", marks="[{", limit=MAX_CONTAINERS)

    try:
        body = json.loads(data)
    except RecursionError:
        raise _too_deep_error() from None
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON ({error!s:.200}). Send one JSON object.") from None

    if not isinstance(body, dict):
        raise RequestError("The body is not a JSON object. Send one.")
    return body


def sampling_fields(body: Mapping[str, Any]) -> Json:
    """Extract the fields of a body that have the names of `SamplingParams`, except for logprobs."""
    fields = {key: value for key, value in body.items() if key in SAMPLING_KEYS and value is not None}

    stop = fields.get("stop")
    if isinstance(stop, str):
        stop = [stop]
    if isinstance(stop, list):
        fields["stop"] = [string for string in stop if string != ""]  # An empty string stops nothing.

    if body.get("prediction") is not None:
        fields["prediction"] = _predicted_text(body["prediction"])
    return fields


def require_neutral(body: Mapping[str, Any], neutral_values: Mapping[str, Any], advice: str = "Remove it.") -> None:
    """Refuse the options that rayspec lacks, unless they have the value with which they do nothing."""
    for key, neutral_value in neutral_values.items():
        if body.get(key) not in (None, neutral_value):
            raise RequestError(f"{key}: rayspec does not support this option. {advice}")


def set_structured_outputs(fields: Json, structured_outputs: Json) -> None:
    """Add a constraint to these sampling fields, and refuse a second constraint."""
    if "structured_outputs" in fields:
        raise RequestError(
            "The answer has two constraints. Keep one of response_format, structured_outputs, guided_* and tool_choice."
        )
    fields["structured_outputs"] = structured_outputs


def require_tool_types(tools: object, supported_types: tuple[str | None, ...], advice: str) -> None:
    """Refuse a provider's hosted tool by its type, before validation would complain of each of the tool's keys.

    A tool that names no type passes. This runs in a pydantic validator, and so raises a plain `ValueError`.
    """
    if not isinstance(tools, list):
        return
    for tool in tools:
        if isinstance(tool, dict) and "type" in tool and tool["type"] not in supported_types:
            raise ValueError(f"rayspec has no {tool['type']!r:.40} tool. {advice}")


def _predicted_text(prediction: object) -> str:
    match prediction:
        case str(text) | {"content": str(text)}:
            return text
        case {"content": list(parts)}:
            return "".join(text_of(part) for part in parts)
    raise RequestError('prediction: give the text that you expect, like {"type": "content", "content": "..."}.')


def _require_few(data: bytes, kind: str, marks: str, limit: int) -> None:
    """Refuse a body that has more than `limit` of these punctuation marks."""
    if len(data) <= limit:
        return
    num_marks = sum(data.count(mark) for mark in marks.encode())
    if num_marks > limit:
        raise RequestError(
            f"The body has more than {limit} {kind}, counted by each {' and '.join(marks)} in it. Split the request."
        )


def _require_shallow(body: Mapping[str, Any]) -> None:
    """Refuse a body that is nested too deeply. This goes level by level, so that it needs no recursion itself."""
    level: list[Any] = [body]
    for _ in range(MAX_NESTING):
        next_level = []
        for container in level:
            children = container.values() if isinstance(container, Mapping) else container
            for child in children:
                if isinstance(child, dict | list):
                    next_level.append(child)
        if not next_level:
            return
        level = next_level
    raise _too_deep_error()


def _too_deep_error() -> RequestError:
    return RequestError(f"The body is nested more than {MAX_NESTING} levels deep. Flatten it, with $ref in a schema.")
