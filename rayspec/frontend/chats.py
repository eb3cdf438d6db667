"""Turns a `Chat` into its prompt, its grammar, and the format of its answer."""

import contextlib
import json
from dataclasses import dataclass
from typing import Any

from rayspec.errors import RequestError
from rayspec.frontend import reasoning
from rayspec.frontend.answers import AnswerFormat
from rayspec.frontend.chat_template import REASONING_KEYS
from rayspec.frontend.conversation import Chat, Message, Tool, calls_of, content_of, require_conversation, with_calls
from rayspec.frontend.history import with_instructions
from rayspec.frontend.parser_names import Parsers
from rayspec.frontend.prompts import PromptEncoder
from rayspec.frontend.tool_parsers import TOOL_FORMATS
from rayspec.frontend.tool_parsers.hermes import Hermes
from rayspec.frontend.tool_parsers.lark import Lark
from rayspec.protocol import TokenRules

_SCHEMA = "Once you need no more function calls, give your final answer as JSON that matches this schema:\n{}"
_VERBOSITY = {"low": "Keep your answers short.", "high": "Give full and detailed answers."}


@dataclass(slots=True, frozen=True)
class RenderedChat:
    prompt: str
    answer: AnswerFormat
    structure: dict[str, Any] | None  # as `structured_outputs`
    rules: TokenRules
    keeps_special_tokens: bool  # or the tags that the parser looks for would vanish with them


class ChatRenderer:
    """Renders the chats of one model. If its template cannot show tools, a system message explains them."""

    def __init__(self, encoder: PromptEncoder, parsers: Parsers) -> None:
        self._encoder, self._template = encoder, encoder.template
        template, own = self._template, self._template.tool_format
        asked = TOOL_FORMATS.get(parsers.tool_call)
        self.tool_format = own or Hermes() if asked is None else asked.of(template.tool_sample) or asked()
        self.knows_tools = template.shows_tools and (type(own) is type(self.tool_format) if own else bool(asked))
        self.tags = reasoning.REASONING_PARSERS.get(parsers.reasoning or "") or reasoning.tags_in(template.source)

    def render(self, chat: Chat) -> RenderedChat:
        require_conversation(chat.messages)
        choice = chat.tool_choice
        offered = [] if choice.mode == "none" else list(chat.tools)
        allowed = [tool for tool in offered if choice.names is None or tool.name in choice.names]
        if (choice.mode == "required" and not allowed) or (choice.names or set()) - {tool.name for tool in chat.tools}:
            raise RequestError("tool_choice: it asks for a tool that `tools` does not list. Add the tool.")
        prompt, thinking = self._prompt(chat, offered), None
        if chat.reasoning and self.tags:
            begun = content_of(chat.messages[-1]) if chat.continues else ""
            thinking = reasoning.thinking_after(prompt, begun, self.tags, chat.reasoning, self._template.source)
        answer = AnswerFormat(
            thinking,
            bool(chat.reasoning and chat.reasoning.included),
            self.tool_format,
            {tool.name: tool for tool in allowed},
            self.tool_format.single_call or not choice.parallel,
        )
        tags = [*(self.tool_format.tags if allowed else ()), *((thinking.start, thinking.end) if thinking else ())]
        structure = self._structure(chat, answer, restricted=len(allowed) < len(offered))
        rules = TokenRules(thinking=thinking)
        if allowed and chat.schema is not None:
            opening, tokenizer = self.tool_format.opening, self._encoder.tokenizer.backend_tokenizer
            starts = (tokenizer.token_to_id(opening[:size]) for size in range(1, len(opening) + 1))
            rules.call_openings = [token for token in starts if token is not None]
        return RenderedChat(prompt, answer, structure, rules, any(map(self._is_skipped, tags)))

    def _prompt(self, chat: Chat, offered: list[Tool]) -> str:
        if "chat_template" in chat.template_options:
            raise RequestError("chat_template_kwargs: a request cannot bring its own template. Remove chat_template.")
        options = reasoning.template_options(chat.reasoning) if chat.reasoning and self.tags else {}
        options |= {"add_generation_prompt": not chat.continues, **chat.template_options}
        options["continue_final_message"], instructions = chat.continues, []
        if offered and self.knows_tools:
            options["tools"] = [tool.definition() for tool in offered]
        elif offered:
            listed = "\n".join(json.dumps(tool.definition()["function"], ensure_ascii=False) for tool in offered)
            instructions.append(f"You can use these functions:\n{listed}\n{self.tool_format.instruction()}")
        if offered and chat.schema is not None:  # or the model cannot know that JSON is its way to stop calling
            instructions.append(_SCHEMA.format(json.dumps(chat.schema, ensure_ascii=False)))
        if chat.verbosity in _VERBOSITY:
            instructions.append(_VERBOSITY[chat.verbosity])
        messages = with_instructions([self._for_template(each, chat) for each in chat.messages], instructions)
        return self._template.render(messages, options, self.tool_format, self.knows_tools, chat.date)

    def _for_template(self, message: Message, chat: Chat) -> Message:
        """Convert a message to what chat templates expect.

        They know no developer role, take an empty `tool_calls` for a call, and want arguments as objects.
        """
        kept = {key: value for key, value in message.items() if value is not None and (value != [] or key == "content")}
        if kept["role"] == "developer":
            kept["role"] = "system"
        thought = next(filter(None, map(kept.get, REASONING_KEYS)), None)
        if chat.reasoning and self.tags and isinstance(thought, str):
            if self._template.shows_reasoning:
                kept |= dict.fromkeys(REASONING_KEYS, thought)
            else:  # as the model wrote it, so that its KV is found again
                kept["content"] = f"{self.tags.start}\n{thought}\n{self.tags.end}\n{content_of(kept)}"
        calls = [(name, _decoded(arguments)) for name, arguments in calls_of(kept)]
        return self.tool_format.with_usable_ids(with_calls(kept, calls))

    def _structure(self, chat: Chat, answer: AnswerFormat, restricted: bool) -> dict[str, Any] | None:
        tools, required = list(answer.tools.values()), chat.tool_choice.mode == "required"
        if not (tools and (required or restricted or chat.schema is not None or any(each.strict for each in tools))):
            return None if chat.schema is None else {"json": chat.schema}
        lark, opening = (
            Lark(self._encoder.tokenizer.backend_tokenizer, self._encoder.vocabulary),
            self.tool_format.opening,
        )
        calls = lark.rule(self.tool_format.calls(lark, tools, answer.single_call))
        if required or chat.schema is not None:
            start = f"{lark.tag(opening)} {calls}" + ("" if required else f" | {lark.json(chat.schema or {})}")
        elif opening:
            start = f"{lark.text_and(opening)} {calls} | {lark.text_without(opening)}"
        else:
            start = f"{calls} | " + r"/\s*[^\s{](?s:.*)/"
        return {"grammar": lark.grammar(start)}

    def _is_skipped(self, tag: str) -> bool:
        tokenizer = self._encoder.tokenizer.backend_tokenizer
        return (token := tokenizer.token_to_id(tag)) is not None and not tokenizer.decode([token], True)


def _decoded(arguments: Any) -> Any:
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        return json.loads(arguments)
    return arguments
