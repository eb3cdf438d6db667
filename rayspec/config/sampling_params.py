"""A request's sampling parameters."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    ValidationError,
    field_validator,
    model_validator,
)

from rayspec.config.validation import Strict, explain
from rayspec.errors import RequestError

MAX_LOGPROBS = 100
MAX_SAMPLES = 4096  # One prompt can have this many samples.
MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 1024

_Penalty = Annotated[float, Field(ge=-2, le=2)]
NumLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
_StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
_Bias = Annotated[float, Field(ge=-100, le=100)]


class StructuredOutputs(Strict):
    """The schema, pattern or grammar that the answer must match. Give exactly one key."""

    json_schema: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Annotated[list[str], Field(min_length=1, fail_fast=True)] | None = None
    grammar: str | None = None  # The grammar is in Lark or in GBNF.

    @model_validator(mode="after")
    def _require_one_kind(self) -> Self:
        if len(self.given()) != 1:
            raise ValueError("give exactly one of json, json_object, regex, choice and grammar.")
        return self

    def given(self) -> dict[str, Any]:
        """Return the keys that are set, under their public names."""
        return self.model_dump(by_alias=True, exclude_defaults=True)


class SamplingParams(Strict):
    """How to generate. The names and their meanings are vLLM's."""

    max_tokens: NonNegativeInt | None = 256
    min_tokens: Annotated[int, Field(ge=0, lt=2**63)] = 0
    temperature: Annotated[float, Field(ge=0, le=1e6)] = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = 0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    repetition_penalty: Annotated[float, Field(ge=1e-3, le=1e3)] = 1.0
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    logit_bias: dict[NonNegativeInt, _Bias] = Field(default_factory=dict, fail_fast=True)
    stop: Annotated[tuple[_StopString, ...], Field(max_length=MAX_STOP_STRINGS, fail_fast=True)] = ()
    stop_token_ids: Annotated[tuple[NonNegativeInt, ...], Field(fail_fast=True)] = ()
    allowed_token_ids: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1, fail_fast=True)] | None = None
    bad_words: Annotated[tuple[_StopString, ...], Field(max_length=MAX_STOP_STRINGS, fail_fast=True)] = ()
    structured_outputs: StructuredOutputs | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: NumLogprobs | None = None
    prompt_logprobs: NumLogprobs | None = None
    reward_threshold: NonNegativeFloat | None = None
    priority: Annotated[int, Field(ge=-(2**63), lt=2**63)] = 0
    cache_salt: Annotated[str, Field(max_length=1024)] = ""
    prediction: str = ""
    n: Annotated[int, Field(ge=1, le=MAX_SAMPLES)] = 1
    logprobs_mode: Literal["raw", "processed"] = "raw"
    lora: Annotated[str, Field(min_length=1)] | None = None

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise RequestError(explain(error, SamplingParams)) from None

    @field_validator("stop", "stop_token_ids", "bad_words", mode="before")
    @classmethod
    def _as_sequence(cls, value: Any) -> Any:
        """Read None as no items, and a string as one item."""
        if value is None:
            return ()
        if isinstance(value, str):
            return (value,)
        return value

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _none_as_no_bias(cls, value: Any) -> Any:
        if value is None:
            return {}
        return value

    @model_validator(mode="after")
    def _require_consistent(self) -> Self:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens is {self.min_tokens}: raise max_tokens from {self.max_tokens} to match.")
        if self.logprobs_mode == "processed" and self.logprobs is None:
            raise ValueError("logprobs_mode is processed, but no logprobs are asked for. Set logprobs, to 0 or more.")
        if self.structured_outputs and self.ignore_eos:
            raise ValueError("A structured output ends where its grammar does. Remove ignore_eos.")
        return self
