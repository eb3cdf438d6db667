"""Checks that a journal's turns came from the models that are loaded now."""

from typing import Any

from rayspec.actors.client.engine_handle import EngineHandle
from rayspec.config.settings import Config
from rayspec.errors import ConfigError
from rayspec.models.hub.digests import model_digest
from rayspec.planning.activations import other_auto_activations
from rayspec.tools.evaluation.journal import Journal
from rayspec.tools.variants import Variant


def settings_key(config: Config) -> dict[str, Any]:
    """Return what identifies an engine's settings in a journal. The settings must name their activations."""
    # The keys of every release leave out float32, which was once the default.
    if config.target.activations == "float32":
        config = config.with_activations("auto")
    return config.model_dump(exclude_defaults=True)


def began_with_other_activations(journal: Journal, handle: EngineHandle, config: Config, named: list[Config]) -> bool:
    """Return whether the journal has these settings' work only for the other type that `auto` can mean.

    `named` has the settings of all the variants. Work that belongs to one of them says nothing about `auto`.
    """
    plan = handle.topology.target
    other = other_auto_activations(config.target, plan.spec, plan.device, plan.activations)
    if other is None or config.with_activations(other) in named:
        return False
    if journal.get("fingerprint", settings_key(config.with_activations(plan.activations))):
        return False
    if journal.get("fingerprint", settings_key(config.with_activations(other))):
        return True
    return other == "float32" and journal.predates_fingerprints


def record_models(journal: Journal, handle: EngineHandle, variants: list[Variant]) -> None:
    """Refuse an engine whose models have changed since an earlier run, and store what identifies them.

    The variants are those that take turns on the engine, which was started with the settings of the first.
    """
    settings = [settings_key(variant.config) for variant in variants]
    if journal.get("fingerprint", settings[0]) not in (None, handle.fingerprint):
        raise ConfigError("The journal holds answers of these models with other weights. Choose another --output.")

    # The fingerprint leaves out an exact variant's drafter, which still decides the variant's speed.
    if drafter := handle.topology.draft:
        digest = model_digest(drafter.spec)
        if any(journal.get("drafter", each) not in (None, digest) for each in settings):
            raise ConfigError("The journal holds times of this drafter with other weights. Choose another --output.")
        for each in settings:
            journal.put("drafter", each, result=digest)

    journal.put("fingerprint", settings[0], result=handle.fingerprint)
