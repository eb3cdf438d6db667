"""The engine's settings. docs/settings.md explains each of them."""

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
from rayspec.protocol import MAX_TREE_SIZE, MIN_DRAFT_WINDOW, Guidance, PassCost, ProposerSpec
from rayspec.reward.function import RewardFunction
from rayspec.router.autoscaling import Autoscaler
from rayspec.router.settings import Routing
from rayspec.scheduler.limits import Limits
from rayspec.speculation.control.policies.policy import Speculation
from rayspec.speculation.proposers import LOOKUPS

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"

# These sections can be given as a model's name alone.
MODEL_SECTIONS = ("target", "draft")

# Estimates of cost assume that a request has this many tokens of context.
TYPICAL_CONTEXT = 500

_DEFAULT_PROMPT_CHUNK_TOKENS = {"cpu": 256, "cuda": 2048}
_DEFAULT_HEAD_START_TOKENS = 128
_DEFAULT_ENTROPY_THRESHOLD = 0.6

# A model is given as a hub name, as a folder, or as its whole section.
Model = str | os.PathLike[str] | Mapping[str, Any]
Auto = Literal["auto"]
Name = Annotated[str, Field(min_length=1)]
FileName = Annotated[Name, AfterValidator(lambda name: os.path.expanduser(name))]


class TargetConfig(Strict):
    """The model whose answers the engine gives, and how that model runs."""

    model: Name | None = None
    revision: Name | None = None
    tokenizer: Name | None = None
    tensor_parallel: PositiveInt = 1
    device: Literal["auto", "cpu", "cuda"] = "auto"
    accelerator_type: Name | None = None
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    quantize: Literal["none", "int8", "int4"] = "none"
    activations: Literal["auto", "float32", "bfloat16", "int8"] = "auto"
    kv_cache_dtype: Literal["auto", "int8"] = "auto"
    matmul: Literal["exact", "cublas"] = "exact"
    kernels: Literal["auto", "one_tile", "torch"] = "auto"
    threads: PositiveInt | Auto = "auto"
    max_model_len: Annotated[int, Field(ge=2)] | None = None
    kv_cache_tokens: Annotated[int, Field(ge=16)] | None = None
    chat_template: FileName | None = None
    template_date: Annotated[datetime.date, PlainSerializer(str)] | None = None

    @model_validator(mode="after")
    def _check_matmul(self) -> Self:
        if self.matmul == "cublas" and self.kernels != "auto":
            raise ValueError(f"kernels={self.kernels} has a matmul of its own. Remove it, or matmul=cublas.")
        return self


class DraftConfig(Strict):
    """Where draft tokens come from, and where a draft model runs."""

    model: Name | None = None
    revision: Name | None = None
    placement: Literal["auto", "dedicated", "colocated", "pool"] = "auto"
    replicas: PositiveInt | None = None  # The draft pool has this many actors.
    accelerator_type: Name | None = None
    quantize: Literal["auto", "none", "int8"] = "auto"
    threads: PositiveInt | Auto = "auto"
    window: NonNegativeInt | Auto = "auto"

    @model_validator(mode="after")
    def _check_window(self) -> Self:
        if self.window != "auto" and 0 < self.window < MIN_DRAFT_WINDOW:
            raise ValueError(f"a window has at least {MIN_DRAFT_WINDOW} tokens. Raise it, or set 0 for no limit.")
        return self

    @property
    def names_window(self) -> bool:
        """Whether these settings ask for a window of a certain size."""
        return self.window not in ("auto", 0)

    @model_validator(mode="after")
    def _check_placement(self) -> Self:
        if self.replicas and self.placement not in ("auto", "pool"):
            raise ValueError("replicas is the size of a pool. Set draft.placement=pool, or remove it.")
        if self.accelerator_type and self.placement == "colocated":
            raise ValueError("a colocated drafter uses the target's GPU. Remove accelerator_type, or the placement.")
        return self

    @property
    def pooled(self) -> bool:
        """Whether these settings ask for a draft pool."""
        return self.placement == "pool" or self.replicas is not None


