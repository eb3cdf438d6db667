"""A running engine, as its clients know it."""

from dataclasses import dataclass
from typing import Any

from rayspec.cluster.weight_store import WeightStore
from rayspec.config.settings import TimeoutsConfig
from rayspec.frontend.prompts import PromptEncoder
from rayspec.models.specs.manifest import TensorManifest
from rayspec.planning.topology import Topology


@dataclass(slots=True, frozen=True)
class EngineHandle:
    """All that a process needs to use an engine. It can be pickled."""

    actor: Any
    encoder: PromptEncoder
    model: str
    sampling_defaults: dict[str, float]
    capacity: int  # the requests that can run at once
    topology: Topology
    timeouts: TimeoutsConfig
    fingerprint: str  # of the weights that it started with
    summary: str  # for a log
    store: WeightStore
    manifests: dict[str, TensorManifest]  # of the target and the draft model
