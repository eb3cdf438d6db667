"""The configurations that one benchmark or simulation compares."""

import shlex
from dataclasses import dataclass
from typing import Any

from rayspec.config import Config, build_config
from rayspec.errors import ConfigError
from rayspec.settings_text import parse_overrides


@dataclass(slots=True, frozen=True)
class Variant:
    name: str
    config: Config | None = None  # an engine to start, or else
    url: str | None = None  # a server that is already running

    @property
    def host(self) -> str:
        """Equal for variants that can take turns on the same loaded models."""
        if self.config is None:
            return str(self.url)
        moves_drafter = self.config.speculation.overlaps and self.config.draft.placement == "auto"
        return f"{self.config.model_dump_json(exclude={'speculation': True, 'routing': {'policy'}})} {moves_drafter}"


def parse_variants(texts: list[str], base: dict[str, Any]) -> list[Variant]:
    """Each text is `NAME`, `NAME: key=value ...` or `NAME: URL`."""
    variants: list[Variant] = []
    for text in texts:
        name, _, rest = (part.strip() for part in text.partition(":"))
        if not name or "=" in name or rest.startswith("//") or name in (variant.name for variant in variants):
            raise ConfigError(f"The variant {text!r} needs a name of its own. Write it like 'plain: draft.model=none'.")
        if rest.startswith(("http://", "https://")):
            variants.append(Variant(name, url=rest.rstrip("/").removesuffix("/v1")))
            continue
        try:
            words = shlex.split(rest)
        except ValueError as error:
            raise ConfigError(f"Cannot read the variant {text!r}: {error}.") from None
        variants.append(Variant(name, build_config(base, parse_overrides(words))))
    return variants
