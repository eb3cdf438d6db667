"""Refuses to read a model's folder again if its weights have changed since the engine first read them.

An engine keeps no copy of the weights that it started with, and a trainer may overwrite their folder.
"""

from rayspec.cluster.weight_store import WeightStore
from rayspec.errors import ModelError
from rayspec.models.hub.digests import folder_digest
from rayspec.models.specs.model_spec import ModelSpec
from rayspec.models.specs.plan import ModelPlan


def require_unchanged(store: WeightStore, role: str, plan: ModelPlan) -> None:
    """Check this node's copy of every folder that loading the plan reads. The first call records their digests."""
    for owner, spec in _models_read(role, plan).items():
        if spec.superseded or spec.revision is not None:  # A commit on the hub cannot change.
            continue
        digest = folder_digest(spec)
        if digest != store.starting_digest(owner, digest):
            raise ModelError(
                f"The {owner}'s weights in {spec.source} are not those that the engine started with, and it still "
                f"needs those. Put them back, or first replace all of the {owner}'s tensors in one update."
            )


def _models_read(role: str, plan: ModelPlan) -> dict[str, ModelSpec]:
    """Return the models whose files a plan reads, by their roles."""
    models = {role: plan.spec}
    if plan.spec.target:  # A draft head can borrow its target's embedding and output head.
        models["target"] = plan.spec.target
    if plan.drafter:  # A target runs the projection of its draft head.
        models["drafter"] = plan.drafter.spec
    return models
