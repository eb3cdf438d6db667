"""The body of OpenAI's Responses API, and the `Chat` that it means. Nothing is stored, so it has all the history."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeInt, field_validator

from rayspec.api.bodies import SAMPLING_KEYS, ChatOptions, Json, require_neutral, sampling_fields
from rayspec.api.limits import MAX_MESSAGES, MAX_TOOLS
from rayspec.api.openai.requests import Effort, Function, JsonSchema, StreamOptions, Verbosity
from rayspec.config.validation import Strict
from rayspec.errors import RequestError
from rayspec.frontend.messages.conversation import Chat, Message, Reasoning, Tool, ToolChoice, content_of

_STORED = dict.fromkeys(("previous_response_id", "conversation", "prompt")) | {"background": False}
_NEUTRAL = {"truncation": "disabled", "top_logprobs": 0, "context_management": []}
_HARMLESS = {"client_metadata", "max_tool_calls"}  # the second counts only hosted tools
_STATELESS = "It stores nothing, so send the whole conversation in input."


class FunctionTool(Function):
    type: Literal["function"]
    defer_loading: bool | None = None  # every tool is loaded from the start
    output_schema: Json | None = None


class AllowedChoice(Strict):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[FunctionTool], Field(max_length=MAX_TOOLS, fail_fast=True)]


class TextFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"]


class TextOptions(Strict):
    format: TextFormat | None = None
    verbosity: Verbosity | None = None


class ReasoningOptions(Strict):
    effort: Effort | None = None
    # The reasoning is returned whole, and all of it that a request sends back is shown to the template.
    summary: str | None = None
    generate_summary: str | None = None
    context: Literal["auto", "all_turns"] | None = None


class ResponsesRequest(ChatOptions):
    passed_on: ClassVar[set[str]] = {*SAMPLING_KEYS, *_STORED, *_NEUTRAL, *_HARMLESS}

    input: str | Annotated[list[Json], Field(max_length=MAX_MESSAGES, fail_fast=True)]
    instructions: str | None = None
    tools: Annotated[list[FunctionTool], Field(max_length=MAX_TOOLS, fail_fast=True)] = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | FunctionTool | AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include_reasoning: bool = True
    include: Annotated[list[str], Field(fail_fast=True)] = Field(default_factory=list)
    max_output_tokens: NonNegativeInt | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @classmethod
    def read(cls, body: Mapping[str, Any]) -> "ResponsesRequest":
        require_neutral(body, _STORED, _STATELESS)
        require_neutral(body, _NEUTRAL)
        return super().read(body)

    @field_validator("tools", mode="before")
    @classmethod
    def _only_functions(cls, tools: Any) -> Any:
        for tool in tools if isinstance(tools, list) else ():
            if isinstance(tool, dict) and tool.get("type", "function") != "function":
                raise ValueError(f"rayspec has no {tool['type']!r:.40} tool. Give only tools of the type function.")
        return tools

    def sampling_fields(self, body: Mapping[str, Any]) -> Json:
        if "message.output_text.logprobs" in self.include:
            raise RequestError("include: this route has no logprobs. Use /v1/chat/completions for them.")
        limit = {} if self.max_output_tokens is None else {"max_tokens": self.max_output_tokens}
        return sampling_fields(body) | limit

    def chat(self) -> Chat:
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        if not (messages := _messages(items)):
            raise RequestError('input: give a text, or a list of items like {"role": "user", "content": "Hello"}.')
        return Chat(
            [*[{"role": "system", "content": self.instructions}] * bool(self.instructions), *messages],
            [Tool(tool.name, tool.description, tool.parameters, tool.strict) for tool in self.tools],
            self._choice(),
            self._schema(),
            Reasoning(self.reasoning.effort, self.budget, self.include_reasoning),
            self.text.verbosity or "medium",
            template_options=self.chat_template_kwargs,
            date=self.template_date,
        )

    @property
    def has_strict_schema(self) -> bool:
        return bool(self.text.format and self.text.format.strict)

    def _choice(self) -> ToolChoice:
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        if isinstance(choice, FunctionTool):
            return ToolChoice("required", frozenset([choice.name]), parallel=False)
        if isinstance(choice, AllowedChoice):
            return ToolChoice(choice.mode, frozenset(tool.name for tool in choice.tools), parallel)
        return ToolChoice(choice, None, parallel)

    def _schema(self) -> Json | None:
        if (given := self.text.format) is None:
            return None
        if (given.type == "json_schema") != (given.content is not None):
            raise RequestError("text.format: give a schema if, and only if, the type is json_schema.")
        return {"type": "object"} if given.type == "json_object" else given.content


def _messages(items: list[Json]) -> list[Message]:
    """Convert input items. The reasoning, the text and the calls of one answer become one message."""
    messages: list[Json] = []
    for number, item in enumerate(items):
        match item:
            case {"type": "function_call", "name": str(name), "call_id": str(call_id), "arguments": str(arguments)}:
                call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
                _answer(messages).setdefault("tool_calls", []).append(call)
            case {"type": "function_call_output", "call_id": str(call_id), "output": output}:
                messages.append({"role": "tool", "tool_call_id": call_id, "content": output})
            case {"type": "reasoning"}:
                if text := content_of({"role": "assistant", "content": item.get("content") or item.get("summary")}):
                    messages.append({"role": "assistant", "content": "", "reasoning_content": text})
            case {"role": "assistant"} if item.get("type", "message") == "message":
                answer = _answer(messages)
                answer["content"] = "\n".join(filter(None, (answer["content"], content_of(item))))
            case {"role": str(role), "content": content} if item.get("type", "message") == "message":
                messages.append({"role": role, "content": content})
            case {"type": "item_reference"}:
                raise RequestError(f"input.{number}: rayspec cannot look an item up by its id. {_STATELESS}")
            case _:
                raise RequestError(
                    f"input.{number}: rayspec cannot read this item of the type {item.get('type')!r:.40}. Give "
                    "a message with a role and content, reasoning, a function_call with a name, a call_id and "
                    "arguments, or a function_call_output with a call_id and an output."
                )
    return list(messages)


def _answer(messages: list[Json]) -> Json:
    """The assistant's message that is being put together."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]
