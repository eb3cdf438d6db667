"""The parsers that a server or a batch is told to use."""

from dataclasses import dataclass

from rayspec.errors import ConfigError
from rayspec.frontend.reasoning import REASONING_PARSERS
from rayspec.frontend.tool_parsers import TOOL_FORMATS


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
