"""The parsers that a server or a batch is told to use."""

from collections.abc import Collection
from dataclasses import dataclass

from rayspec.errors import ConfigError
from rayspec.frontend.parsers.reasoning import REASONING_PARSERS, ReasoningFormat, detect_reasoning_format
from rayspec.frontend.parsers.tools import TOOL_FORMATS
from rayspec.frontend.parsers.tools.hermes import Hermes
from rayspec.frontend.parsers.tools.tool_format import ToolFormat
from rayspec.frontend.templates.chat_template import ChatTemplate


@dataclass(slots=True, frozen=True)
class Parsers:
    """The values of `--reasoning-parser` and `--tool-call-parser`."""

    # Without a reasoning parser, a chat's reasoning is split off only if its request asks for that.
    reasoning: str | None = None
    tool_call: str = "auto"

    def __post_init__(self) -> None:
        _require_known("reasoning", self.reasoning, REASONING_PARSERS)
        _require_known("tool call", self.tool_call, TOOL_FORMATS)
        if self.reasoning in REASONING_PARSERS and self.tool_call in TOOL_FORMATS:
            _require_compatible(REASONING_PARSERS[self.reasoning], TOOL_FORMATS[self.tool_call])

    def formats(self, template: ChatTemplate) -> tuple[ReasoningFormat | None, ToolFormat]:
        """Return the named formats, or else the template's. A format that needs a partner brings that partner along."""
        format_class = TOOL_FORMATS.get(self.tool_call)
        tool_format = template.tool_format or Hermes()

        reasoning_format = REASONING_PARSERS.get(self.reasoning or "")
        if reasoning_format is None:
            reasoning_format = _partner_of(format_class or type(tool_format))
        if reasoning_format is None:
            reasoning_format = detect_reasoning_format(template.source)

        if format_class is None and reasoning_format is not None:
            format_class = reasoning_format.tool_format_class
        if format_class is not None:
            tool_format = format_class.detect(template.tool_sample) or format_class()

        _require_compatible(reasoning_format, type(tool_format))
        return reasoning_format, tool_format


def _require_known(kind: str, name: str | None, known_names: Collection[str]) -> None:
    if name not in (None, "auto", *known_names):
        raise ConfigError(f"There is no {kind} parser {name!r}. Use auto, or one of {', '.join(known_names)}.")


def _require_compatible(reasoning_format: ReasoningFormat | None, format_class: type[ToolFormat]) -> None:
    """Refuse two formats of which one works only with a partner, unless the other format is that partner."""
    needed_class = reasoning_format.tool_format_class if reasoning_format else None
    if needed_class is format_class:
        return
    if needed_class is None and _partner_of(format_class) is None:
        return

    name = (needed_class or format_class).name
    raise ConfigError(
        f"The format {name} holds both the reasoning and the tool calls, so it cannot be mixed with another. "
        f"Set --reasoning-parser and --tool-call-parser to {name} or auto."
    )


def _partner_of(format_class: type[ToolFormat]) -> ReasoningFormat | None:
    """Return the only reasoning format with which a tool format works, or None if it works with any."""
    for reasoning_format in REASONING_PARSERS.values():
        if reasoning_format.tool_format_class is format_class:
            return reasoning_format
    return None
