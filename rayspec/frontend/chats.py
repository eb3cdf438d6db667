"""Turns a `Chat` into its prompt, its grammar, and the format of its answer."""

import contextlib
import datetime
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from rayspec.errors import RequestError
from rayspec.frontend.answer_structure import CallGrammar, Structure, schema_structure
from rayspec.frontend.messages.conversation import (
    Chat,
    Message,
    Tool,
    ToolCall,
    calls_of,
    content_of,
    require_conversation,
    with_calls,
)
from rayspec.frontend.parser_names import Parsers
from rayspec.frontend.parsers.answers import AnswerFormat
from rayspec.frontend.parsers.tools import TOOL_FORMATS
from rayspec.frontend.prompts import ChatRules, PromptEncoder
from rayspec.frontend.structured_output.lark import LarkBuilder
from rayspec.frontend.templates.chat_template import REASONING_KEYS, ChatPrompt
from rayspec.frontend.templates.history import with_instructions
from rayspec.protocol import Thinking

_SCHEMA_INSTRUCTION = "Once you need no more function calls, give your final answer as JSON that matches this schema:"
_VERBOSITY_INSTRUCTIONS = {"low": "Keep your answers short.", "high": "Give full and detailed answers."}


@dataclass(slots=True, frozen=True)
class RenderedChat:
    prompt: ChatPrompt
    answer: AnswerFormat
    structure: Structure | None
    rules: ChatRules
    # The answer's text must keep its special tokens, because the parser looks for tags that are special tokens.
    keeps_special_tokens: bool


