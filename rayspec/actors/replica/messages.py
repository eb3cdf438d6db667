"""What the router and a replica's coordinator tell each other."""

from dataclasses import dataclass, field

from rayspec.cluster.calls import Call
from rayspec.cluster.logs import LogLine
from rayspec.cluster.weight_store import WeightStore
from rayspec.config.settings import Config
from rayspec.models.specs.manifest import TensorManifest
from rayspec.planning.fingerprint import FingerprintParts
from rayspec.planning.topology import Topology
from rayspec.protocol import Array, Vocabulary
from rayspec.scheduler.capacity import CapacityReport
from rayspec.scheduler.engine_core import Failure
from rayspec.scheduler.timeline import Interval
from rayspec.scheduler.totals import Totals

# The KV of a request that moves to another replica is in Ray's object store, as one object from each worker.
KVParts = list[Call[list[Array]]]


@dataclass(slots=True, frozen=True)
class ReplicaSetup:
    """What a coordinator is started with."""

    replica_id: int
    config: Config
    topology: Topology
    vocabulary: Vocabulary
    store: WeightStore
    router_actor_id: str


@dataclass(slots=True, frozen=True)
class Loaded:
    """What a replica reports once its models are loaded and warmed up."""

    max_model_len: int
    kv_cache_tokens: int
    kernels: str
    warnings: tuple[str, ...]
    fingerprint_parts: FingerprintParts
    # The router adds these, under the keys "target" and "draft".
    manifests: dict[str, TensorManifest] = field(default_factory=dict)


@dataclass(slots=True, frozen=True)
class WantedModels:
    """The models and adapters that a replica is to have loaded."""

    # This is None while the engine sleeps.
    topology: Topology | None
    # The replica refuses to load models that differ from these.
    fingerprint_parts: FingerprintParts
    # These are the adapters' files, by the adapters' numbers.
    adapters: dict[int, str]


@dataclass(slots=True, frozen=True)
class Adoption:
    """A replica's answer to a router that takes it over."""

    # These requests came from an earlier incarnation of the router. Their clients send them again.
    dropped_request_ids: list[str]
    capacity: CapacityReport


@dataclass(slots=True, frozen=True)
class Command:
    """The requests that a replica is to stop, to give back if they still wait, and to start, in that order."""

    stops: list[str]
    give_back: list[str]
    # This is an encoded list of `EngineRequest`.
    starts: bytes
    # These are the requests in `starts` whose KV another replica has computed.
    saved_kv: dict[str, KVParts]


@dataclass(slots=True, frozen=True)
class PollResult:
    """What a replica has done since the last poll.

    The totals and the timeline come with the outputs, so that a crash loses none of them.
    """

    # This is an encoded list of `EngineOutput`.
    outputs: bytes
    capacity: CapacityReport
    saved_kv: dict[str, KVParts]
    failure: Failure | None
    totals: Totals
    intervals: list[Interval]
    log: list[LogLine]
