"""The bodies of Anthropic's Messages API, and the `Chat` that they mean."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeInt, field_validator

from rayspec.api.bodies import SAMPLING_KEYS, ChatOptions, Json, require_tool_types, sampling_fields
from rayspec.api.limits import MAX_MESSAGES, MAX_TOOLS
from rayspec.config.validation import Strict
from rayspec.errors import RequestError
from rayspec.frontend.messages.conversation import Chat, Message, Reasoning, Tool, ToolChoice, content_of

# These keys cannot change an answer.
_HARMLESS = {"cache_control", "inference_geo", "speed"}

# Claude Code sends a system block with this prefix. That block differs in each request, and would defeat the prefix
# cache, so it is left out of the prompt.
_BILLING_PREFIX = "x-anthropic-billing-header"

_Content = str | Annotated[list[Json], Field(max_length=MAX_MESSAGES, fail_fast=True)]


class Turn(Strict):
    role: Literal["user", "assistant", "system"]
    content: _Content


class CustomTool(Strict):
    type: Literal["custom"] | None = None
    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    input_schema: Json
    strict: bool | None = None
    # These fields have no effect. Every prefix is cached, every tool is loaded from the start, and all arguments are
    # streamed.
    cache_control: Json | None = None
    defer_loading: bool | None = None
    eager_input_streaming: bool | None = None


class Choice(Strict):
    type: Literal["none", "auto", "any", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingOptions(Strict):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    display: Literal["summarized", "omitted"] | None = None


class OutputFormat(Strict):
    type: Literal["json_schema"]
    content: Json = Field(alias="schema")
    strict: bool = True  # The protocol has no such field, and promises that every answer matches the schema.


class OutputOptions(Strict):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


class CountRequest(ChatOptions):
    """The body of /v1/messages/count_tokens, which has all the fields that decide the prompt."""

    passed_on: ClassVar[set[str]] = _HARMLESS

    messages: Annotated[list[Turn], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    system: _Content = ""
    tools: Annotated[list[CustomTool], Field(max_length=MAX_TOOLS, fail_fast=True)] = Field(default_factory=list)
    tool_choice: Choice = Choice(type="auto")
    thinking: ThinkingOptions | None = None
    output_config: OutputOptions = OutputOptions()
    context_management: Json | None = None

    @field_validator("tools", mode="before")
    @classmethod
    def _refuse_hosted_tools(cls, tools: object) -> object:
        require_tool_types(tools, (None, "custom"), advice="Give only your own, with an input_schema.")
        return tools

    @field_validator("context_management")
    @classmethod
    def _refuse_context_edits(cls, value: Json) -> Json:
        """Accept only the edits that keep everything."""
        edits = value.get("edits") or []
        if not isinstance(edits, list) or not all(_keeps_everything(edit) for edit in edits):
            raise ValueError("rayspec clears nothing from a conversation. Remove this option.")
        return value

    def chat(self) -> Chat:
        """Map the request onto a `Chat`."""
        messages: list[Message] = []
        system_blocks = [block for block in _as_blocks(self.system) if not _is_billing_block(block)]
        system_prompt = content_of({"role": "system", "content": system_blocks})
        if system_prompt:
            messages.append({"role": "system", "content": system_prompt})
        for index, turn in enumerate(self.messages):
            messages += _convert_turn(turn, index)

        # In this protocol, a conversation that ends with the assistant's text asks the model to go on from that text.
        last = messages[-1]
        continues = last["role"] == "assistant" and bool(last["content"]) and "tool_calls" not in last

        schema = None
        if self.output_config.format:
            schema = self.output_config.format.content

        return Chat(
            messages=messages,
            tools=[Tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in self.tools],
            tool_choice=self._tool_choice(),
            schema=schema,
            reasoning=self._reasoning(),
            continues=continues,
            template_options=self.chat_template_kwargs,
            date=self.template_date,
        )

    @property
    def has_strict_schema(self) -> bool:
        return bool(self.output_config.format and self.output_config.format.strict)

    def _tool_choice(self) -> ToolChoice:
        choice = self.tool_choice
        if (choice.type == "tool") != (choice.name is not None):
            raise RequestError("tool_choice: give a name if, and only if, the type is tool.")
        if choice.name is not None:
            return ToolChoice("required", names=frozenset([choice.name]), parallel=False)

        parallel = not choice.disable_parallel_tool_use
        if choice.type == "any":
            return ToolChoice("required", parallel=parallel)
        return ToolChoice(choice.type, parallel=parallel)

    def _reasoning(self) -> Reasoning:
        thinking = self.thinking
        effort = self.output_config.effort
        if thinking is None:
            return Reasoning(effort=effort, budget=self.reasoning_budget)
        if thinking.type == "disabled":
            return Reasoning(effort="none")

        budget = thinking.budget_tokens
        if budget is None:
            budget = self.reasoning_budget
        return Reasoning(effort=effort or "high", budget=budget, included=thinking.display != "omitted")


class MessagesRequest(CountRequest):
    """The body of /v1/messages."""

    passed_on: ClassVar[set[str]] = {*_HARMLESS, *SAMPLING_KEYS, "stop_sequences"} - {"max_tokens"}

    max_tokens: NonNegativeInt | None = None
    stream: bool = False

    def sampling_fields(self, body: Mapping[str, Any]) -> Json:
        """Extract the body's fields for `SamplingParams`."""
        stop = body.get("stop")
        stop_sequences = body.get("stop_sequences")
        if stop is not None and stop_sequences is not None:
            raise RequestError("stop: this route calls it stop_sequences. Keep only that.")
        return sampling_fields({**body, "stop": stop_sequences or stop})


def _keeps_everything(edit: object) -> bool:
    return isinstance(edit, dict) and edit.get("keep") == "all"


def _as_blocks(content: str | list[Json]) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return content


def _is_billing_block(block: Json) -> bool:
    return str(block.get("text")).startswith(_BILLING_PREFIX)


def _convert_turn(turn: Turn, index: int) -> list[Message]:
    """Convert a turn to messages: a message for each tool's result, and then one message for the other blocks."""
    tool_results: list[Message] = []
    texts = []
    thoughts = []
    tool_calls = []
    for block in _as_blocks(turn.content):
        match block:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case {"type": "thinking", "thinking": str(text)}:
                thoughts.append(text)
            case {"type": "redacted_thinking"}:
                pass  # Only the model that wrote this block could read it.
            case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(arguments)}:
                function = {"name": name, "arguments": arguments}
                tool_calls.append({"id": call_id, "type": "function", "function": function})
            case {"type": "tool_result", "tool_use_id": str(call_id)}:
                result = content_of({**block, "role": "tool"})
                if block.get("is_error"):
                    result = f"Error: {result}"
                tool_results.append({"role": "tool", "tool_call_id": call_id, "content": result})
            case _:
                raise RequestError(
                    f"messages.{index}: rayspec cannot read this block of the type {block.get('type')!r:.40}. "
                    "Give text, thinking, tool_use with an id, a name and an input, or tool_result with a tool_use_id."
                )

    if tool_results and not (texts or thoughts or tool_calls):
        return tool_results

    message: Json = {"role": turn.role, "content": "\n".join(texts)}
    reasoning = "\n".join(thoughts)
    if reasoning:
        message["reasoning_content"] = reasoning
    if tool_calls:
        message["tool_calls"] = tool_calls
    return [*tool_results, message]
