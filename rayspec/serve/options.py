"""The server's own options, beside the engine's settings."""

import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, ValidationError, field_validator, model_validator

from rayspec.config.validation import Strict, explain
from rayspec.errors import ConfigError
from rayspec.frontend.parser_names import Parsers

DRAIN_SECONDS = 600  # that running requests get to finish, once the server is told to stop
CONTROLS_NEED_KEY = "The controls can replace the model, so they need an API key. Set --api-key or RAYSPEC_API_KEY."

_Key = Annotated[str, Field(min_length=1)]


class ServerOptions(Strict):
    api_key: Annotated[list[_Key], Field(min_length=1)] | None = None
    share_between_callers: bool = False
    served_model_name: list[str] = Field(default_factory=list)
    max_queued: NonNegativeInt = 256
    reasoning_parser: str | None = None
    tool_call_parser: str = "auto"
    allowed_origins: list[str] = Field(default_factory=list)
    log_level: Literal["debug", "info", "warning", "error", "critical"] = "info"
    metric_prefix: Annotated[str, Field(pattern="^[A-Za-z_][A-Za-z0-9_:]*$")] = "rayspec:"
    enable_controls: bool = False
    engine: str | None = None  # a named engine to serve, in place of settings
    config: str | None = None

    @field_validator("api_key", "served_model_name", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("log_level", mode="before")
    @classmethod
    def _any_case(cls, value: Any) -> Any:
        return value.lower() if isinstance(value, str) else value

    @field_validator("metric_prefix")
    @classmethod
    def _separated(cls, prefix: str) -> str:
        return prefix if prefix.endswith((":", "_")) else f"{prefix}:"

    @field_validator("allowed_origins", mode="before")
    @classmethod
    def _origins(cls, value: Any) -> Any:
        """Take one or many, also with commas or as the JSON list of vLLM's flag, and spell them as browsers do."""
        listed = re.findall(
            r"""(?:\[[\da-fA-F:]+]|[^][\s,"'])+""", " ".join(map(str, value if isinstance(value, list) else [value]))
        )
        origins = [each.lower().rstrip("/") for each in listed]
        for origin in (each for each in origins if not re.fullmatch(r"\*|[\w+.-]+://[^/*?#]+", each)):
            raise ValueError(f"{origin!r} is no origin. Write it like https://chat.example.com, or * for all.")
        return origins

    @model_validator(mode="after")
    def _parsers_exist(self) -> Self:
        self.parsers()
        return self

    def parsers(self) -> Parsers:
        return Parsers(self.reasoning_parser, self.tool_call_parser)


def keys_from_environment() -> list[str]:
    """Read the API keys in RAYSPEC_API_KEY, which has one on each line."""
    lines = os.environ.get("RAYSPEC_API_KEY", "").splitlines()
    keys = [line.strip() for line in lines if line.strip()]
    if lines and not keys:
        raise ConfigError("RAYSPEC_API_KEY holds only white space. Give it a key, or unset it.")
    return keys


def read_options(given: Mapping[str, Any]) -> ServerOptions:
    try:
        return ServerOptions.model_validate({"api_key": keys_from_environment() or None, **given})
    except ValidationError as error:
        raise ConfigError(explain(error, ServerOptions)) from None