class ChatRenderer:
    """Renders the chats of one model. If the model's template cannot show tools, a system message explains them."""

    def __init__(self, encoder: PromptEncoder, parsers: Parsers, today: datetime.date | None = None) -> None:
        """If `today` is given, it stands in for the clock's date."""
        self._today = today
        self._encoder = encoder
        self._template = encoder.template
        self._reasoning_format, self.tool_format = parsers.formats(self._template)
        self.knows_tools = self._template_shows_tools(parsers)

        self.tags: Thinking | None = None
        self.always_splits = bool(parsers.reasoning)
        if self._reasoning_format:
            self.tags = self._reasoning_format.tags
            self.always_splits |= self._reasoning_format.always_split

    def prompt(self, chat: Chat) -> ChatPrompt:
        """Render only the prompt, which needs no grammar to be compiled."""
        _require_valid(chat)
        return self._render_prompt(chat)

    def render(self, chat: Chat, strict_schema: bool = False) -> RenderedChat:
        """With `strict_schema`, each keyword of the chat's schema is enforced, or else the chat is refused."""
        _require_valid(chat)

        # If the format has tags around plain text, a continued message is already inside those tags.
        is_inside_frame = chat.continues and self.tool_format.frames_answer
        if is_inside_frame and chat.tool_choice.mode == "required":
            raise RequestError(
                "tool_choice: in this model's format, a message that is continued cannot go on to a call. "
                "Use auto, or end the conversation with a message of the user or of a tool."
            )

        prompt = self._render_prompt(chat)
        if is_inside_frame:
            answer = self._answer_format(chat, thinking=None, tools=[])
        else:
            answer = self._answer_format(chat, self._thinking_after(chat, prompt), _allowed_tools(chat))

        rules = self._rules(chat, answer)
        structure = self._structure(chat, answer, strict_schema)
        if not is_inside_frame and not _enforces_calls(chat, answer):
            rules.frame = self._text_frame()
        return RenderedChat(prompt, answer, structure, rules, self._needs_special_tokens(answer))

    def _template_shows_tools(self, parsers: Parsers) -> bool:
        """Return whether the template presents tools in the format in which the answers are parsed."""
        if not self._template.shows_tools:
            return False
        if self._template.tool_format:
            return type(self._template.tool_format) is type(self.tool_format)
        # The template's format is unknown, so trust the user if they have named one.
        return parsers.tool_call in TOOL_FORMATS

    # The prompt

    def _render_prompt(self, chat: Chat) -> ChatPrompt:
        if "chat_template" in chat.template_options:
            raise RequestError("chat_template_kwargs: a request cannot bring its own template. Remove chat_template.")

        options = self._template_options(chat)
        instructions = self._instructions(chat)
        messages = [self._adapt_message(message, chat) for message in chat.messages]
        messages_to_show = with_instructions(messages, instructions)
        date = chat.date or self._template.date or self._today
        return self._template.prompt(messages_to_show, options, self.tool_format, self.knows_tools, date)

    def _template_options(self, chat: Chat) -> dict[str, Any]:
        options: dict[str, Any] = {}
        if chat.reasoning and self._reasoning_format:
            options.update(self._reasoning_format.template_options(chat.reasoning))
        options["add_generation_prompt"] = not chat.continues
        options.update(chat.template_options)
        options["continue_final_message"] = chat.continues

        tools = _offered_tools(chat)
        if tools and self.knows_tools:
            options["tools"] = [self.tool_format.tool_definition(tool) for tool in tools]
        return options

    def _instructions(self, chat: Chat) -> list[str]:
        """Return the paragraphs to add to the system message, for what the template cannot say."""
        instructions = []
        tools = _offered_tools(chat)
        if tools and not self.knows_tools:
            listed = "\n".join(json.dumps(tool.definition()["function"], ensure_ascii=False) for tool in tools)
            instructions.append(f"You can use these functions:\n{listed}\n{self.tool_format.instruction()}")

        # The model must be told that an answer in JSON is its way to stop calling tools.
        if tools and chat.schema is not None:
            schema = json.dumps(chat.schema, ensure_ascii=False)
            instructions.append(f"{_SCHEMA_INSTRUCTION}\n{schema}")

        if chat.verbosity in _VERBOSITY_INSTRUCTIONS:
            instructions.append(_VERBOSITY_INSTRUCTIONS[chat.verbosity])
        return instructions

    def _adapt_message(self, message: Message, chat: Chat) -> Message:
        """Convert a message to what chat templates expect.

        Templates know no developer role, take an empty `tool_calls` for a call, and want arguments as objects.
        """
        adapted = {}
        for key, value in message.items():
            is_empty = value is None or (value == [] and key != "content")
            if not is_empty:
                adapted[key] = value

        if adapted["role"] == "developer":
            adapted["role"] = "system"
        if chat.reasoning:
            adapted.update(self._reasoning_fields(adapted))

        calls = [ToolCall(call.name, _parse_arguments(call.arguments)) for call in calls_of(adapted)]
        return self.tool_format.adapt_call_ids(with_calls(adapted, calls))

    def _reasoning_fields(self, message: Message) -> dict[str, str]:
        """Return the fields with which the template shows a message's earlier reasoning."""
        reasoning = next((message[key] for key in REASONING_KEYS if message.get(key)), None)
        if self._reasoning_format is None or not isinstance(reasoning, str):
            return {}
        if self._reasoning_format.message_key:
            return {self._reasoning_format.message_key: reasoning}
        if self._template.shows_reasoning:
            return dict.fromkeys(REASONING_KEYS, reasoning)

        # Write the reasoning as the model wrote it, so that the prefix cache finds its KV again.
        tags = self._reasoning_format.tags
        return {"content": f"{tags.start}\n{reasoning}\n{tags.end}\n{content_of(message)}"}

    # The answer

    def _thinking_after(self, chat: Chat, prompt: ChatPrompt) -> Thinking | None:
        if not chat.reasoning or not self._reasoning_format:
            return None
        answer_prefix = ""
        if chat.continues:
            answer_prefix = content_of(chat.messages[-1])
        return self._reasoning_format.thinking_after(prompt.text, answer_prefix, chat.reasoning, self._template.source)

    def _answer_format(self, chat: Chat, thinking: Thinking | None, tools: list[Tool]) -> AnswerFormat:
        includes_reasoning = bool(chat.reasoning and chat.reasoning.included)
        return AnswerFormat(
            thinking,
            includes_reasoning,
            tool_format=self.tool_format,
            tools={tool.name: tool for tool in tools},
            single_call=self.tool_format.single_call or not chat.tool_choice.parallel,
        )

    def _structure(self, chat: Chat, answer: AnswerFormat, strict_schema: bool) -> Structure | None:
        if _enforces_calls(chat, answer):
            return CallGrammar(self._encoder, chat, answer).structure(strict_schema)
        if chat.schema is None:
            return None
        return schema_structure(chat.schema, strict_schema)

    def _rules(self, chat: Chat, answer: AnswerFormat) -> ChatRules:
        rules = ChatRules(answer.thinking)
        rules.end_tokens = self._single_token_ids(self.tool_format.stop_tags)

        if answer.tools and chat.schema is not None:
            start_tag = self.tool_format.start_tag
            prefixes = [start_tag[:size] for size in range(1, len(start_tag) + 1)]
            rules.call_openings = self._single_token_ids(prefixes)

        # A model whose reasoning was cut at its budget must not start to reason again.
        has_budget = answer.thinking is not None and answer.thinking.budget is not None
        if has_budget and self._reasoning_format and self._reasoning_format.reopening:
            reopening = self._reasoning_format.reopening
            header = self._encoder.encode_text(reopening.header, add_special_tokens=False)
            word = self._encoder.encode_text(reopening.word, add_special_tokens=False)
            rules.bad_words = [header + word[:1]]
        return rules

    def _text_frame(self) -> str | None:
        """Return the grammar of the format's tags around an answer's text, or None if the format has no such tags."""
        lark = LarkBuilder(self._encoder.tokenizer.backend_tokenizer, self._encoder.vocabulary)
        header = self.tool_format.text_header_grammar(lark)
        if not header:
            return None
        return lark.build(f"{header} @answer")

    def _needs_special_tokens(self, answer: AnswerFormat) -> bool:
        """Return whether the answer's parser looks for a tag that would vanish with the special tokens."""
        tags: list[str] = []
        if answer.tools or self.tool_format.frames_answer:
            tags += self.tool_format.special_tags
        if answer.thinking:
            tags += [answer.thinking.start, answer.thinking.end]
        return any(self._has_special_token(tag) for tag in tags)

    def _has_special_token(self, tag: str) -> bool:
        tokenizer = self._encoder.tokenizer.backend_tokenizer
        token_ids = self._encoder.encode_text(tag, add_special_tokens=False)
        whole_text = tokenizer.decode(token_ids, skip_special_tokens=False)
        return tokenizer.decode(token_ids, skip_special_tokens=True) != whole_text

    def _single_token_ids(self, texts: Iterable[str]) -> list[int]:
        """Return the ids of the texts that are one token each."""
        tokenizer = self._encoder.tokenizer.backend_tokenizer
        token_ids = [tokenizer.token_to_id(text) for text in texts]
        return [token_id for token_id in token_ids if token_id is not None]


