"""How thinking models mark their reasoning, and how a request steers the reasoning."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rayspec.frontend.messages.conversation import Reasoning
from rayspec.frontend.parsers.reader import Parsing, Reader
from rayspec.frontend.parsers.sink import AnswerSink
from rayspec.frontend.parsers.tools import harmony
from rayspec.frontend.parsers.tools.tool_format import ToolFormat
from rayspec.protocol import Thinking

# An effort that the chat template does not read becomes a budget of this many tokens. A higher effort has no limit.
_BUDGET_OF_EFFORT = {"minimal": 256, "low": 1024, "medium": 4096}


@dataclass(slots=True, frozen=True)
class Reopening:
    """The text with which a model starts to reason again, after its reasoning has ended."""

    header: str
    word: str  # This word follows the header.


@dataclass(slots=True, frozen=True)
class ReasoningFormat:
    """How one family of models marks its reasoning."""

    tags: Thinking
    # A chat template has this format if its source contains this text. By default, either tag is enough.
    template_marker: str = ""
    # If true, the reasoning is split off without being asked for, because the tags contain plain words that would
    # otherwise run into the content.
    always_split: bool = False
    # If this is set, the chat templates take a message's earlier reasoning only from this key.
    message_key: str = ""
    # This maps each effort that the model lacks to the nearest effort that the model has.
    nearest_efforts: Mapping[str, str] = field(default_factory=dict)
    reopening: Reopening | None = None
    # If this is set, the reasoning format and this tool format work only with each other.
    tool_format_class: type[ToolFormat] | None = None

    def is_used_by(self, template_source: str) -> bool:
        if self.template_marker:
            return self.template_marker in template_source
        return self.tags.start in template_source or self.tags.end in template_source

    def template_options(self, reasoning: Reasoning) -> dict[str, object]:
        """Return the variables with which chat templates turn thinking on or off."""
        effort = reasoning.effort
        if effort is None and not reasoning.budget:
            return {}

        is_enabled = effort != "none"
        options: dict[str, object] = {"enable_thinking": is_enabled, "thinking": is_enabled}
        if effort and effort in self.nearest_efforts:
            options["reasoning_effort"] = self.nearest_efforts[effort]
        elif effort and is_enabled:
            options["reasoning_effort"] = effort
        return options

    def thinking_after(
        self, prompt: str, answer_prefix: str, reasoning: Reasoning, template_source: str
    ) -> Thinking | None:
        """Return the tags and the budget of the reasoning after a prompt, or None if the answer is past its reasoning.

        `answer_prefix` is the start of the answer, if the prompt continues a message.
        """
        start_tag = self.tags.start
        end_tag = self.tags.end
        prompt = prompt.rstrip()

        is_open = prompt.endswith(start_tag) or answer_prefix.rfind(start_tag) > answer_prefix.rfind(end_tag)
        if not is_open and (answer_prefix.strip() or prompt.endswith(end_tag)):
            return None
        return Thinking(start_tag, end_tag, is_open=is_open, budget=self._budget(reasoning, template_source))

    def _budget(self, reasoning: Reasoning, template_source: str) -> int | None:
        """Return the most tokens that the reasoning may have, or None for no limit."""
        if reasoning.effort == "none":
            return 0
        if reasoning.budget is not None:
            return reasoning.budget

        template_applies_effort = "reasoning_effort" in template_source and reasoning.effort not in self.nearest_efforts
        if reasoning.effort is None or template_applies_effort:
            return None
        return _BUDGET_OF_EFFORT.get(reasoning.effort)


_THINK_TAGS = ReasoningFormat(Thinking("<think>", "</think>"))
_HARMONY = ReasoningFormat(
    Thinking(f"{harmony.CHANNEL}analysis{harmony.MESSAGE}", harmony.END),
    # The end tag cannot be the marker, because Phi's templates have that tag too.
    template_marker=harmony.CHANNEL,
    always_split=True,
    message_key=harmony.REASONING_KEY,
    nearest_efforts={"none": "low", "minimal": "low", "xhigh": "high", "max": "high"},
    reopening=Reopening(header=f"{harmony.START}assistant{harmony.CHANNEL}", word="analysis"),
    tool_format_class=harmony.Harmony,
)

# The names are vLLM's, except for harmony.
REASONING_PARSERS = {
    "qwen3": _THINK_TAGS,
    "deepseek_r1": _THINK_TAGS,
    "deepseek_v3": _THINK_TAGS,
    "glm45": _THINK_TAGS,
    "olmo3": _THINK_TAGS,
    "mistral": ReasoningFormat(Thinking("[THINK]", "[/THINK]")),
    "seed_oss": ReasoningFormat(Thinking("<seed:think>", "</seed:think>")),
    "harmony": _HARMONY,
    "openai_gptoss": _HARMONY,
    "gemma4": ReasoningFormat(Thinking("<|channel>thought", "<channel|>"), always_split=True, message_key="reasoning"),
}


def detect_reasoning_format(template_source: str) -> ReasoningFormat | None:
    """Return the format of reasoning that a chat template mentions, if it mentions any."""
    for reasoning_format in REASONING_PARSERS.values():
        if reasoning_format.is_used_by(template_source):
            return reasoning_format
    return None


def reasoning_format_with_tags(thinking: Thinking) -> ReasoningFormat:
    """Return the format from which a request got its reasoning tags."""
    for reasoning_format in REASONING_PARSERS.values():
        if reasoning_format.tags.start == thinking.start:
            return reasoning_format
    raise LookupError(f"No reasoning format starts with {thinking.start!r}.")


def read_reasoning(reader: Reader, thinking: Thinking, sink: AnswerSink) -> Parsing[None]:
    """Read the reasoning with which an answer may begin, and the whitespace around it."""
    if thinking.is_open or (yield from reader.accept(thinking.start)):
        yield from sink.read_paragraph("reasoning", end_tags=[thinking.end])
        yield from reader.skip_whitespace()
