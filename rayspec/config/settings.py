"""The engine's settings."""

import copy
import datetime
import os
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PlainSerializer,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from rayspec.config.validation import Strict, explain
from rayspec.errors import ConfigError
from rayspec.protocol import MAX_TREE_SIZE, Guidance, PassCost, ProposerSpec
from rayspec.reward.function import RewardFunction
from rayspec.router.autoscaling import Autoscaler
from rayspec.router.placement import Routing
from rayspec.scheduler.limits import Limits
from rayspec.speculation.control.policies.policy import Speculation
from rayspec.speculation.proposers import LOOKUPS

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"

_PROMPT_CHUNK = {"cpu": 256, "cuda": 2048}
_HEAD_START = 128  # tokens
TYPICAL_CONTEXT = 500

Model = str | os.PathLike[str] | Mapping[str, Any]  # a name, a folder or a whole section
Auto = Literal["auto"]
Name = Annotated[str, Field(min_length=1)]
FileName = Annotated[Name, AfterValidator(lambda name: os.path.expanduser(name))]


class TargetConfig(Strict):
    model: Name | None = None
    revision: Name | None = None
    tensor_parallel: PositiveInt = 1
    device: Literal["auto", "cpu", "cuda"] = "auto"
    accelerator_type: Name | None = None
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    activations: Literal["float32", "bfloat16"] = "float32"
    matmul: Literal["exact", "cublas"] = "exact"
    kernels: Literal["auto", "one_tile", "torch"] = "auto"
    threads: PositiveInt | Auto = "auto"
    max_model_len: Annotated[int, Field(ge=2)] | None = None
    kv_cache_tokens: Annotated[int, Field(ge=16)] | None = None
    chat_template: FileName | None = None
    template_date: Annotated[datetime.date, PlainSerializer(str)] | None = None

    @model_validator(mode="after")
    def _matmul_is_used(self) -> Self:
        if self.matmul == "cublas" and self.kernels != "auto":
            raise ValueError(f"kernels={self.kernels} has a matmul of its own. Remove it, or matmul=cublas.")
        return self


class DraftConfig(Strict):
    model: Name | None = None
    revision: Name | None = None
    placement: Literal["auto", "dedicated", "colocated", "pool"] = "auto"
    replicas: PositiveInt | None = None  # in the pool
    accelerator_type: Name | None = None
    quantize: Literal["auto", "none", "int8"] = "auto"
    threads: PositiveInt | Auto = "auto"

    @model_validator(mode="after")
    def _placement_suits(self) -> Self:
        if self.replicas and self.placement not in ("auto", "pool"):
            raise ValueError("replicas is the size of a pool. Set draft.placement=pool, or remove it.")
        if self.accelerator_type and self.placement == "colocated":
            raise ValueError("a colocated drafter uses the target's GPU. Remove accelerator_type, or the placement.")
        return self

    @property
    def pooled(self) -> bool:
        """Whether these settings ask for a pool."""
        return self.placement == "pool" or self.replicas is not None


class SpeculationConfig(Strict):
    policy: Literal["auto", "constant", "heuristic", "svip"] = "auto"
    length: Annotated[int, Field(ge=0, le=40)] | None = None
    entropy_threshold: NonNegativeFloat = 0.6
    overlap: Literal["auto", "none", "batches", "ahead"] = "auto"
    token_budget: PositiveInt | None = None
    lookup: bool | Auto = "auto"
    suffix: bool | Auto = "auto"
    tree: bool | Auto = "auto"

    @model_validator(mode="after")
    def _threshold_is_used(self) -> Self:
        if self.policy != "svip" and self.entropy_threshold != 0.6:
            raise ValueError("entropy_threshold belongs to the svip policy. Set speculation.policy=svip.")
        return self

    @model_validator(mode="after")
    def _tree_is_possible(self) -> Self:
        if self.tree is True and self.overlap == "ahead":
            raise ValueError("overlap=ahead drafts chains. Remove it, or speculation.tree.")
        if self.tree is True and (self.length or 0) > MAX_TREE_SIZE:
            raise ValueError(f"a tree has at most {MAX_TREE_SIZE} tokens. Lower length, or remove speculation.tree.")
        return self

    @property
    def overlaps(self) -> bool:
        return self.overlap in ("batches", "ahead")


