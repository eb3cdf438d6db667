"""The parsers that a server or a batch is told to use."""

from dataclasses import dataclass

from rayspec.errors import ConfigError
from rayspec.frontend.parsers.reasoning import REASONING_PARSERS, ReasoningFormat, format_in
from rayspec.frontend.parsers.tools import TOOL_FORMATS
from rayspec.frontend.parsers.tools.hermes import Hermes
from rayspec.frontend.parsers.tools.tool_format import ToolFormat
from rayspec.frontend.templates.chat_template import ChatTemplate


@dataclass(slots=True, frozen=True)
class Parsers:
    reasoning: str | None = None  # without one, a chat's reasoning is split only if its request asks for that
    tool_call: str = "auto"

    def __post_init__(self) -> None:
        for kind, name, known in (
            ("reasoning", self.reasoning, REASONING_PARSERS),
            ("tool call", self.tool_call, TOOL_FORMATS),
        ):
            if name not in (None, "auto", *known):
                raise ConfigError(f"There is no {kind} parser {name!r}. Use auto, or one of {', '.join(known)}.")
        if self.reasoning in REASONING_PARSERS and self.tool_call in TOOL_FORMATS:
            self._require_pair(REASONING_PARSERS[self.reasoning], TOOL_FORMATS[self.tool_call])

    def formats(self, template: ChatTemplate) -> tuple[ReasoningFormat | None, ToolFormat]:
        """The formats that are named, or else the template's. One that works only with a partner brings that along."""
        reasoning, kind = REASONING_PARSERS.get(self.reasoning or ""), TOOL_FORMATS.get(self.tool_call)
        own = template.tool_format or Hermes()
        reasoning = reasoning or _partner_of(kind or type(own)) or format_in(template.source)
        kind = kind or (reasoning.tool_format if reasoning else None)
        tool_format = own if kind is None else kind.of(template.tool_sample) or kind()
        self._require_pair(reasoning, type(tool_format))
        return reasoning, tool_format

    def _require_pair(self, reasoning: ReasoningFormat | None, kind: type[ToolFormat]) -> None:
        needed = reasoning.tool_format if reasoning else None
        if needed is not (kind if _partner_of(kind) else None):
            name = (needed or kind).name
            raise ConfigError(
                f"The format {name} holds both the reasoning and the tool calls, so it cannot be mixed with another. "
                f"Set --reasoning-parser and --tool-call-parser to {name} or auto."
            )


def _partner_of(kind: type[ToolFormat]) -> ReasoningFormat | None:
    return next((each for each in REASONING_PARSERS.values() if each.tool_format is kind), None)
