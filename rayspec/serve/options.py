"""The server's own options, which are given beside the engine's settings, and the limits that its parts share."""

import os
import re
from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, ValidationError, field_validator, model_validator

from rayspec.config.validation import Strict, explain
from rayspec.errors import ConfigError
from rayspec.frontend.parser_names import Parsers

DRAIN_SECONDS = 600  # Once the server is told to stop, running requests get this long to finish.
STALL_SECONDS = 300  # A client that reads nothing for this long is disconnected.
MAX_BODY_BYTES = 16 << 20
MAX_DISCARDED_BYTES = 4 * MAX_BODY_BYTES  # A refused body is read up to this size, so that its client gets the refusal.
CONTROLS_NEED_KEY = "The controls can replace the model, so they need an API key. Set --api-key or RAYSPEC_API_KEY."

# An item of a list ends at white space, a comma, a quote or a bracket, except for the brackets of an IPv6 address.
_LIST_ITEM = re.compile(r"""(?:\[[\da-fA-F:]+]|[^][\s,"'])+""")
_ORIGIN = re.compile(r"\*|[\w+.-]+://[^/*?#]+")

_ApiKey = Annotated[str, Field(min_length=1)]


class ServerOptions(Strict):
    """The flags of `rayspec serve`, which are also the arguments of `build_app`."""

    api_key: Annotated[list[_ApiKey], Field(min_length=1)] | None = None
    share_between_callers: bool = False
    served_model_name: list[str] = Field(default_factory=list)
    max_queued: NonNegativeInt = 256
    reasoning_parser: str | None = None
    tool_call_parser: str = "auto"
    allowed_origins: list[str] = Field(default_factory=list)
    log_level: Literal["debug", "info", "warning", "error", "critical"] = "info"
    metric_prefix: Annotated[str, Field(pattern="^[A-Za-z_][A-Za-z0-9_:]*$")] = "rayspec:"
    enable_controls: bool = False
    engine: str | None = None  # The name of a running engine to serve, in place of settings.
    config: str | None = None  # The path of a file of settings.

    def parsers(self) -> Parsers:
        return Parsers(self.reasoning_parser, self.tool_call_parser)

    @field_validator("api_key", "served_model_name", mode="before")
    @classmethod
    def _accept_one_string(cls, value: object) -> object:
        if isinstance(value, str):
            return [value]
        return value

    @field_validator("log_level", mode="before")
    @classmethod
    def _accept_any_case(cls, value: object) -> object:
        if isinstance(value, str):
            return value.lower()
        return value

    @field_validator("metric_prefix")
    @classmethod
    def _end_with_separator(cls, prefix: str) -> str:
        if prefix.endswith((":", "_")):
            return prefix
        return f"{prefix}:"

    @field_validator("allowed_origins", mode="before")
    @classmethod
    def _read_origins(cls, value: object) -> list[str]:
        """Accept one origin, a list, text with commas, or the JSON of vLLM's flag. Spell each origin as browsers do."""
        values = value if isinstance(value, list) else [value]
        text = " ".join(map(str, values))

        origins = []
        for item in _LIST_ITEM.findall(text):
            origin = item.lower().rstrip("/")
            if not _ORIGIN.fullmatch(origin):
                raise ValueError(f"{origin!r} is no origin. Write it like https://chat.example.com, or * for all.")
            origins.append(origin)
        return origins

    @model_validator(mode="after")
    def _require_known_parsers(self) -> Self:
        self.parsers()
        return self


def keys_from_environment() -> list[str]:
    """Read the API keys in RAYSPEC_API_KEY, which has one key on each line."""
    lines = os.environ.get("RAYSPEC_API_KEY", "").splitlines()
    keys = [line.strip() for line in lines if line.strip()]
    if lines and not keys:
        raise ConfigError("RAYSPEC_API_KEY holds only white space. Give it a key, or unset it.")
    return keys


def read_options(given: Mapping[str, object]) -> ServerOptions:
    """Check the given options. The API keys come from the environment, unless some are given."""
    defaults = {"api_key": keys_from_environment() or None}
    try:
        return ServerOptions.model_validate({**defaults, **given})
    except ValidationError as error:
        raise ConfigError(explain(error, ServerOptions)) from None
