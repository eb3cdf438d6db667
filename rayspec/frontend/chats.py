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
    calls_of,
    content_of,
    require_conversation,
    with_calls,
)
from rayspec.frontend.parser_names import Parsers
from rayspec.frontend.parsers.answers import AnswerFormat
from rayspec.frontend.parsers.tools import TOOL_FORMATS
from rayspec.frontend.prompts import ChatRules, PromptEncoder
from rayspec.frontend.structured_output.lark import Lark
from rayspec.frontend.templates.chat_template import REASONING_KEYS, ChatPrompt
from rayspec.frontend.templates.history import with_instructions

_SCHEMA = "Once you need no more function calls, give your final answer as JSON that matches this schema:\n{}"
_VERBOSITY = {"low": "Keep your answers short.", "high": "Give full and detailed answers."}


@dataclass(slots=True, frozen=True)
class RenderedChat:
    prompt: ChatPrompt
    answer: AnswerFormat
    structure: Structure | None
    logits_processors: ChatRules
    keeps_special_tokens: bool  # or the tags that the parser looks for would vanish with them


class ChatRenderer:
    """Renders the chats of one model. If its template cannot show tools, a system message explains them."""

    def __init__(self, encoder: PromptEncoder, parsers: Parsers, today: datetime.date | None = None) -> None:
        """If `today` is given, it stands in for the clock's date."""
        self._today = today
        self._encoder, self._template = encoder, encoder.template
        self._reasoning, self.tool_format = parsers.formats(self._template)
        own, is_named = self._template.tool_format, parsers.tool_call in TOOL_FORMATS
        self.knows_tools = self._template.shows_tools and (type(own) is type(self.tool_format) if own else is_named)
        self.tags = self._reasoning.tags if self._reasoning else None
        self.always_splits = bool(parsers.reasoning or (self._reasoning and self._reasoning.always_split))

    def prompt(self, chat: Chat) -> ChatPrompt:
        """Render only the prompt, which takes no grammar to be compiled."""
        _require_valid(chat)
        return self._prompt(chat, _offered(chat))

    def render(self, chat: Chat, strict_schema: bool = False) -> RenderedChat:
        """With `strict_schema`, each keyword of the chat's schema is enforced, or else the chat is refused."""
        _require_valid(chat)
        choice = chat.tool_choice
        tool_format = self.tool_format
        offered = _offered(chat)
        allowed = _allowed(chat)
        if only_text := chat.continues and tool_format.frames_answer:  # the prompt ends inside the text's frame
            if choice.mode == "required":
                raise RequestError(
                    "tool_choice: in this model's format, a message that is continued cannot go on to a call. "
                    "Use auto, or end the conversation with a message of the user or of a tool."
                )
            allowed = []
        prompt, thinking = self._prompt(chat, offered), None
        if chat.reasoning and self._reasoning and not only_text:
            begun = content_of(chat.messages[-1]) if chat.continues else ""
            thinking = self._reasoning.thinking_after(prompt.text, begun, chat.reasoning, self._template.source)
        answer = AnswerFormat(
            thinking,
            bool(chat.reasoning and chat.reasoning.included),
            tool_format,
            {tool.name: tool for tool in allowed},
            tool_format.single_call or not choice.parallel,
        )
        tags = [*tool_format.tags] if allowed or tool_format.frames_answer else []
        tags += [thinking.start, thinking.end] if thinking else []
        logits_processors = self._rules(chat, answer)
        structure = self._structure(chat, answer, strict_schema)
        needs_frame = not (only_text or _enforces_calls(chat, answer))
        if needs_frame and (header := tool_format.before_text(lark := self._lark())):
            logits_processors.frame = lark.grammar(f"{header} @answer")
        return RenderedChat(prompt, answer, structure, logits_processors, any(map(self._is_skipped, tags)))

    def _prompt(self, chat: Chat, offered: list[Tool]) -> ChatPrompt:
        if "chat_template" in chat.template_options:
            raise RequestError("chat_template_kwargs: a request cannot bring its own template. Remove chat_template.")
        options = self._reasoning.template_options(chat.reasoning) if chat.reasoning and self._reasoning else {}
        options |= {"add_generation_prompt": not chat.continues, **chat.template_options}
        options["continue_final_message"], instructions = chat.continues, []
        if offered and self.knows_tools:
            options["tools"] = [self.tool_format.definition(tool) for tool in offered]
        elif offered:
            listed = "\n".join(json.dumps(tool.definition()["function"], ensure_ascii=False) for tool in offered)
            instructions.append(f"You can use these functions:\n{listed}\n{self.tool_format.instruction()}")
        if offered and chat.schema is not None:  # or the model cannot know that JSON is its way to stop calling
            instructions.append(_SCHEMA.format(json.dumps(chat.schema, ensure_ascii=False)))
        if chat.verbosity in _VERBOSITY:
            instructions.append(_VERBOSITY[chat.verbosity])
        messages = with_instructions([self._for_template(each, chat) for each in chat.messages], instructions)
        date = chat.date or self._template.date or self._today
        return self._template.prompt(messages, options, self.tool_format, self.knows_tools, date)

    def _for_template(self, message: Message, chat: Chat) -> Message:
        """Convert a message to what chat templates expect.

        They know no developer role, take an empty `tool_calls` for a call, and want arguments as objects.
        """
        kept = {key: value for key, value in message.items() if value is not None and (value != [] or key == "content")}
        if kept["role"] == "developer":
            kept["role"] = "system"
        thought = next(filter(None, map(kept.get, REASONING_KEYS)), None)
        if chat.reasoning and self._reasoning and isinstance(thought, str):
            tags, key = self._reasoning.tags, self._reasoning.key
            if key:
                kept[key] = thought
            elif self._template.shows_reasoning:
                kept |= dict.fromkeys(REASONING_KEYS, thought)
            else:  # as the model wrote it, so that its KV is found again
                kept["content"] = f"{tags.start}\n{thought}\n{tags.end}\n{content_of(kept)}"
        calls = [(name, _decoded(arguments)) for name, arguments in calls_of(kept)]
        return self.tool_format.with_usable_ids(with_calls(kept, calls))

    def _structure(self, chat: Chat, answer: AnswerFormat, strict_schema: bool) -> Structure | None:
        if _enforces_calls(chat, answer):
            return CallGrammar(self._encoder, chat, answer).structure(strict_schema)
        if chat.schema is None:
            return None
        return schema_structure(chat.schema, strict_schema)

    def _rules(self, chat: Chat, answer: AnswerFormat) -> ChatRules:
        logits_processors, opening = ChatRules(answer.thinking), self.tool_format.opening
        logits_processors.end_tokens = self._tokens(self.tool_format.stops)
        if answer.tools and chat.schema is not None:
            logits_processors.call_openings = self._tokens(opening[:size] for size in range(1, len(opening) + 1))
        reopening = self._reasoning.reopening if self._reasoning else None
        if reopening and answer.thinking and answer.thinking.budget is not None:  # or it would think on past the cut
            header, word = (self._encoder.encode_text(text, False) for text in reopening)
            logits_processors.bad_words = [header + word[:1]]
        return logits_processors

    def _lark(self) -> Lark:
        return Lark(self._encoder.tokenizer.backend_tokenizer, self._encoder.vocabulary)

    def _tokens(self, texts: Iterable[str]) -> list[int]:
        """The ids of those texts that are one token."""
        tokens = map(self._encoder.tokenizer.backend_tokenizer.token_to_id, texts)
        return [token for token in tokens if token is not None]

    def _is_skipped(self, tag: str) -> bool:
        tokenizer, tokens = self._encoder.tokenizer.backend_tokenizer, self._encoder.encode_text(tag, False)
        return tokenizer.decode(tokens, True) != tokenizer.decode(tokens, False)


def _offered(chat: Chat) -> list[Tool]:
    """Return the tools that the prompt shows."""
    return [] if chat.tool_choice.mode == "none" else list(chat.tools)


def _allowed(chat: Chat) -> list[Tool]:
    names = chat.tool_choice.names
    return [tool for tool in _offered(chat) if names is None or tool.name in names]


def _require_valid(chat: Chat) -> None:
    require_conversation(chat.messages)
    names = chat.tool_choice.names or frozenset[str]()
    if not names.issubset(tool.name for tool in chat.tools) or (
        chat.tool_choice.mode == "required" and not _allowed(chat)
    ):
        raise RequestError("tool_choice: it asks for a tool that `tools` does not list. Add the tool.")


def _enforces_calls(chat: Chat, answer: AnswerFormat) -> bool:
    if not answer.tools:
        return False
    if chat.tool_choice.mode == "required" or chat.schema is not None:
        return True
    return len(_allowed(chat)) < len(_offered(chat)) or any(tool.strict for tool in answer.tools.values())


def _decoded(arguments: Any) -> Any:
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        return json.loads(arguments)
    return arguments