class SchedulerConfig(Strict):
    max_running: PositiveInt = 64
    prompt_chunk: PositiveInt | Auto = "auto"
    prefix_cache: bool = True
    swap_space: NonNegativeFloat | Auto = "auto"  # GiB for each rank

    def chunk_on(self, device: str) -> int:
        return _PROMPT_CHUNK[device] if self.prompt_chunk == "auto" else self.prompt_chunk


class TimeoutsConfig(Strict):
    """The engine's time limits, in seconds."""

    placement: PositiveFloat = 30
    load: PositiveFloat = 3600
    job: PositiveFloat = 600
    stall: PositiveFloat = 30
    recovery: PositiveFloat = 600
    pause: PositiveFloat = 3600


class RoutingConfig(Strict):
    policy: Literal["predicted", "least_loaded", "round_robin"] = "predicted"
    predictor: Name | None = None
    ageing: PositiveFloat = 2.0  # a request's predicted length is lowered by this for each second that it waits
    max_replays: NonNegativeInt = 3
    head_start: Annotated[int, Field(ge=0, lt=2**31)] | Auto = "auto"  # tokens
    max_pause: PositiveFloat = 10  # seconds


class AutoscalingConfig(Strict):
    min_replicas: NonNegativeInt = 1
    max_replicas: PositiveInt
    work_per_replica: PositiveFloat = 10_000  # predicted tokens outstanding
    up_seconds: NonNegativeFloat = 5
    down_seconds: NonNegativeFloat = 120


class RewardConfig(Strict):
    model: Name | None = None  # a process reward model, or target
    function: Name | RewardFunction | None = None
    threshold: NonNegativeFloat = 0.7
    delimiter: Name = "\n\n"
    longest_step: PositiveInt = 256

    @model_validator(mode="after")
    def _one_reward(self) -> Self:
        if self.model and self.function:
            raise ValueError("give either model or function.")
        if not self.on and (unused := self.model_dump(exclude_defaults=True)):
            raise ValueError(f"{min(unused)} needs a reward. Name reward.model or reward.function, or remove it.")
        return self

    @property
    def on(self) -> bool:
        return self.model is not None or self.function is not None

    @property
    def has_actor(self) -> bool:
        return self.on and self.model != "target"

    def guidance(self) -> Guidance | None:
        return Guidance(self.threshold, self.delimiter, self.longest_step) if self.on else None