class SpeculationConfig(Strict):
    """How many tokens are drafted, in what shape, and by which proposers."""

    policy: Literal["auto", "constant", "heuristic", "svip"] = "auto"
    length: Annotated[int, Field(ge=0, le=40)] | None = None
    entropy_threshold: NonNegativeFloat = _DEFAULT_ENTROPY_THRESHOLD
    overlap: Literal["auto", "none", "batches", "ahead"] = "auto"
    token_budget: PositiveInt | None = None
    lookup: bool | Auto = "auto"
    suffix: bool | Auto = "auto"
    tree: bool | Auto = "auto"

    @model_validator(mode="after")
    def _check_entropy_threshold(self) -> Self:
        if self.policy != "svip" and self.entropy_threshold != _DEFAULT_ENTROPY_THRESHOLD:
            raise ValueError("entropy_threshold belongs to the svip policy. Set speculation.policy=svip.")
        return self

    @model_validator(mode="after")
    def _check_tree(self) -> Self:
        if self.tree is not True:
            return self
        if self.overlap == "ahead":
            raise ValueError("overlap=ahead drafts chains. Remove it, or speculation.tree.")
        if self.length is not None and self.length > MAX_TREE_SIZE:
            raise ValueError(f"a tree has at most {MAX_TREE_SIZE} tokens. Lower length, or remove speculation.tree.")
        return self

    @property
    def overlaps(self) -> bool:
        """Whether these settings ask that drafting overlap with verification."""
        return self.overlap in ("batches", "ahead")


class SchedulerConfig(Strict):
    """How one replica batches its requests."""

    max_running: PositiveInt = 64
    prompt_chunk: PositiveInt | Auto = "auto"
    prefix_cache: bool = True
    swap_space: NonNegativeFloat | Auto = "auto"  # Each rank has this many GiB of host memory for swapped KV.

    def chunk_on(self, device: str) -> int:
        """Return the most prompt tokens that one step prefills on this kind of device."""
        if self.prompt_chunk == "auto":
            return _DEFAULT_PROMPT_CHUNK_TOKENS[device]
        return self.prompt_chunk


class TimeoutsConfig(Strict):
    """The engine's time limits, in seconds."""

    placement: PositiveFloat = 30
    load: PositiveFloat = 3600
    job: PositiveFloat = 600
    stall: PositiveFloat = 30
    recovery: PositiveFloat = 600
    pause: PositiveFloat = 3600


class RoutingConfig(Strict):
    """Which replica gets a request, and in what order requests run."""

    policy: Literal["predicted", "least_loaded", "round_robin"] = "predicted"
    predictor: Name | None = None
    ageing: PositiveFloat = 2.0  # A request's predicted length falls by this many tokens for each second that it waits.
    max_replays: NonNegativeInt = 3
    head_start: Annotated[int, Field(ge=0, lt=2**31)] | Auto = "auto"  # The head start is in tokens.
    max_pause: PositiveFloat = 10  # A request is paused for at most this many seconds.


class AutoscalingConfig(Strict):
    """When decode replicas are added and removed."""

    min_replicas: NonNegativeInt = 1
    max_replicas: PositiveInt
    work_per_replica: PositiveFloat = 10_000  # Work is counted in predicted tokens that are outstanding.
    up_seconds: NonNegativeFloat = 5
    down_seconds: NonNegativeFloat = 120


class RewardConfig(Strict):
    """The reward of reward-guided decoding. Without a model or a function, decoding is exact."""

    model: Name | None = None  # This names a process reward model, or is `target`.
    function: Name | RewardFunction | None = None
    threshold: NonNegativeFloat = 0.7
    delimiter: Name = "\n\n"
    longest_step: PositiveInt = 256

    @model_validator(mode="after")
    def _check_one_reward(self) -> Self:
        if self.model and self.function:
            raise ValueError("give either model or function.")
        if not self.on:
            unused_keys = self.model_dump(exclude_defaults=True)
            if unused_keys:
                raise ValueError(
                    f"{min(unused_keys)} needs a reward. Name reward.model or reward.function, or remove it."
                )
        return self

    @property
    def on(self) -> bool:
        """Whether the engine has a reward."""
        return self.model is not None or self.function is not None

    @property
    def has_actor(self) -> bool:
        """Whether the reward needs an actor of its own. The target scores steps in its own workers."""
        return self.on and self.model != "target"

    def guidance(self) -> Guidance | None:
        """Return what a reward-guided request carries of these settings."""
        if not self.on:
            return None
        return Guidance(threshold=self.threshold, delimiter=self.delimiter, longest_step=self.longest_step)


