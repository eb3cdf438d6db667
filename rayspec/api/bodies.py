"""What all protocols' bodies share. Every field is honoured, or cannot change the answer, or is refused."""

import datetime
import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, ValidationError

from rayspec.api.limits import MAX_KEYS, MAX_LISTS, MAX_NESTING, MAX_VALUES
from rayspec.config.sampling_params import SamplingParams
from rayspec.config.validation import Strict, explain
from rayspec.errors import RequestError
from rayspec.frontend.messages.conversation import text_of

Json = dict[str, Any]

# These cannot change an answer.
HARMLESS = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "prompt_cache_retention"),
    *("prompt_cache_options", "request_id", "cache_prompt", "spaces_between_special_tokens"),
    *("prediction", "guided_decoding_backend"),
}
SAMPLING_KEYS = set(SamplingParams.model_fields) - {"logprobs", "prompt_logprobs", "prediction", "n", "lora"}


class Body(Strict):
    passed_on: ClassVar[set[str]] = set()  # keys that another model checks

    model: str | None = None

    @classmethod
    def read(cls, body: Mapping[str, Any]) -> Self:
        """Validate a request body. A field that is null counts as absent."""
        _require_shallow(body)
        skipped = HARMLESS | cls.passed_on
        try:
            return cls.model_validate({k: v for k, v in body.items() if v is not None and k not in skipped})
        except ValidationError as error:
            raise RequestError(explain(error, cls, cls.passed_on)) from None


class ChatOptions(Body):
    """The fields beyond a protocol's own that steer the chat template."""

    chat_template_kwargs: Json = Field(default_factory=dict)
    template_date: datetime.date | None = None
    thinking_token_budget: Annotated[int, Field(ge=-1, lt=2**31)] | None = None

    @property
    def budget(self) -> int | None:
        """The most tokens of reasoning, or None for no limit, which vLLM's clients write as -1."""
        return None if self.thinking_token_budget == -1 else self.thinking_token_budget


def parse_json(data: bytes) -> dict[str, Any]:
    """Parse a body that must be one JSON object.

    Parsing holds Python's global lock, and so pauses every stream. Counting the punctuation first bounds its time.
    """
    for kind, marks, most in (
        ("values", b",", MAX_VALUES),
        ("keys", b":", MAX_KEYS),
        ("lists and objects", b"[{", MAX_LISTS),
    ):
        if len(data) > most and sum(map(data.count, marks)) > most:
            counted = " and ".join(marks.decode())
            raise RequestError(
                f"The body has more than {most} {kind}, counted by each {counted} in it. Split the request."
            )
    try:
        body = json.loads(data)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON ({error!s:.200}). Send one JSON object.") from None
    if not isinstance(body, dict):
        raise RequestError("The body is not a JSON object. Send one.")
    return body


def _require_shallow(body: Mapping[str, Any]) -> None:
    level: list[Any] = [body]
    for _ in range(MAX_NESTING):
        children = (child for each in level for child in (each.values() if isinstance(each, Mapping) else each))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return
    raise _too_deep()


def sampling_fields(body: Mapping[str, Any]) -> Json:
    """Extract the fields of a body that have the names of `SamplingParams`, except for logprobs."""
    fields = {key: value for key, value in body.items() if key in SAMPLING_KEYS and value is not None}
    if isinstance(stops := fields.get("stop"), list | str):  # an empty string stops nothing
        fields["stop"] = [stop for stop in ([stops] if isinstance(stops, str) else stops) if stop != ""]
    match body.get("prediction"):
        case None:
            return fields
        case str(text) | {"content": str(text)}:
            return fields | {"prediction": text}
        case {"content": list(parts)}:
            return fields | {"prediction": "".join(map(text_of, parts))}
    raise RequestError('prediction: give the text that you expect, like {"type": "content", "content": "..."}.')


def require_neutral(body: Mapping[str, Any], neutral: Mapping[str, Any], advice: str = "Remove it.") -> None:
    """Refuse the options that rayspec lacks, unless they have the value with which they do nothing."""
    for key, value in neutral.items():
        if body.get(key) not in (None, value):
            raise RequestError(f"{key}: rayspec does not support this option. {advice}")


def constrain(fields: dict[str, Any], structure: dict[str, Any]) -> None:
    """Set the `structured_outputs` of these sampling fields, and refuse a second constraint."""
    if "structured_outputs" in fields:
        raise RequestError(
            "The answer has two constraints. Keep one of response_format, structured_outputs, guided_* and tool_choice."
        )
    fields["structured_outputs"] = structure


def _too_deep() -> RequestError:
    return RequestError(f"The body is nested more than {MAX_NESTING} levels deep. Flatten it, with $ref in a schema.")