class Config(Strict):
    version: Literal[1] = 1
    target: TargetConfig = TargetConfig()
    draft: DraftConfig = DraftConfig()
    speculation: SpeculationConfig = SpeculationConfig()
    scheduler: SchedulerConfig = SchedulerConfig()
    timeouts: TimeoutsConfig = TimeoutsConfig()
    trace: FileName | None = None
    replicas: PositiveInt = 1
    prefill_replicas: NonNegativeInt = 0
    autoscaling: AutoscalingConfig | None = None
    routing: RoutingConfig = RoutingConfig()
    reward: RewardConfig = RewardConfig()
    lora: dict[Name, Name] = Field(default_factory=dict)  # adapters by name

    @field_validator(
        "target", "draft", "speculation", "scheduler", "timeouts", "routing", "reward", "lora", mode="before"
    )
    @classmethod
    def _empty_section(cls, section: Any) -> Any:
        return {} if section is None else section

    @model_validator(mode="after")
    def _context_fits_cache(self) -> Self:
        context, cache = self.target.max_model_len, self.target.kv_cache_tokens
        if context and cache and context > cache:
            raise ValueError(f"target.max_model_len is {context}: raise target.kv_cache_tokens from {cache} to match.")
        return self

    @model_validator(mode="after")
    def _drafter_suits_speculation(self) -> Self:
        speculation, draft = self.speculation, self.draft_model
        if speculation.overlaps and (draft in LOOKUPS or self.draft.placement == "colocated"):
            raise ValueError(
                f"speculation.overlap={speculation.overlap} needs a draft model on a device of its own. "
                "Name one in draft.model, with draft.placement=dedicated, or remove the overlap."
            )
        if draft in LOOKUPS and speculation.policy == "svip":
            raise ValueError(
                f"svip reads a draft model's entropy, and {draft} has none. Name a draft.model, or another policy."
            )
        if speculation.tree is True and not self.has_draft_model:
            raise ValueError(
                f"speculation.tree needs a draft model, and draft.model is {draft}. Name one, or remove it."
            )
        if self.draft.revision and (draft == "mtp" or not self.has_draft_model):
            raise ValueError(f"draft.revision is for a hub model, and draft.model is {draft}. Remove it.")
        if not self.has_draft_model and speculation.lookup == (draft == "none"):
            raise ValueError(f"speculation.lookup contradicts draft.model={draft}. Remove it.")
        if (draft, speculation.suffix) in (("none", True), ("suffix", False)):
            raise ValueError(f"speculation.suffix contradicts draft.model={draft}. Remove it.")
        return self

    @model_validator(mode="after")
    def _reward_is_possible(self) -> Self:
        if self.reward.on and not self.has_draft_model:
            raise ValueError("Reward-guided decoding needs a draft model to write the steps. Name one in draft.model.")
        obstacles = {
            "speculation.overlap": self.speculation.overlaps,
            "prefill_replicas": self.prefill_replicas,
            "routing.predictor": self.routing.predictor,
            "routing.head_start": self.routing.head_start not in ("auto", 0),
            "A draft pool": self.draft.pooled,
        }
        for key in (key for key, present in obstacles.items() if present and self.reward.on):
            raise ValueError(f"{key} does not work with reward-guided decoding. Remove it, or the reward.")
        return self

    @model_validator(mode="after")
    def _replicas_within_bounds(self) -> Self:
        bounds = self.autoscaling
        if bounds and not bounds.min_replicas <= self.replicas <= bounds.max_replicas:
            raise ValueError(f"replicas is {self.replicas}: set it from autoscaling.min_replicas to max_replicas.")
        return self

    @model_validator(mode="after")
    def _pool_is_used(self) -> Self:
        draft = self.draft
        if (draft.pooled or draft.accelerator_type) and not self.has_draft_model:
            key = "accelerator_type" if draft.accelerator_type else "replicas" if draft.replicas else "placement"
            raise ValueError(f"draft.{key} is for a draft model, and draft.model is {self.draft_model}. Remove it.")
        if (draft.replicas or 1) > self.most_decoders:
            raise ValueError(
                f"draft.replicas is {draft.replicas}, and each replica uses one draft actor. "
                f"Lower it to {self.most_decoders}, or add replicas."
            )
        return self

    @model_validator(mode="after")
    def _accelerators_are_used(self) -> Self:
        if self.target.device == "cpu" and (self.target.accelerator_type or self.draft.accelerator_type):
            raise ValueError("accelerator_type names a kind of GPU, and target.device is cpu. Remove one of them.")
        return self

    @property
    def device(self) -> str:
        """The device that the settings ask for, which may be auto."""
        return "cuda" if self.target.accelerator_type or self.draft.accelerator_type else self.target.device

    @property
    def most_decoders(self) -> int:
        return self.autoscaling.max_replicas if self.autoscaling else self.replicas

    @property
    def most_replicas(self) -> int:
        return self.prefill_replicas + self.most_decoders

    @property
    def head_start(self) -> int:
        if self.routing.head_start != "auto":
            return self.routing.head_start
        return _HEAD_START if self.routing.policy == "predicted" and not self.reward.on else 0

    def require_no_adapter_named(self, served_names: Iterable[str]) -> None:
        for name in self.lora.keys() & {*served_names, self.target_model}:
            raise ConfigError(f"{name} names both an adapter and the target. Rename the adapter.")

    def autoscaler(self) -> Autoscaler | None:
        return Autoscaler(**self.autoscaling.model_dump()) if self.autoscaling else None

    @property
    def target_model(self) -> str:
        return self.target.model or DEFAULT_TARGET

    @property
    def draft_model(self) -> str:
        return self.draft.model or ("ngram" if self.target.model else DEFAULT_DRAFT)

    @property
    def has_draft_model(self) -> bool:
        return self.draft_model not in ("none", *LOOKUPS)

    def limits(
        self,
        device: str,
        blocks: int,
        max_positions: int,
        draft_positions: int,
        proposer: ProposerSpec | None = None,
        predictor: str | None = None,
    ) -> Limits:
        asked = self.scheduler
        return Limits(
            blocks,
            max_positions,
            draft_positions,
            asked.max_running,
            asked.chunk_on(device),
            asked.prefix_cache,
            proposer,
            predictor,
            self.routing.ageing,
            tries_trees=device == "cpu",
            max_pause=self.routing.max_pause,
        )

    def resolved_routing(self, target: PassCost) -> Routing:
        batch = self.scheduler.max_running
        prompt_weight = target.row * batch / target.seconds(batch, batch * TYPICAL_CONTEXT)
        return Routing(
            self.routing.policy,
            prompt_weight,
            self.routing.max_replays,
            self.timeouts.recovery,
            self.scheduler.prefix_cache,
            self.routing.ageing,
            self.head_start,
            self.routing.max_pause,
        )

    def resolved_speculation(self) -> Speculation:
        asked, draft = self.speculation, self.draft_model
        automatic = draft in LOOKUPS or (draft != "none" and asked.policy == "auto")
        lookup = automatic if asked.lookup == "auto" else asked.lookup
        suffix = lookup and asked.policy == "auto" if asked.suffix == "auto" else asked.suffix
        wanted = {draft: draft in LOOKUPS, "ngram": lookup, "suffix": suffix or draft == "suffix"}
        lookups = tuple(name for name, on in wanted.items() if on)
        return Speculation(lookups=lookups, **asked.model_dump(exclude={"lookup", "suffix"}))


