"""A running engine, as its clients know it."""

from dataclasses import dataclass

from rayspec.actors.router.actor import Router
from rayspec.cluster.calls import Handle
from rayspec.cluster.weight_store import WeightStore
from rayspec.config.settings import TimeoutsConfig
from rayspec.frontend.prompts import PromptEncoder
from rayspec.models.specs.manifest import TensorManifest
from rayspec.planning.topology import Topology


@dataclass(slots=True, frozen=True)
class EngineHandle:
    """All that a process needs in order to use an engine. It can be pickled."""

    actor: Handle[Router]
    encoder: PromptEncoder
    model: str
    sampling_defaults: dict[str, float]
    # This many requests can run at once.
    capacity: int
    topology: Topology
    timeouts: TimeoutsConfig
    # This is the fingerprint of the weights that the engine started with.
    fingerprint: str
    # This describes the engine in one line, for a log.
    summary: str
    store: WeightStore
    # These list the tensors of the models, under the keys "target" and "draft".
    manifests: dict[str, TensorManifest]
