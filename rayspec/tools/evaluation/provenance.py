"""Checks that a journal's turns came from the models that are loaded now."""

from rayspec.actors.client.engine_handle import EngineHandle
from rayspec.errors import ConfigError
from rayspec.models.hub.digests import model_digest
from rayspec.tools.evaluation.journal import Journal
from rayspec.tools.variants import Variant


def record_models(journal: Journal, handle: EngineHandle, variants: list[Variant]) -> None:
    """Refuse an engine whose models have changed since an earlier run, and store what identifies them.

    The variants are those that take turns on the engine, which was started with the settings of the first.
    """
    settings = [variant.config.model_dump(exclude_defaults=True) for variant in variants]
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
