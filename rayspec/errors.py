"""The errors that rayspec raises on purpose. Each message names the cause and the fix."""

import re
from typing import ClassVar

_FIELD_PREFIX = re.compile(r"([\w.]+): ")


class RayspecError(Exception):
    """The base class of all of rayspec's errors."""


class ConfigError(RayspecError, ValueError):
    """A setting, or a file of settings or prompts, is wrong."""


class ModelError(RayspecError):
    """A model cannot be found, read or used."""


class ResourceError(RayspecError):
    """The cluster is out of reach, or lacks the memory or devices."""


class RequestError(RayspecError, ValueError):
    """A prompt or its sampling parameters are wrong.

    A message about one field starts with that field's path and a colon, as in "top_p: should be at most 1".
    """

    # HTTP clients get this as `error.code`. A code belongs to a class, so it survives pickling between Ray's processes.
    code: ClassVar[str | None] = None

    @property
    def param(self) -> str | None:
        """The path of the field that is wrong, if the error is about one field."""
        prefix = _FIELD_PREFIX.match(str(self))
        if prefix is None:
            return None
        return prefix[1]


class ContextLengthError(RequestError):
    """A prompt, or a prompt together with its answer, is longer than the model's context."""

    code = "context_length_exceeded"


class EngineError(RayspecError):
    """The engine is closed, or failed while it ran a request."""


class DeadEndError(RequestError, EngineError):
    """A request's own settings left it no token to sample, which showed only while it ran."""
