"""Turns a `Chat` into its prompt, its grammar, and the format of its answer."""

import contextlib
import datetime
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from rayspec.errors import RequestError
from rayspec.frontend.answers import AnswerFormat
from rayspec.frontend.chat_template import REASONING_KEYS, ChatPrompt
from rayspec.frontend.conversation import Chat, Message, Tool, calls_of, content_of, require_conversation, with_calls
from rayspec.frontend.history import with_instructions
from rayspec.frontend.parser_names import Parsers
from rayspec.frontend.prompts import ChatRules, PromptEncoder
from rayspec.frontend.tool_parsers import TOOL_FORMATS
from rayspec.frontend.tool_parsers.lark import Lark

_SCHEMA = "Once you need no more function calls, give your final answer as JSON that matches this schema:\n{}"
_VERBOSITY = {"low": "Keep your answers short.", "high": "Give full and detailed answers."}


@dataclass(slots=True, frozen=True)
class RenderedChat:
    prompt: ChatPrompt
    answer: AnswerFormat
    structure: dict[str, Any] | None  # as `structured_outputs`
    rules: ChatRules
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

    def render(self, chat: Chat) -> RenderedChat:
        require_conversation(chat.messages)
        choice, tool_format = chat.tool_choice, self.tool_format
        offered = [] if choice.mode == "none" else list(chat.tools)
        allowed = [tool for tool in offered if choice.names is None or tool.name in choice.names]
        if (choice.mode == "required" and not allowed) or (choice.names or set()) - {tool.name for tool in chat.tools}:
            raise RequestError("tool_choice: it asks for a tool that `tools` does not list. Add the tool.")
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
        grammar, rules = self._grammar(chat, answer, restricted=len(allowed) < len(offered)), self._rules(chat, answer)
        structure = {"grammar": grammar} if grammar else None if chat.schema is None else {"json": chat.schema}
        if not (grammar or only_text) and (header := tool_format.before_text(lark := self._lark())):
            rules.frame = lark.grammar(f"{header} @answer")
        return RenderedChat(prompt, answer, structure, rules, any(map(self._is_skipped, tags)))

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

    def _grammar(self, chat: Chat, answer: AnswerFormat, restricted: bool) -> str | None:
        """The grammar of an answer whose calls are to be enforced."""
        tools, required = list(answer.tools.values()), chat.tool_choice.mode == "required"
        if not (tools and (required or restricted or chat.schema is not None or any(each.strict for each in tools))):
            return None
        lark = self._lark()
        other = "" if required else None if chat.schema is None else lark.json(chat.schema)
        return lark.grammar(self.tool_format.answer(lark, tools, answer.single_call, other))

    def _rules(self, chat: Chat, answer: AnswerFormat) -> ChatRules:
        rules, opening = ChatRules(answer.thinking), self.tool_format.opening
        rules.end_tokens = self._tokens(self.tool_format.stops)
        if answer.tools and chat.schema is not None:
            rules.call_openings = self._tokens(opening[:size] for size in range(1, len(opening) + 1))
        reopening = self._reasoning.reopening if self._reasoning else None
        if reopening and answer.thinking and answer.thinking.budget is not None:  # or it would think on past the cut
            header, word = (self._encoder.encode_text(text, False) for text in reopening)
            rules.bad_words = [header + word[:1]]
        return rules

    def _lark(self) -> Lark:
        return Lark(self._encoder.tokenizer.backend_tokenizer, self._encoder.vocabulary)

    def _tokens(self, texts: Iterable[str]) -> list[int]:
        """The ids of those texts that are one token."""
        tokens = map(self._encoder.tokenizer.backend_tokenizer.token_to_id, texts)
        return [token for token in tokens if token is not None]

    def _is_skipped(self, tag: str) -> bool:
        tokenizer, tokens = self._encoder.tokenizer.backend_tokenizer, self._encoder.encode_text(tag, False)
        return tokenizer.decode(tokens, True) != tokenizer.decode(tokens, False)


def _decoded(arguments: Any) -> Any:
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        return json.loads(arguments)
    return arguments