class Config(Strict):
    """All the sections, with the checks that span several sections and the values that follow from them."""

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
    lora: dict[Name, Name] = Field(default_factory=dict)  # This maps each adapter's name to its source.

    @field_validator(
        "target", "draft", "speculation", "scheduler", "timeouts", "routing", "reward", "lora", mode="before"
    )
    @classmethod
    def _none_as_empty_section(cls, section: Any) -> Any:
        """Accept a section with no keys under it, which YAML reads as None."""
        if section is None:
            return {}
        return section

    @model_validator(mode="after")
    def _check_context_fits_cache(self) -> Self:
        context = self.target.max_model_len
        cache = self.target.kv_cache_tokens
        if context and cache and context > cache:
            raise ValueError(f"target.max_model_len is {context}: raise target.kv_cache_tokens from {cache} to match.")
        return self

    @model_validator(mode="after")
    def _check_drafter_suits_speculation(self) -> Self:
        speculation = self.speculation
        draft = self.draft_model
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
        return self

    @model_validator(mode="after")
    def _check_lookups(self) -> Self:
        draft = self.draft_model
        lookup = self.speculation.lookup
        suffix = self.speculation.suffix
        if (draft == "none" and lookup is True) or (draft in LOOKUPS and lookup is False):
            raise ValueError(f"speculation.lookup contradicts draft.model={draft}. Remove it.")
        if (draft == "none" and suffix is True) or (draft == "suffix" and suffix is False):
            raise ValueError(f"speculation.suffix contradicts draft.model={draft}. Remove it.")
        return self

    @model_validator(mode="after")
    def _check_reward(self) -> Self:
        if not self.reward.on:
            return self
        if not self.has_draft_model:
            raise ValueError("Reward-guided decoding needs a draft model to write the steps. Name one in draft.model.")

        conflicts = {
            "speculation.overlap": self.speculation.overlaps,
            "prefill_replicas": self.prefill_replicas > 0,
            "routing.predictor": self.routing.predictor is not None,
            "routing.head_start": self.routing.head_start not in ("auto", 0),
            "draft.window": self.draft.names_window,
            "A draft pool": self.draft.pooled,
        }
        for setting, is_set in conflicts.items():
            if is_set:
                raise ValueError(f"{setting} does not work with reward-guided decoding. Remove it, or the reward.")
        return self

    @model_validator(mode="after")
    def _check_replicas_within_bounds(self) -> Self:
        bounds = self.autoscaling
        if bounds and not bounds.min_replicas <= self.replicas <= bounds.max_replicas:
            raise ValueError(f"replicas is {self.replicas}: set it from autoscaling.min_replicas to max_replicas.")
        return self

    @model_validator(mode="after")
    def _check_draft_placement(self) -> Self:
        draft = self.draft
        needs_draft_model = {
            "accelerator_type": draft.accelerator_type is not None,
            "replicas": draft.replicas is not None,
            "placement": draft.placement == "pool",
            "window": draft.names_window,
        }
        for key, is_set in needs_draft_model.items():
            if is_set and not self.has_draft_model:
                raise ValueError(f"draft.{key} is for a draft model, and draft.model is {self.draft_model}. Remove it.")

        if draft.replicas is not None and draft.replicas > self.most_decoders:
            raise ValueError(
                f"draft.replicas is {draft.replicas}, and each replica uses one draft actor. "
                f"Lower it to {self.most_decoders}, or add replicas."
            )
        return self

    @model_validator(mode="after")
    def _check_accelerators(self) -> Self:
        if self.target.device == "cpu" and self._names_accelerator:
            raise ValueError("accelerator_type names a kind of GPU, and target.device is cpu. Remove one of them.")
        return self

    def with_activations(self, activations: str) -> Self:
        """Return the same settings, with this value of `target.activations`."""
        return self.model_copy(update={"target": self.target.model_copy(update={"activations": activations})})

    def require_no_adapter_named(self, served_names: Iterable[str]) -> None:
        """Refuse an adapter that has one of the target's names, since a request's `model` chooses between them."""
        target_names = {*served_names, self.target_model}
        for name in self.lora:
            if name in target_names:
                raise ConfigError(f"{name} names both an adapter and the target. Rename the adapter.")

    @property
    def target_model(self) -> str:
        return self.target.model or DEFAULT_TARGET

    @property
    def draft_model(self) -> str:
        """The drafter's name. The default draft model suits only the default target, so any other gets a lookup."""
        if self.draft.model:
            return self.draft.model
        if self.target.model:
            return "ngram"
        return DEFAULT_DRAFT

    @property
    def has_draft_model(self) -> bool:
        """Whether the drafter is a model, and not a lookup."""
        return self.draft_model not in ("none", *LOOKUPS)

    @property
    def device(self) -> str:
        """The device that the settings ask for, which may be auto."""
        if self._names_accelerator:
            return "cuda"
        return self.target.device

    @property
    def most_decoders(self) -> int:
        """The most decode replicas that the engine can have at one time."""
        if self.autoscaling:
            return self.autoscaling.max_replicas
        return self.replicas

    @property
    def most_replicas(self) -> int:
        """The most prefill and decode replicas that the engine can have at one time."""
        return self.prefill_replicas + self.most_decoders

    @property
    def head_start(self) -> int:
        """The value of `routing.head_start` in tokens, with auto resolved."""
        if self.routing.head_start != "auto":
            return self.routing.head_start
        if self.routing.policy == "predicted" and not self.reward.on:
            return _DEFAULT_HEAD_START_TOKENS
        return 0

    @property
    def _names_accelerator(self) -> bool:
        return bool(self.target.accelerator_type or self.draft.accelerator_type)

    # The router and the scheduler do not import pydantic. These methods give them their settings as plain records.

    def autoscaler(self) -> Autoscaler | None:
        if self.autoscaling is None:
            return None
        return Autoscaler(**self.autoscaling.model_dump())

    def limits(
        self,
        device: str,
        blocks: int,
        max_positions: int,
        draft_positions: int,
        proposer: ProposerSpec | None = None,
        predictor: str | None = None,
        draft_window: int = 0,
    ) -> Limits:
        """Return a scheduler's limits. The arguments are what only the loaded models can tell."""
        if draft_window:  # A draft model with a window never reaches the end of its own context.
            draft_positions = max_positions
        return Limits(
            blocks=blocks,
            max_positions=max_positions,
            draft_positions=draft_positions,
            draft_window=draft_window,
            max_running=self.scheduler.max_running,
            prompt_chunk=self.scheduler.chunk_on(device),
            prefix_cache=self.scheduler.prefix_cache,
            proposer=proposer,
            predictor=predictor,
            ageing=self.routing.ageing,
            tries_trees=device == "cpu",
            max_pause=self.routing.max_pause,
        )

    def resolved_routing(self, target: PassCost) -> Routing:
        """Return the router's settings, given the cost of the target's forward pass."""
        # A prompt token costs one row of a pass. An output token costs its share of a full decode pass.
        batch_size = self.scheduler.max_running
        decode_seconds = target.seconds(batch_size, batch_size * TYPICAL_CONTEXT)
        prompt_weight = target.row * batch_size / decode_seconds

        return Routing(
            policy=self.routing.policy,
            prompt_weight=prompt_weight,
            max_replays=self.routing.max_replays,
            recovery_seconds=self.timeouts.recovery,
            prefix_cache=self.scheduler.prefix_cache,
            ageing=self.routing.ageing,
            head_start=self.head_start,
            max_pause=self.routing.max_pause,
        )

    def resolved_speculation(self) -> Speculation:
        """Return the speculation settings, with the names of the lookups in place of their switches."""
        settings = self.speculation.model_dump(exclude={"lookup", "suffix"})
        return Speculation(lookups=self._lookups(), **settings)

    def _lookups(self) -> tuple[str, ...]:
        """Return the lookup proposers in the order in which they are tried. A lookup that is the drafter is first."""
        draft = self.draft_model
        has_auto_policy = self.speculation.policy == "auto"

        uses_ngram = self.speculation.lookup
        if uses_ngram == "auto":
            uses_ngram = draft in LOOKUPS or (draft != "none" and has_auto_policy)
        uses_suffix = self.speculation.suffix
        if uses_suffix == "auto":
            uses_suffix = uses_ngram and has_auto_policy

        lookups = []
        if draft in LOOKUPS:
            lookups.append(draft)
        if uses_ngram and draft != "ngram":
            lookups.append("ngram")
        if uses_suffix and draft != "suffix":
            lookups.append("suffix")
        return tuple(lookups)


