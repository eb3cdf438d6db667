"""Exact speculative decoding on Ray."""

import importlib
from typing import TYPE_CHECKING, Any

from rayspec.errors import ConfigError, EngineError, ModelError, RayspecError, RequestError, ResourceError
from rayspec.protocol.version import __version__ as __version__

if TYPE_CHECKING:
    from rayspec.actors.replica.status import ReplicaInfo
    from rayspec.config.sampling_params import SamplingParams
    from rayspec.engine import Engine
    from rayspec.frontend.outputs import Output
    from rayspec.model_actors import ModelActors
    from rayspec.protocol import Logprob, Stats, TokenSequence

__all__ = [
    "ConfigError",
    "Engine",
    "EngineError",
    "Logprob",
    "ModelActors",
    "ModelError",
    "Output",
    "RayspecError",
    "ReplicaInfo",
    "RequestError",
    "ResourceError",
    "SamplingParams",
    "Stats",
    "TokenSequence",
]

_MODULES = {
    "Engine": "engine",
    "ModelActors": "model_actors",
    "Output": "frontend.outputs",
    "ReplicaInfo": "actors.replica.status",
    "SamplingParams": "config.sampling_params",
    "Logprob": "protocol",
    "Stats": "protocol",
    "TokenSequence": "protocol",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `import rayspec` loads neither torch nor Ray."""
    if name == "data":
        return importlib.import_module("rayspec.data")
    if name not in _MODULES:
        raise AttributeError(f"module 'rayspec' has no attribute {name!r}")
    return getattr(importlib.import_module(f"rayspec.{_MODULES[name]}"), name)
