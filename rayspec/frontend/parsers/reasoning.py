"""How thinking models mark their reasoning, and how a request steers it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rayspec.frontend.messages.conversation import Reasoning
from rayspec.frontend.parsers.reader import Reader, Reading
from rayspec.frontend.parsers.tools import harmony
from rayspec.frontend.parsers.tools.tool_format import Calls, ToolFormat
from rayspec.protocol import Thinking

# For the efforts that a template does not read itself. A higher effort has no limit.
_BUDGETS = {"minimal": 256, "low": 1024, "medium": 4096}


@dataclass(slots=True, frozen=True)
class ReasoningFormat:
    tags: Thinking
    sign: str = ""  # the text by which a chat template's source is recognised; by default either tag
    always_split: bool = False  # its tags hold plain words, which would otherwise run into the content
    key: str = ""  # of a message, if its templates take earlier reasoning only from there
    efforts: Mapping[str, str] = field(default_factory=dict)  # from an effort that the model lacks to its nearest
    reopening: tuple[str, str] | None = None  # a text, and the word after it with which the model thinks again
    tool_format: type[ToolFormat] | None = None  # one that works only together with it

    def is_in(self, template: str) -> bool:
        return self.sign in template if self.sign else self.tags.start in template or self.tags.end in template

    def template_options(self, reasoning: Reasoning) -> dict[str, Any]:
        """The variables with which chat templates turn thinking on or off."""
        if reasoning.effort is None and not reasoning.budget:
            return {}
        on = reasoning.effort != "none"
        effort = self.efforts.get(reasoning.effort or "", reasoning.effort if on else None)
        return {"enable_thinking": on, "thinking": on} | ({"reasoning_effort": effort} if effort else {})

    def thinking_after(self, prompt: str, begun: str, reasoning: Reasoning, template: str) -> Thinking | None:
        """Return the rule for the reasoning after a prompt, or None if the answer is already past its reasoning.

        `begun` is the start of the answer, if the prompt continues a message.
        """
        tags, tail = self.tags, prompt.rstrip()
        is_open = tail.endswith(tags.start) or begun.rfind(tags.start) > begun.rfind(tags.end)
        if not is_open and (begun.strip() or tail.endswith(tags.end)):
            return None
        budget = 0 if reasoning.effort == "none" else reasoning.budget
        if budget is None and ("reasoning_effort" not in template or reasoning.effort in self.efforts):
            budget = _BUDGETS.get(reasoning.effort or "")
        return Thinking(tags.start, tags.end, is_open, budget)


_THINK = ReasoningFormat(Thinking("<think>", "</think>"))
_HARMONY = ReasoningFormat(
    Thinking(f"{harmony.CHANNEL}analysis{harmony.MESSAGE}", harmony.END),
    sign=harmony.CHANNEL,  # Phi's templates have the end tag too
    always_split=True,
    key=harmony.THOUGHT_KEY,
    efforts={"none": "low", "minimal": "low", "xhigh": "high", "max": "high"},
    reopening=(f"{harmony.START}assistant{harmony.CHANNEL}", "analysis"),
    tool_format=harmony.Harmony,
)
# The names are vLLM's, except for harmony.
REASONING_PARSERS = {
    **dict.fromkeys(("qwen3", "deepseek_r1", "deepseek_v3", "glm45", "olmo3"), _THINK),
    "mistral": ReasoningFormat(Thinking("[THINK]", "[/THINK]")),
    "seed_oss": ReasoningFormat(Thinking("<seed:think>", "</seed:think>")),
    **dict.fromkeys(("harmony", "openai_gptoss"), _HARMONY),
    "gemma4": ReasoningFormat(Thinking("<|channel>thought", "<channel|>"), always_split=True, key="reasoning"),
}


def format_in(template: str) -> ReasoningFormat | None:
    """The format of reasoning that a chat template mentions."""
    return next((each for each in REASONING_PARSERS.values() if each.is_in(template)), None)


def format_with_tags(thinking: Thinking) -> ReasoningFormat:
    return next(each for each in REASONING_PARSERS.values() if each.tags.start == thinking.start)


def read_reasoning(reader: Reader, thinking: Thinking, parts: Calls) -> Reading[None]:
    """Read the reasoning with which an answer may begin, and the space around it."""
    if thinking.is_open or (yield from reader.accept(thinking.start)):
        yield from parts.read_part("reasoning", [thinking.end])
        yield from reader.skip_space()
