"""The bodies of OpenAI's chat and completions routes, and of vLLM's for tokens."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from rayspec.api.bodies import SAMPLING_KEYS, Body, ChatOptions, Json, constrain, require_neutral, sampling_fields
from rayspec.api.limits import MAX_CHOICES, MAX_MESSAGES, MAX_TOOLS
from rayspec.config.sampling_params import MAX_LOGPROBS
from rayspec.config.validation import Strict
from rayspec.errors import RequestError
from rayspec.frontend.messages import conversation

_NEUTRAL = {"use_beam_search": False, "length_penalty": 1, "suffix": "", "modalities": ["text"]}
_GUIDED = {f"guided_{kind}": kind for kind in ("json", "regex", "choice", "grammar")}

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]
_Top = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


class StreamOptions(Strict):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None  # padding that hides a chunk's length; no part of the answer


class JsonSchema(Strict):
    name: str | None = None
    description: str | None = None
    content: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None  # A keyword that cannot be enforced is refused, and never left out.


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @property
    def is_strict(self) -> bool:
        return bool(self.json_schema and self.json_schema.strict)

    def required_schema(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise RequestError("response_format: give json_schema if, and only if, the type is json_schema.")
        given = self.json_schema.content if self.json_schema else None
        return None if self.type == "text" else {"type": "object"} if given is None else given


class Generation(Body):
    passed_on: ClassVar[set[str]] = {*SAMPLING_KEYS, *_GUIDED, *_NEUTRAL}

    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    best_of: PositiveInt | None = None
    max_completion_tokens: NonNegativeInt | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stream_interval: PositiveInt = 1
    response_format: ResponseFormat = ResponseFormat(type="text")
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None
    prompt_logprobs: _Top | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    def sampling_fields(self, body: Mapping[str, Any]) -> Json:
        """Extract the fields of its body that are for `SamplingParams`, except logprobs and `response_format`."""
        require_neutral(body, _NEUTRAL)
        if self.best_of not in (None, self.n):
            raise RequestError("best_of: rayspec returns every choice that it generates. Use n.")
        fields = sampling_fields(body)
        if self.prompt_logprobs is not None:
            fields["prompt_logprobs"] = self.prompt_logprobs
        if self.max_completion_tokens is not None:
            fields["max_tokens"] = self.max_completion_tokens
        for key, kind in _GUIDED.items():
            if body.get(key) is not None:
                constrain(fields, {kind: body[key]})
        return fields


class CompletionRequest(Generation):
    prompt: str | list[Any]
    echo: bool = False
    logprobs: _Top | None = None
    add_special_tokens: bool = True
    verbosity: Literal["medium"] | None = None

    @field_validator("logprobs", mode="wrap")
    @classmethod
    def _off(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        """Read `logprobs: false` as no logprobs. Clients that also speak the chat API send it."""
        return None if value is False else validate(value)


class Function(Strict):
    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Strict):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(Strict):
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True)]


class AllowedChoice(Strict):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class Conversational(ChatOptions):
    messages: list[dict[str, Any]] = Field(default_factory=list, max_length=MAX_MESSAGES, fail_fast=True)
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True)] = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    reasoning_effort: Effort | None = None
    include_reasoning: bool | None = None
    verbosity: Verbosity | None = None

    def chat(self, always_splits: bool, schema: Json | None = None) -> conversation.Chat:
        """Map the request onto a `Chat`. Its reasoning is split only if the server or the request asks for that."""
        asks = (self.reasoning_effort, self.include_reasoning, self.thinking_token_budget) != (None, None, None)
        reasoning = conversation.Reasoning(self.reasoning_effort, self.budget, self.include_reasoning is not False)
        prompting = {} if self.add_generation_prompt is None else {"add_generation_prompt": self.add_generation_prompt}
        options = {key: value for key, value in self.chat_template_kwargs.items() if key != "add_generation_prompt"}
        return conversation.Chat(
            self.messages,
            [conversation.Tool(**dict(tool.function)) for tool in self.tools],
            self._choice(),
            schema,
            reasoning if always_splits or asks else None,
            self.verbosity or "medium",
            self.continue_final_message,
            options | prompting,
            self.template_date,
        )

    def _choice(self) -> conversation.ToolChoice:
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        if isinstance(choice, Tool):
            return conversation.ToolChoice("required", frozenset([choice.function.name]), parallel=False)
        if isinstance(choice, AllowedChoice):
            names = frozenset(tool.function.name for tool in choice.allowed_tools.tools)
            return conversation.ToolChoice(choice.allowed_tools.mode, names, parallel)
        return conversation.ToolChoice(choice, None, parallel)


class ChatRequest(Generation, Conversational):
    logprobs: bool = False
    top_logprobs: _Top = 0
    add_special_tokens: bool = False
    echo: bool = False


class TokenizeRequest(Conversational):
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeRequest(Body):
    tokens: Annotated[list[int], Field(fail_fast=True)]
