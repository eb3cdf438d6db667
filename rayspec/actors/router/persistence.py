"""What a router keeps in Ray's own store, so that it can go on after Ray has restarted it."""

import json
import pickle
import uuid
from dataclasses import dataclass

from ray import cloudpickle

from rayspec.actors.router.change_log import ChangeLog
from rayspec.actors.router.messages import Publication
from rayspec.actors.router.replica_set import SavedReplicaSet
from rayspec.cluster.ray_internals import store_delete, store_get, store_put
from rayspec.cluster.weight_store import WeightStore
from rayspec.config.settings import Config
from rayspec.planning.model_state import ModelState
from rayspec.planning.topology import Topology
from rayspec.protocol import Vocabulary
from rayspec.scheduler.totals import Totals

# Named engines and the keys in Ray's store are in this namespace.
NAMESPACE = "rayspec"


@dataclass(slots=True, frozen=True)
class RouterSetup:
    """What a router is started with."""

    config: Config
    topology: Topology
    vocabulary: Vocabulary
    store: WeightStore
    # These are the things besides the replicas that decide tokens, such as the chat template, for the fingerprint.
    front_end: tuple[object, ...]


@dataclass(slots=True, frozen=True)
class Snapshot:
    """All that a restarted router needs, except its requests, which the clients send again."""

    replicas: SavedReplicaSet
    num_blocks: int
    models: ModelState
    change_log: ChangeLog
    is_paused: bool
    keeps_answers: bool
    has_engine_trace: bool
    retired_totals: Totals
    num_replays: int
    publication: Publication | None


def deposit(setup: RouterSetup) -> str:
    """Put a router's setup in Ray's store, and return the key to start the router with.

    Large constructor arguments would belong to the driver, and a restart would fail once the driver has gone.
    """
    key = uuid.uuid4().hex
    store_put(NAMESPACE, key, cloudpickle.dumps(setup))
    return key


class RouterStorage:
    """One router's entries in Ray's store."""

    def __init__(self, key: str) -> None:
        """`key` is what `deposit` returned."""
        self._setup_key = key
        self._snapshot_key = f"{key}/saved"
        self._clients_key = f"{key}/clients"

    def read_setup(self) -> RouterSetup:
        return pickle.loads(store_get(NAMESPACE, self._setup_key))

    def read_snapshot(self) -> Snapshot | None:
        """Return the last snapshot. There is none at a router's first start."""
        stored = store_get(NAMESPACE, self._snapshot_key)
        if not stored:
            return None
        return pickle.loads(stored)

    def write_snapshot(self, snapshot: Snapshot) -> None:
        store_put(NAMESPACE, self._snapshot_key, pickle.dumps(snapshot))

    def read_busy_clients(self) -> dict[str, int]:
        return json.loads(store_get(NAMESPACE, self._clients_key) or "{}")

    def write_busy_clients(self, epochs: dict[str, int]) -> None:
        store_put(NAMESPACE, self._clients_key, json.dumps(epochs).encode())

    def delete(self) -> None:
        for key in self._setup_key, self._snapshot_key, self._clients_key:
            store_delete(NAMESPACE, key)
