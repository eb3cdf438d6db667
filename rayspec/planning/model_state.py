"""What an engine's replicas must have loaded: which weights and which adapters, or nothing while the engine sleeps."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from rayspec.errors import ConfigError, ResourceError
from rayspec.models.hub.preflight import text_name
from rayspec.models.hub.weight_files import SafetensorsFile
from rayspec.models.specs.model_spec import ModelSpec
from rayspec.models.specs.plan import ModelPlan
from rayspec.planning.fingerprint import FingerprintParts, without_weights
from rayspec.planning.topology import Topology
from rayspec.protocol import MAX_ADAPTERS


@dataclass(slots=True, frozen=True, eq=False)
class ModelState:
    """The models and adapters of an engine. Each change makes a new state. The files are in the `WeightStore`."""

    topology: Topology
    # The first replica that loads the state completes these parts, and all other replicas must match them.
    fingerprint_parts: FingerprintParts = field(default_factory=dict)
    # Each model has its own weight version.
    versions: dict[str, int] = field(default_factory=lambda: {"target": 0, "draft": 0})
    # This maps an adapter's id in the workers to the adapter's file.
    adapters: dict[int, str] = field(default_factory=dict)
    # This maps an adapter's name to its id. An adapter that loses its name stays loaded while requests use it.
    names: dict[str, int] = field(default_factory=dict)
    asleep: bool = False

    @property
    def files(self) -> set[str]:
        """The files in the weight store that this state needs."""
        files = set(self.adapters.values())
        files.update(self.topology.target.spec.updates)
        if self.topology.draft:
            files.update(self.topology.draft.spec.updates)
        return files

    def digest_of(self, adapter_id: int) -> str:
        """Return an adapter's digest, which is the name of its file in the weight store."""
        return Path(self.adapters[adapter_id]).name

    def number_of(self, digest: str) -> int | None:
        """Return the id of the adapter with this digest, or None if no such adapter is loaded."""
        for adapter_id in self.adapters:
            if self.digest_of(adapter_id) == digest:
                return adapter_id
        return None

    def updated(self, model: str, files: list[str], whole: bool, version: int | None) -> "ModelState":
        """Return the state with new weights for `model`, which is `target` or `draft`.

        If `whole` is true, the files replace all earlier weights. Without a `version`, the version goes up by one.
        """
        target = self.topology.target
        draft = self.topology.draft

        if model == "target":
            target = dataclasses.replace(target, spec=_with_update_files(target.spec, files, whole))

        if draft and model == "draft":
            draft = _with_draft_spec(draft, _with_update_files(draft.spec, files, whole))
        elif draft and draft.spec.target:
            draft = _with_draft_spec(draft, _head_spec_for(draft.spec, target.spec))

        if draft and target.drafter:
            target = dataclasses.replace(target, drafter=draft.drafter)

        if version is None:
            version = self.versions[model] + 1
        role = "target" if model == "target" else "drafter"
        return dataclasses.replace(
            self,
            topology=dataclasses.replace(self.topology, target=target, draft=draft),
            fingerprint_parts=without_weights(self.fingerprint_parts, role),
            versions=self.versions | {model: version},
        )

    def with_adapter(self, name: str, file: str) -> "ModelState":
        """Return the state with an adapter under this name. An adapter that is already loaded keeps its id."""
        adapter_id = self.number_of(Path(file).name)
        if adapter_id is None:
            adapter_id = self._free_adapter_id()

        is_on_gpu = self.topology.target.device == "cuda"
        target = dataclasses.replace(self.topology.target, adapters_in_graphs=is_on_gpu)
        return dataclasses.replace(
            self,
            topology=dataclasses.replace(self.topology, target=target),
            adapters={adapter_id: file} | self.adapters,
            names=self.names | {name: adapter_id},
        )

    def without_name(self, name: str) -> "ModelState":
        """Return the state without an adapter's name. The adapter stays until `without_unused` drops it."""
        if name not in self.names:
            raise ConfigError(unknown_adapter(name, self.names))
        names = dict(self.names)
        del names[name]
        return dataclasses.replace(self, names=names)

    def without_unused(self, in_use: Collection[str]) -> "ModelState":
        """Return the state with only the adapters that have a name, or whose digests are in `in_use`."""
        kept_ids = {self.number_of(digest) for digest in in_use}
        kept_ids.update(self.names.values())
        adapters = {adapter_id: file for adapter_id, file in self.adapters.items() if adapter_id in kept_ids}
        return dataclasses.replace(self, adapters=adapters)

    def _free_adapter_id(self) -> int:
        # Id 0 stands for no adapter.
        for adapter_id in range(1, 1 + MAX_ADAPTERS):
            if adapter_id not in self.adapters:
                return adapter_id
        raise ResourceError(f"The engine holds {MAX_ADAPTERS} adapters, which is the most. Remove one first.")


def plans_by_role(topology: Topology) -> dict[str, ModelPlan]:
    """Return the plan of each model that the topology has, under the role that the fingerprint gives the model."""
    plans = {"target": topology.target, "drafter": topology.draft, "reward": topology.reward}
    return {role: plan for role, plan in plans.items() if plan}


def unknown_adapter(name: object, names: Collection[str]) -> str:
    """Return the error message for a request that names an adapter which is not among `names`."""
    problem = f"The engine has no adapter named {name!r:.200}."
    if names:
        return f"{problem} It has {sorted(names)!r:.300}."
    return f"{problem} Load it with add_lora, or name it under `lora`."


def _with_update_files(spec: ModelSpec, new_files: list[str], replaces_all: bool) -> ModelSpec:
    """Lay new files over a model's earlier updates, and drop each earlier file whose tensors are all overwritten."""
    files = list(new_files)
    overwritten: set[str] = set()
    for path in new_files:
        overwritten |= _tensor_names(path)

    if not replaces_all:
        for path in reversed(spec.updates):
            tensor_names = _tensor_names(path)
            if not tensor_names <= overwritten:
                files.insert(0, path)
                overwritten |= tensor_names

    return dataclasses.replace(spec, updates=tuple(files), superseded=spec.superseded or replaces_all)


def _tensor_names(path: str) -> set[str]:
    stored_names = SafetensorsFile(Path(path)).names()
    return {text_name(name) for name in stored_names}


def _head_spec_for(head: ModelSpec, target: ModelSpec) -> ModelSpec:
    """Return the spec of a draft head whose target was updated. A head can take tensors from its target."""
    head = dataclasses.replace(head, target=target)
    if head.source == target.source:
        # An MTP head lies in the target's checkpoint, so the target's updates are also the head's.
        head = dataclasses.replace(head, updates=target.updates, superseded=target.superseded)
    return head


def _with_draft_spec(plan: ModelPlan, spec: ModelSpec) -> ModelPlan:
    assert plan.drafter is not None
    drafter = dataclasses.replace(plan.drafter, spec=spec)
    return dataclasses.replace(plan, spec=spec, drafter=drafter)