def build_config(*layers: Mapping[str, Any], also: Iterable[str] = ()) -> Config:
    """Validate settings. Later layers override earlier ones, key by key."""
    try:
        return Config.model_validate(merge(*layers))
    except ValidationError as error:
        raise ConfigError(explain(error, Config, also)) from None


def model_settings(target: Model | None, draft: Model | None) -> dict[str, Any]:
    return {name: model for name, model in (("target", target), ("draft", draft)) if model is not None}


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merge layers of settings, later over earlier, key by key.

    `target.model` means `model` in the section `target`.
    """
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            if isinstance(key, str) and "." in key:
                key, _, inner = key.partition(".")
                value = {inner: value}
            if key in ("target", "draft") and isinstance(value, str | os.PathLike):
                value = {"model": value}
            if isinstance(value, os.PathLike):
                value = os.fspath(value)
            elif isinstance(value, Mapping) and key == "lora":  # its keys are names, which can have dots
                folders = {name: os.fspath(e) if isinstance(e, os.PathLike) else e for name, e in value.items()}
                value = (merged[key] if isinstance(merged.get(key), dict) else {}) | folders
            elif isinstance(value, Mapping):
                value = merge(merged[key] if isinstance(merged.get(key), dict) else {}, value)
            merged[key] = value if callable(value) else copy.copy(value)
    return merged