def build_config(*layers: Mapping[str, Any], also: Iterable[str] = ()) -> Config:
    """Validate settings. Later layers override earlier layers, key by key.

    `also` holds the caller's own keys, which an error suggests for a misspelt key as it does the settings.
    """
    try:
        return Config.model_validate(merge(*layers))
    except ValidationError as error:
        raise ConfigError(explain(error, Config, also)) from None


def model_settings(target: Model | None, draft: Model | None) -> dict[str, Any]:
    """Return the layer of settings that holds whichever of the two models are given."""
    settings = {}
    if target is not None:
        settings["target"] = target
    if draft is not None:
        settings["draft"] = draft
    return settings


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merge layers of settings, later over earlier, key by key.

    The key `target.model` means the key `model` in the section `target`. Paths become strings.
    """
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            if isinstance(key, str) and "." in key:
                key, _, inner_key = key.partition(".")
                value = {inner_key: value}
            if key in MODEL_SECTIONS and isinstance(value, str | os.PathLike):
                value = {"model": value}
            merged[key] = _merge_value(key, earlier=merged.get(key), later=value)
    return merged


def _merge_value(key: str, earlier: Any, later: Any) -> Any:
    """Return a key's value after one more layer. A section is merged, and any other value is replaced by a copy."""
    if not isinstance(later, Mapping):
        if callable(later):  # A reward function can have state, so it is not copied.
            return later
        return copy.copy(_path_as_string(later))

    if not isinstance(earlier, dict):
        earlier = {}
    if key == "lora":  # The keys of this section are adapters' names, in which a dot means nothing.
        return earlier | {name: _path_as_string(source) for name, source in later.items()}
    return merge(earlier, later)


def _path_as_string(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value