def _offered_tools(chat: Chat) -> list[Tool]:
    """Return the tools that the prompt shows."""
    if chat.tool_choice.mode == "none":
        return []
    return list(chat.tools)


def _allowed_tools(chat: Chat) -> list[Tool]:
    """Return the tools that the answer may call."""
    names = chat.tool_choice.names
    return [tool for tool in _offered_tools(chat) if names is None or tool.name in names]


def _require_valid(chat: Chat) -> None:
    require_conversation(chat.messages)

    choice = chat.tool_choice
    listed_names = {tool.name for tool in chat.tools}
    names_unknown_tool = choice.names is not None and not choice.names <= listed_names
    has_nothing_to_call = choice.mode == "required" and not _allowed_tools(chat)
    if names_unknown_tool or has_nothing_to_call:
        raise RequestError("tool_choice: it asks for a tool that `tools` does not list. Add the tool.")


def _enforces_calls(chat: Chat, answer: AnswerFormat) -> bool:
    """Return whether a grammar must keep the answer's tool calls valid."""
    if not answer.tools:
        return False
    if chat.tool_choice.mode == "required" or chat.schema is not None:
        return True
    if len(_allowed_tools(chat)) < len(_offered_tools(chat)):
        return True
    return any(tool.strict for tool in answer.tools.values())


def _parse_arguments(arguments: Any) -> Any:
    """Parse arguments that are a JSON string. Any other arguments stay as they are."""
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        return json.loads(arguments)
    return arguments
