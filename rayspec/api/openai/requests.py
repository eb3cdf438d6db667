"""The bodies of OpenAI's chat and completions routes, and of vLLM's for tokens."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from rayspec.api.bodies import (
    SAMPLING_KEYS,
    Body,
    ChatOptions,
    Json,
    require_neutral,
    sampling_fields,
    set_structured_outputs,
)
from rayspec.api.limits import MAX_CHOICES, MAX_MESSAGES, MAX_TOOLS
from rayspec.config.sampling_params import NumLogprobs
from rayspec.config.validation import Strict
from rayspec.errors import RequestError
from rayspec.frontend.messages import conversation

# rayspec lacks these options, and accepts each only with the value that makes it do nothing.
_NEUTRAL_VALUES = {"use_beam_search": False, "length_penalty": 1, "suffix": "", "modalities": ["text"]}

# These are vLLM's older names for the keys of `structured_outputs`.
_GUIDED_KEYS = {"guided_json": "json", "guided_regex": "regex", "guided_choice": "choice", "guided_grammar": "grammar"}

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]


class StreamOptions(Strict):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None  # Such padding hides a chunk's length, and is no part of the answer.


class JsonSchema(Strict):
    name: str | None = None
    description: str | None = None
    content: Json | None = Field(None, alias="schema")
    strict: bool | None = None  # If true, a keyword that cannot be enforced is refused, and is not left out.


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @property
    def is_strict(self) -> bool:
        return bool(self.json_schema and self.json_schema.strict)

    def required_schema(self) -> Json | None:
        """Return the schema that the answer must match, or None for free text."""
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise RequestError("response_format: give json_schema if, and only if, the type is json_schema.")
        if self.type == "text":
            return None
        if self.json_schema is None or self.json_schema.content is None:
            return {"type": "object"}
        return self.json_schema.content


class GenerationRequest(Body):
    """The fields that the chat route and the completions route share."""

    passed_on: ClassVar[set[str]] = {*SAMPLING_KEYS, *_GUIDED_KEYS, *_NEUTRAL_VALUES}

    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    best_of: PositiveInt | None = None
    max_completion_tokens: NonNegativeInt | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stream_interval: PositiveInt = 1
    response_format: ResponseFormat = ResponseFormat(type="text")
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None
    prompt_logprobs: NumLogprobs | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    def sampling_fields(self, body: Mapping[str, Any]) -> Json:
        """Extract the body's fields for `SamplingParams`. The caller turns `response_format` into a constraint."""
        require_neutral(body, _NEUTRAL_VALUES)
        if self.best_of not in (None, self.n):
            raise RequestError("best_of: rayspec returns every choice that it generates. Use n.")

        fields = sampling_fields(body)
        if self.prompt_logprobs is not None:
            fields["prompt_logprobs"] = self.prompt_logprobs
        if self.max_completion_tokens is not None:
            fields["max_tokens"] = self.max_completion_tokens
        for key, kind in _GUIDED_KEYS.items():
            if body.get(key) is not None:
                set_structured_outputs(fields, {kind: body[key]})
        return fields


class CompletionRequest(GenerationRequest):
    """The body of /v1/completions."""

    prompt: str | list[Any]
    echo: bool = False
    logprobs: NumLogprobs | None = None
    add_special_tokens: bool = True
    verbosity: Literal["medium"] | None = None

    @field_validator("logprobs", mode="wrap")
    @classmethod
    def _false_as_no_logprobs(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        """Read `logprobs: false` as no logprobs. Clients that also speak the chat API send it."""
        if value is False:
            return None
        return validate(value)

    def sampling_fields(self, body: Mapping[str, Any]) -> Json:
        fields = super().sampling_fields(body)
        fields["logprobs"] = self.logprobs
        if self.echo and self.logprobs is not None:  # An echoed prompt has logprobs too.
            fields.setdefault("prompt_logprobs", self.logprobs)
        return fields

    def prompts(self) -> list[Any]:
        """Return the prompts, unchecked. `prompt` holds a text, a list of token ids, or a list of either."""
        if isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int):
            return [self.prompt]
        return self.prompt


class Function(Strict):
    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def as_tool(self) -> conversation.Tool:
        return conversation.Tool(self.name, self.description, self.parameters, self.strict)


class Tool(Strict):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(Strict):
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True)]


class AllowedChoice(Strict):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ChatFields(ChatOptions):
    """The fields that describe a chat, on the chat route and on /tokenize."""

    messages: list[Json] = Field(default_factory=list, max_length=MAX_MESSAGES, fail_fast=True)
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
        reasoning_fields = (self.reasoning_effort, self.include_reasoning, self.thinking_token_budget)
        reasoning = None
        if always_splits or any(field is not None for field in reasoning_fields):
            reasoning = conversation.Reasoning(
                effort=self.reasoning_effort,
                budget=self.reasoning_budget,
                included=self.include_reasoning is not False,
            )

        # `add_generation_prompt` counts as a field of the body, and is ignored in `chat_template_kwargs`.
        template_options = dict(self.chat_template_kwargs)
        template_options.pop("add_generation_prompt", None)
        if self.add_generation_prompt is not None:
            template_options["add_generation_prompt"] = self.add_generation_prompt

        return conversation.Chat(
            messages=self.messages,
            tools=[tool.function.as_tool() for tool in self.tools],
            tool_choice=self._tool_choice(),
            schema=schema,
            reasoning=reasoning,
            verbosity=self.verbosity or "medium",
            continues=self.continue_final_message,
            template_options=template_options,
            date=self.template_date,
        )

    def _tool_choice(self) -> conversation.ToolChoice:
        choice = self.tool_choice
        if isinstance(choice, Tool):
            return conversation.ToolChoice("required", names=frozenset([choice.function.name]), parallel=False)
        if isinstance(choice, AllowedChoice):
            names = frozenset(tool.function.name for tool in choice.allowed_tools.tools)
            return conversation.ToolChoice(choice.allowed_tools.mode, names=names, parallel=self.parallel_tool_calls)
        return conversation.ToolChoice(choice, parallel=self.parallel_tool_calls)


class ChatRequest(GenerationRequest, ChatFields):
    """The body of /v1/chat/completions."""

    logprobs: bool = False
    top_logprobs: NumLogprobs = 0
    add_special_tokens: bool = False
    echo: bool = False

    def sampling_fields(self, body: Mapping[str, Any]) -> Json:
        fields = super().sampling_fields(body)
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs: set logprobs to true as well.")
        if self.echo:
            raise RequestError("echo: a chat cannot return its prompt. Remove it, or use /v1/completions.")
        if self.logprobs:
            fields["logprobs"] = self.top_logprobs
        return fields


class TokenizeRequest(ChatFields):
    """The body of /tokenize."""

    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeRequest(Body):
    """The body of /detokenize."""

    tokens: Annotated[list[int], Field(fail_fast=True)]
