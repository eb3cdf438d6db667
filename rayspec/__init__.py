"""Exact speculative decoding on Ray."""

import importlib
from typing import TYPE_CHECKING, Any

from rayspec.errors import ConfigError, EngineError, ModelError, RayspecError, RequestError, ResourceError

if TYPE_CHECKING:
    from rayspec.engine import Engine
    from rayspec.outputs import Output
    from rayspec.params import SamplingParams
    from rayspec.protocol import Logprob, Stats

__version__ = "0.1.0"
__all__ = [
    "ConfigError",
    "Engine",
    "EngineError",
    "Logprob",
    "ModelError",
    "Output",
    "RayspecError",
    "RequestError",
    "ResourceError",
    "SamplingParams",
    "Stats",
]

_MODULES = {
    "Engine": "engine",
    "Output": "outputs",
    "SamplingParams": "params",
    "Logprob": "protocol",
    "Stats": "protocol",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `import rayspec` loads neither torch nor Ray."""
    if name not in _MODULES:
        raise AttributeError(f"module 'rayspec' has no attribute {name!r}")
    return getattr(importlib.import_module(f"rayspec.{_MODULES[name]}"), name)
