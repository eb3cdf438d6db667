"""The body of OpenAI's Responses API, and the `Chat` that it means. Each body has the whole conversation."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeInt, field_validator

from rayspec.api.bodies import SAMPLING_KEYS, ChatOptions, Json, require_neutral, require_tool_types, sampling_fields
from rayspec.api.limits import MAX_MESSAGES, MAX_TOOLS
from rayspec.api.openai.requests import Effort, Function, JsonSchema, StreamOptions, Verbosity
from rayspec.config.validation import Strict
from rayspec.errors import RequestError
from rayspec.frontend.messages.conversation import Chat, Message, Reasoning, ToolChoice, content_of

# rayspec lacks these options, and accepts each only with the value that makes it do nothing.
_STORAGE_OPTIONS = {"previous_response_id": None, "conversation": None, "prompt": None, "background": False}
_NEUTRAL_VALUES = {"truncation": "disabled", "top_logprobs": 0, "context_management": []}

# These keys cannot change an answer. `max_tool_calls` counts only the calls of hosted tools.
_HARMLESS = {"client_metadata", "max_tool_calls"}

_STATELESS_ADVICE = "It stores nothing, so send the whole conversation in input."


class FunctionTool(Function):
    type: Literal["function"]
    defer_loading: bool | None = None  # This has no effect, since every tool is loaded from the start.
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
    # These fields have no effect. The reasoning is returned whole, and the template is shown all the reasoning that a
    # request sends back.
    summary: str | None = None
    generate_summary: str | None = None
    context: Literal["auto", "all_turns"] | None = None


class ResponsesRequest(ChatOptions):
    """The body of /v1/responses."""

    passed_on: ClassVar[set[str]] = {*SAMPLING_KEYS, *_STORAGE_OPTIONS, *_NEUTRAL_VALUES, *_HARMLESS}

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
        require_neutral(body, _STORAGE_OPTIONS, _STATELESS_ADVICE)
        require_neutral(body, _NEUTRAL_VALUES)
        return super().read(body)

    @field_validator("tools", mode="before")
    @classmethod
    def _refuse_hosted_tools(cls, tools: object) -> object:
        require_tool_types(tools, ("function",), advice="Give only tools of the type function.")
        return tools

    def sampling_fields(self, body: Mapping[str, Any]) -> Json:
        """Extract the body's fields for `SamplingParams`."""
        if "message.output_text.logprobs" in self.include:
            raise RequestError("include: this route has no logprobs. Use /v1/chat/completions for them.")
        fields = sampling_fields(body)
        if self.max_output_tokens is not None:
            fields["max_tokens"] = self.max_output_tokens
        return fields

    def chat(self) -> Chat:
        """Map the request onto a `Chat`."""
        messages: list[Message]
        if isinstance(self.input, str):
            messages = [{"role": "user", "content": self.input}]
        else:
            messages = _convert_items(self.input)
        if not messages:
            raise RequestError('input: give a text, or a list of items like {"role": "user", "content": "Hello"}.')
        if self.instructions:
            messages.insert(0, {"role": "system", "content": self.instructions})

        reasoning = Reasoning(
            effort=self.reasoning.effort, budget=self.reasoning_budget, included=self.include_reasoning
        )
        return Chat(
            messages=messages,
            tools=[tool.as_tool() for tool in self.tools],
            tool_choice=self._tool_choice(),
            schema=self._required_schema(),
            reasoning=reasoning,
            verbosity=self.text.verbosity or "medium",
            template_options=self.chat_template_kwargs,
            date=self.template_date,
        )

    @property
    def has_strict_schema(self) -> bool:
        return bool(self.text.format and self.text.format.strict)

    def _tool_choice(self) -> ToolChoice:
        choice = self.tool_choice
        if isinstance(choice, FunctionTool):
            return ToolChoice("required", names=frozenset([choice.name]), parallel=False)
        if isinstance(choice, AllowedChoice):
            names = frozenset(tool.name for tool in choice.tools)
            return ToolChoice(choice.mode, names=names, parallel=self.parallel_tool_calls)
        return ToolChoice(choice, parallel=self.parallel_tool_calls)

    def _required_schema(self) -> Json | None:
        """Return the schema that the answer must match, or None for free text."""
        text_format = self.text.format
        if text_format is None:
            return None
        if (text_format.type == "json_schema") != (text_format.content is not None):
            raise RequestError("text.format: give a schema if, and only if, the type is json_schema.")
        if text_format.type == "json_object":
            return {"type": "object"}
        return text_format.content


def _convert_items(items: list[Json]) -> list[Message]:
    """Convert input items to messages. The reasoning, the text and the tool calls of one answer become one message."""
    messages: list[Json] = []
    for index, item in enumerate(items):
        is_message = item.get("type", "message") == "message"
        match item:
            case {"type": "function_call", "name": str(name), "call_id": str(call_id), "arguments": str(arguments)}:
                tool_call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
                answer = _current_answer(messages)
                answer.setdefault("tool_calls", []).append(tool_call)

            case {"type": "function_call_output", "call_id": str(call_id), "output": output}:
                messages.append({"role": "tool", "tool_call_id": call_id, "content": output})

            case {"type": "reasoning"}:
                parts = item.get("content") or item.get("summary")
                reasoning = content_of({"role": "assistant", "content": parts})
                if reasoning:
                    messages.append({"role": "assistant", "content": "", "reasoning_content": reasoning})

            case {"role": "assistant"} if is_message:
                answer = _current_answer(messages)
                texts = (answer["content"], content_of(item))
                answer["content"] = "\n".join(text for text in texts if text)

            case {"role": str(role), "content": content} if is_message:
                messages.append({"role": role, "content": content})

            case {"type": "item_reference"}:
                raise RequestError(f"input.{index}: rayspec cannot look an item up by its id. {_STATELESS_ADVICE}")

            case _:
                raise RequestError(
                    f"input.{index}: rayspec cannot read this item of the type {item.get('type')!r:.40}. Give "
                    "a message with a role and content, reasoning, a function_call with a name, a call_id and "
                    "arguments, or a function_call_output with a call_id and an output."
                )
    return list(messages)


def _current_answer(messages: list[Json]) -> Json:
    """Return the last message if it is the assistant's. Otherwise, append an empty answer and return that."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]
