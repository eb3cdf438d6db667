"""What an engine's replicas are to hold: which weights, which adapters, or nothing while it sleeps."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from safetensors import safe_open

from rayspec.errors import ConfigError, ResourceError
from rayspec.models.hub.preflight import text_name
from rayspec.models.specs.model_spec import ModelSpec
from rayspec.models.specs.plan import ModelPlan
from rayspec.planning.fingerprint import FingerprintParts, without_weights
from rayspec.planning.topology import Topology
from rayspec.protocol import MAX_ADAPTERS


@dataclass(slots=True, frozen=True, eq=False)
class ModelState:
    """The models and adapters of an engine. Each change makes a new one. Its files are in the `WeightStore`."""

    topology: Topology
    fingerprint_parts: FingerprintParts = field(
        default_factory=dict
    )  # the first replica to load completes it, and all must have it
    versions: dict[str, int] = field(default_factory=lambda: {"target": 0, "draft": 0})
    adapters: dict[int, str] = field(default_factory=dict)  # each one's file, by its number in the workers
    names: dict[str, int] = field(default_factory=dict)  # an adapter that loses its name stays while it is in use
    asleep: bool = False

    @property
    def files(self) -> set[str]:
        specs = (plan.spec for plan in (self.topology.target, self.topology.draft) if plan)
        return {*self.adapters.values(), *(path for spec in specs for path in spec.updates)}

    def digest_of(self, adapter: int) -> str:
        return Path(self.adapters[adapter]).name

    def number_of(self, digest: str) -> int | None:
        return next((each for each in self.adapters if self.digest_of(each) == digest), None)

    def updated(self, model: str, files: list[str], whole: bool, version: int | None) -> "ModelState":
        """Return it with new weights for the target or the draft model. If `whole`, they replace all earlier ones."""
        target, draft = self.topology.target, self.topology.draft
        if model == "target":
            target = dataclasses.replace(target, spec=_with_files(target.spec, files, whole))
        if draft and model == "draft":
            draft = _with_draft_spec(draft, _with_files(draft.spec, files, whole))
        elif draft and draft.spec.target:  # a head can take tensors from its target, and an MTP head takes all
            spec = dataclasses.replace(draft.spec, target=target.spec)
            if spec.source == target.spec.source:
                spec = dataclasses.replace(spec, updates=target.spec.updates, superseded=target.spec.superseded)
            draft = _with_draft_spec(draft, spec)
        if draft and target.drafter:
            target = dataclasses.replace(target, drafter=draft.drafter)
        return dataclasses.replace(
            self,
            topology=dataclasses.replace(self.topology, target=target, draft=draft),
            fingerprint_parts=without_weights(self.fingerprint_parts, "target" if model == "target" else "drafter"),
            versions=self.versions | {model: self.versions[model] + 1 if version is None else version},
        )

    def with_adapter(self, name: str, file: str) -> "ModelState":
        free = (each for each in range(1, 1 + MAX_ADAPTERS) if each not in self.adapters)
        if (number := self.number_of(Path(file).name) or next(free, None)) is None:
            raise ResourceError(f"The engine holds {MAX_ADAPTERS} adapters, which is the most. Remove one first.")
        target = self.topology.target
        return dataclasses.replace(
            self,
            topology=dataclasses.replace(
                self.topology, target=dataclasses.replace(target, adapters_in_graphs=target.device == "cuda")
            ),
            adapters={number: file} | self.adapters,
            names=self.names | {name: number},
        )

    def without_name(self, name: str) -> "ModelState":
        if name not in self.names:
            raise ConfigError(unknown_adapter(name, self.names))
        return dataclasses.replace(self, names={each: number for each, number in self.names.items() if each != name})

    def without_unused(self, in_use: Collection[str]) -> "ModelState":
        """Return it with only the adapters that have a name, or one of these digests."""
        kept = {*map(self.number_of, in_use), *self.names.values()}
        return dataclasses.replace(self, adapters={n: file for n, file in self.adapters.items() if n in kept})


def plans_by_role(topology: Topology) -> dict[str, ModelPlan]:
    plans = {"target": topology.target, "drafter": topology.draft, "reward": topology.reward}
    return {role: plan for role, plan in plans.items() if plan}


def unknown_adapter(name: object, names: Collection[str]) -> str:
    known = f"It has {sorted(names)!r:.300}." if names else "Load it with add_lora, or name it under `lora`."
    return f"The engine has no adapter named {name!r:.200}. {known}"


def _with_files(spec: ModelSpec, files: list[str], whole: bool) -> ModelSpec:
    """Put files over a model's earlier ones, and leave out those of which nothing would be read."""
    kept, hidden = list(files), {name for path in files for name in _names_in(path)}
    for path in () if whole else reversed(spec.updates):
        if not (names := _names_in(path)) <= hidden:
            kept, hidden = [path, *kept], hidden | names
    return dataclasses.replace(spec, updates=tuple(kept), superseded=spec.superseded or whole)


def _names_in(path: str) -> set[str]:
    with safe_open(path, framework="numpy") as file:
        return {*map(text_name, file.keys())}


def _with_draft_spec(plan: ModelPlan, spec: ModelSpec) -> ModelPlan:
    assert plan.drafter is not None
    return dataclasses.replace(plan, spec=spec, drafter=dataclasses.replace(plan.drafter, spec=spec))
