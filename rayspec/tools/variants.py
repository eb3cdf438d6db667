"""The configurations that one benchmark, evaluation or simulation compares."""

import shlex
from dataclasses import dataclass
from typing import Any

from rayspec.config.parsing import parse_overrides
from rayspec.config.sampling_params import SamplingParams
from rayspec.config.settings import Config, build_config, merge
from rayspec.errors import ConfigError
from rayspec.speculation.proposers import LOOKUPS

_TRANSFORMERS_KEYS = ("target.model", "target.dtype", "draft.model", "speculation.length")
# These settings can change on a running engine.
_TUNABLE: Any = {"speculation": True, "routing": {"policy", "head_start"}, "reward": {"threshold"}}

# These settings apply only to a pool, only to a drafter with a device of its own, and only to a draft model.
_NEED_A_POOL = ("draft.replicas",)
_NEED_A_DEVICE = (*_NEED_A_POOL, "draft.accelerator_type", "speculation.overlap")
_NEED_A_MODEL = (*_NEED_A_DEVICE, "draft.placement", "draft.revision", "draft.window", "speculation.tree")


@dataclass(slots=True, frozen=True)
class Variant:
    """An engine to start."""

    name: str
    config: Config

    @property
    def host(self) -> str:
        """A key that is equal for variants that can take turns on the same loaded models."""
        moves_drafter = self.config.speculation.overlaps and self.config.draft.placement == "auto"
        return f"{self.config.model_dump_json(exclude=_TUNABLE)} {moves_drafter}"

    def tuning(self, shares_salt: bool) -> Config:
        """Return the settings to give the running engine before this variant's turn.

        If all turns share a cache salt, the suffix history is off by default. Otherwise the variant would draft from
        the other variants' answers to the same prompts.
        """
        speculation = self.config.speculation
        if not shares_salt or speculation.suffix != "auto":
            return self.config
        return self.config.model_copy(update={"speculation": speculation.model_copy(update={"suffix": False})})

    def params(self, common: SamplingParams) -> SamplingParams:
        """Add this variant's reward threshold, its one per-request setting, to the common sampling parameters."""
        reward = self.config.reward
        if not reward.on:
            return common
        return common.model_copy(update={"reward_threshold": reward.threshold})


@dataclass(slots=True, frozen=True)
class Server:
    """An OpenAI-compatible server that is already running."""

    name: str
    host: str  # This is the server's URL.


@dataclass(slots=True, frozen=True)
class Transformers:
    """transformers' own `generate`, assisted if there is a draft model."""

    name: str
    config: Config

    @property
    def host(self) -> str:
        return f"transformers {self.name}"


Contender = Variant | Server | Transformers


def parse_variants(texts: list[str], base: dict[str, Any]) -> list[Contender]:
    """Parse variants, each written `NAME`, `NAME: key=value ...`, `NAME: URL` or `NAME: transformers key=value ...`."""
    variants: list[Contender] = []
    for text in texts:
        name, _, rest = (part.strip() for part in text.partition(":"))
        if not name or "=" in name or rest.startswith("//") or name in (variant.name for variant in variants):
            raise ConfigError(f"The variant {text!r} needs a name of its own. Write it like 'plain: draft.model=none'.")
        if rest.startswith(("http://", "https://")):
            variants.append(Server(name, rest.rstrip("/").removesuffix("/v1")))
            continue
        try:
            words = shlex.split(rest)
        except ValueError as error:
            raise ConfigError(f"Cannot read the variant {text!r}: {error}.") from None
        if words[:1] != ["transformers"]:
            variants.append(Variant(name, _config(base, words)))
            continue

        for word in words[1:]:
            key, _, _ = word.partition("=")
            if key not in _TRANSFORMERS_KEYS:
                raise ConfigError(f"transformers cannot honour {word}. Give it only {', '.join(_TRANSFORMERS_KEYS)}.")
        variants.append(Transformers(name, _config(base, words[1:])))
    return variants


def engine_variants(texts: list[str], base: dict[str, Any]) -> list[Variant]:
    """Parse variants as `parse_variants` does, and refuse servers and transformers."""
    variants = []
    for contender in parse_variants(texts, base):
        if not isinstance(contender, Variant):
            raise ConfigError(
                f"The variant {contender.name} is not a rayspec engine, which this command needs. Give settings."
            )
        variants.append(contender)
    return variants


def require_no_adapters(config: Config) -> None:
    """Refuse adapters, which would be loaded but not measured, since no request names one."""
    if config.lora:
        raise ConfigError(
            "This command measures the base model only. Remove the lora settings, or merge the adapter into the model."
        )


def _config(base: dict[str, Any], words: list[str]) -> Config:
    """Return a variant's own settings, merged over the common settings that still apply."""
    common = merge(base)
    own = parse_overrides(words)
    for setting in _ruled_out(own):
        section, key = setting.split(".")
        if common.get(section):
            common[section].pop(key, None)
    config = build_config(common, own)
    require_no_adapters(config)
    return config


def _ruled_out(own: dict[str, Any]) -> tuple[str, ...]:
    """Return the settings that a variant leaves no use for, by removing or moving the draft model."""
    match own:
        case {"draft": {"model": model}} if model in ("none", *LOOKUPS):
            return _NEED_A_MODEL
        case {"draft": {"placement": "colocated"}}:
            return _NEED_A_DEVICE
        case {"draft": {"placement": "dedicated"}}:
            return _NEED_A_POOL
    return ()
