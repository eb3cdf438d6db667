"""The bodies of Anthropic's Messages API, and the `Chat` that they mean."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeInt, field_validator

from rayspec.api.bodies import SAMPLING_KEYS, ChatOptions, Json, sampling_fields
from rayspec.api.limits import MAX_MESSAGES, MAX_TOOLS
from rayspec.config.validation import Strict
from rayspec.errors import RequestError
from rayspec.frontend.messages.conversation import Chat, Message, Reasoning, Tool, ToolChoice, content_of

_HARMLESS = {"cache_control", "inference_geo", "speed"}
# Claude Code sends a system block that starts so. It differs in each request, and would defeat the prefix cache.
_BILLING = "x-anthropic-billing-header"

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
    # Every prefix is cached, every tool is loaded from the start, and all arguments stream.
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
    def _only_custom(cls, tools: Any) -> Any:
        for tool in tools if isinstance(tools, list) else ():
            if isinstance(tool, dict) and tool.get("type") not in (None, "custom"):
                raise ValueError(f"rayspec has no {tool['type']!r:.40} tool. Give only your own, with an input_schema.")
        return tools

    @field_validator("context_management")
    @classmethod
    def _clears_nothing(cls, value: Json) -> Json:
        edits = value.get("edits") or []
        if not (isinstance(edits, list) and all(isinstance(e, dict) and e.get("keep") == "all" for e in edits)):
            raise ValueError("rayspec clears nothing from a conversation. Remove this option.")
        return value

    def chat(self) -> Chat:
        blocks = _blocks(self.system)
        system = content_of({"role": "system", "content": [b for b in blocks if not _is_billing(b)]})
        turns = [message for number, turn in enumerate(self.messages) for message in _messages(turn, number)]
        last = turns[-1]
        return Chat(
            [*[{"role": "system", "content": system}] * bool(system), *turns],
            [Tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in self.tools],
            self._choice(),
            self.output_config.format.content if self.output_config.format else None,
            self._reasoning(),
            continues=last["role"] == "assistant" and bool(last["content"]) and "tool_calls" not in last,
            template_options=self.chat_template_kwargs,
            date=self.template_date,
        )

    @property
    def has_strict_schema(self) -> bool:
        return bool(self.output_config.format and self.output_config.format.strict)

    def _choice(self) -> ToolChoice:
        choice = self.tool_choice
        if (choice.type == "tool") != (choice.name is not None):
            raise RequestError("tool_choice: give a name if, and only if, the type is tool.")
        if choice.name is not None:
            return ToolChoice("required", frozenset([choice.name]), parallel=False)
        return ToolChoice(
            "required" if choice.type == "any" else choice.type, None, not choice.disable_parallel_tool_use
        )

    def _reasoning(self) -> Reasoning:
        thinking, effort = self.thinking, self.output_config.effort
        if thinking is None:
            return Reasoning(effort, self.budget)
        if thinking.type == "disabled":
            return Reasoning("none")
        budget = self.budget if thinking.budget_tokens is None else thinking.budget_tokens
        return Reasoning(effort or "high", budget, thinking.display != "omitted")


class MessagesRequest(CountRequest):
    passed_on: ClassVar[set[str]] = {*_HARMLESS, *SAMPLING_KEYS, "stop_sequences"} - {"max_tokens"}

    max_tokens: NonNegativeInt | None = None
    stream: bool = False

    def sampling_fields(self, body: Mapping[str, Any]) -> Json:
        if None not in (body.get("stop"), body.get("stop_sequences")):
            raise RequestError("stop: this route calls it stop_sequences. Keep only that.")
        return sampling_fields({**body, "stop": body.get("stop_sequences") or body.get("stop")})


def _blocks(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _is_billing(block: Json) -> bool:
    return str(block.get("text")).startswith(_BILLING)


def _messages(turn: Turn, number: int) -> Iterator[Message]:
    """Convert a turn. Each tool's result in it becomes a message, before that of the rest."""
    texts, thoughts, calls, has_results = [], [], [], False
    for block in _blocks(turn.content):
        match block:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case {"type": "thinking", "thinking": str(text)}:
                thoughts.append(text)
            case {"type": "redacted_thinking"}:  # only the model that wrote it could read it
                pass
            case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(arguments)}:
                calls.append({"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}})
            case {"type": "tool_result", "tool_use_id": str(call_id)}:
                result, has_results = content_of({**block, "role": "tool"}), True
                failed = "Error: " * bool(block.get("is_error"))
                yield {"role": "tool", "tool_call_id": call_id, "content": failed + result}
            case _:
                raise RequestError(
                    f"messages.{number}: rayspec cannot read this block of the type {block.get('type')!r:.40}. "
                    "Give text, thinking, tool_use with an id, a name and an input, or tool_result with a tool_use_id."
                )
    if texts or thoughts or calls or not has_results:
        extras = {"reasoning_content": "\n".join(thoughts), "tool_calls": calls}
        yield {"role": turn.role, "content": "\n".join(texts)} | {key: each for key, each in extras.items() if each}
