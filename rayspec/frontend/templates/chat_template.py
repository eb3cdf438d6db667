"""Renders a model's chat template, and finds out what it can show by trying it."""

import contextlib
import datetime
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rayspec.errors import RequestError
from rayspec.frontend.cancellation import stop_if_cancelled
from rayspec.frontend.messages.conversation import (
    Conversation,
    Message,
    Tool,
    ToolCall,
    calls_of,
    content_of,
    with_calls,
)
from rayspec.frontend.parsers.tools import detect_tool_format
from rayspec.frontend.parsers.tools.hermes import Hermes
from rayspec.frontend.parsers.tools.tool_format import ToolFormat
from rayspec.frontend.templates import template_dates
from rayspec.frontend.templates.history import rewrites

REASONING_KEYS = ("reasoning_content", "reasoning")

# A mark stands for one text of a message, which is its content or a call's arguments. It has the message's index.
_MARK = re.compile(r"rayspec(\d+)mark(\d+)x")

# These sample messages show what a template can do. The probe is a word that no template contains.
_PROBE = "rayspecprobe"
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}, "required": ["a"]}
_TOOLS = [Tool(_PROBE, "A tool.", _PARAMETERS).definition()]
_QUESTION = {"role": "user", "content": "Hello"}
_CALL = {"id": "a" * 9, "type": "function", "function": {"name": _PROBE, "arguments": {"a": "b"}}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": "c", "tool_call_id": _CALL["id"], "name": _PROBE}


@dataclass(slots=True, frozen=True)
class ChatPrompt:
    text: str
    # The date that the text shows, for `EngineRequest.template_date`. It is empty if the text shows none, and also for
    # the engine's own `target.template_date`, which the engine's fingerprint covers already.
    template_date: str = ""


class ChatTemplate:
    """A model's chat template."""

    def __init__(self, tokenizer: Any, date: datetime.date | None = None) -> None:
        """A template that prints today's date prints `date`, if there is one."""
        self.date = date
        self._tokenizer = tokenizer

    @property
    def source(self) -> str:
        return str(self._tokenizer.chat_template or "")

    @property
    def prints_date(self) -> bool:
        """Whether the template reads the date at all. Some templates print the date only in some prompts."""
        return "strftime_now" in self.source

    @cached_property
    def tool_sample(self) -> str:
        """The prompt for a tool, a call of it and a result, or as many of them as the template takes."""
        return self._probe([_QUESTION, _CALLING, _RESULT], tools=_TOOLS) or self._probe([_QUESTION], tools=_TOOLS)

    @cached_property
    def tool_format(self) -> ToolFormat | None:
        """The format in which the template writes tool calls, if it is one that rayspec knows."""
        return detect_tool_format(self.tool_sample)

    @cached_property
    def shows_tools(self) -> bool:
        return _PROBE in self._probe([_QUESTION], tools=_TOOLS)

    @cached_property
    def shows_reasoning(self) -> bool:
        """Whether the template reads a message's reasoning from a key of its own."""
        answer = {"role": "assistant", "content": "Hi", **dict.fromkeys(REASONING_KEYS, _PROBE)}
        return _PROBE in self._probe([_QUESTION, answer])

    def prompt(
        self,
        messages: Conversation,
        options: Mapping[str, Any],
        tool_format: ToolFormat | None = None,
        knows_tools: bool = True,
        date: datetime.date | None = None,
    ) -> ChatPrompt:
        """Render a conversation on this date, or else on the engine's date, or else on today's."""
        if not self.source:
            raise RequestError(
                "This model has no chat template. Give it a plain prompt (on the command line: --raw), "
                "or a template with --chat-template or target.chat_template."
            )

        date = date or self.date or template_dates.today()
        options = {"add_generation_prompt": True, **options}
        rewritten, text = self._render_whole(messages, self._with_date(options, date), tool_format, knows_tools)
        if not self.prints_date or date == self.date:
            return ChatPrompt(text)

        # The prompt shows the date only if another date gives another text.
        distant_options = self._with_date(options, template_dates.distant_date(date))
        if self._probe(rewritten, **distant_options) == text:
            return ChatPrompt(text)
        return ChatPrompt(text, date.isoformat())

    def _with_date(self, options: Mapping[str, Any], date: datetime.date) -> Mapping[str, Any]:
        if not self.prints_date:
            return options
        source = self._tokenizer.get_chat_template(tools=options.get("tools"))
        return {**options, **template_dates.dated_template(source, date)}

    def _render_whole(
        self, messages: Conversation, options: Mapping[str, Any], tool_format: ToolFormat | None, knows_tools: bool
    ) -> tuple[Conversation, str]:
        """Rewrite a conversation as little as the template needs to show all of it. Returns the rewrite and its text.

        A template can refuse a message, or leave it out silently. To detect silent losses, the template also renders a
        copy of the conversation in which a mark stands in for each text.
        """
        messages = [{**message, "content": content_of(message)} for message in messages]
        tool_format = tool_format or self.tool_format or Hermes()
        if knows_tools:
            for message in messages:
                calls_of(message)  # This refuses a malformed call before the format takes the call apart.
            messages = tool_format.adapt_history(messages)
        marked = [_marked(index, message) for index, message in enumerate(messages)]

        problem: RequestError | None = None
        tried: list[Conversation] = []
        for rewrite in rewrites(tool_format, knows_tools):
            stop_if_cancelled()
            rewritten_marks = rewrite(marked)
            if rewritten_marks in tried:
                continue
            tried.append(rewritten_marks)

            try:
                rewritten = rewrite(messages)
                text = self._apply(rewritten, options)
            except RequestError as error:
                problem = problem or error
                continue

            lost = self._first_lost(rewritten_marks, options)
            if lost is None:
                return rewritten, text
            problem = RequestError(
                f"messages: the model's chat template leaves out message {lost}, whose role is "
                f"{messages[lost]['role']!r:.40}. Use the roles system, user, assistant and tool, or another template."
            )

        assert problem is not None
        raise problem

    def _first_lost(self, marked: Conversation, options: Mapping[str, Any]) -> int | None:
        """Return the index of the first message of which the template leaves something out."""
        try:
            text = self._apply(marked, {**options, "continue_final_message": False})
        except RequestError:
            return None  # The template needs the true texts, so the marks can tell nothing.

        lost_marks = set(_MARK.findall(str(marked))) - set(_MARK.findall(text))
        return min((int(index) for index, _ in lost_marks), default=None)

    def _probe(self, messages: Conversation, /, **options: Any) -> str:
        """Render messages, and return an empty text if the template refuses them."""
        with contextlib.suppress(RequestError):
            return self._apply(messages, options)
        return ""

    def _apply(self, messages: Conversation, options: Mapping[str, Any]) -> str:
        try:
            return self._tokenizer.apply_chat_template(messages, **{**options, "tokenize": False})
        except Exception as error:  # A template is a program, and can raise anything.
            raise RequestError(f"The model's chat template refused these messages: {error!s:.500}") from error


def _marked(index: int, message: Message) -> Message:
    """Return a message with a mark in place of each of its texts. Its reasoning is dropped, and its other keys stay."""
    calls = []
    for number, call in enumerate(calls_of(message), 1):
        mark = f"rayspec{index}mark{number}x"
        if isinstance(call.arguments, Mapping):
            calls.append(ToolCall(call.name, {"a": mark}))
        else:
            calls.append(ToolCall(call.name, mark))

    marked = {key: value for key, value in with_calls(message, calls).items() if key not in REASONING_KEYS}
    marked["content"] = f"rayspec{index}mark0x" if message["content"].strip() else ""
    return marked
