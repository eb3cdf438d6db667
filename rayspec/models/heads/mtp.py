"""A target's own multi-token prediction head (arXiv 2412.19437), in Qwen3.5's layout.

It joins a token's embedding with the target's final state before it, and runs one attention layer of the target's kind.
"""

import dataclasses
from pathlib import Path

from rayspec.errors import ModelError
from rayspec.kernels.interface import Kernels
from rayspec.models.decoder import Decoder, Weights
from rayspec.models.distributed.collectives import Ranks
from rayspec.models.families import family_class
from rayspec.models.forward.paged_model import Pass
from rayspec.models.heads.head import carried, from_position_one
from rayspec.models.hub.folder import listed_tensors
from rayspec.models.layers.activations import Activations
from rayspec.models.layers.attention import SelfAttention
from rayspec.models.layers.layer import PreNormLayer
from rayspec.models.specs.model_spec import Attention, ModelSpec
from rayspec.models.specs.plan import ModelPlan
from rayspec.models.specs.sharding import shards
from rayspec.models.weights.checkpoint import Checkpoint
from rayspec.models.weights.loader import Projection, WeightLoader


def has_mtp(target: ModelSpec, folder: Path) -> bool:
    """Whether the target has an MTP head. Quantising or fine-tuning may have dropped one that its config names."""
    listed = listed_tensors(folder) if target.mtp_layers == 1 else []
    return listed is None or any(name.startswith("mtp.fc.") for name in listed)


def describe_mtp(target: ModelSpec, folder: Path) -> ModelSpec:
    if not has_mtp(target, folder):
        raise ModelError(
            f"draft.model is mtp, but {target.source} has no MTP head of one layer in Qwen3.5's layout. "
            "Name a draft model or a draft head, or use ngram."
        )
    layer = next(each for each in target.stack if isinstance(each.mixer, Attention))
    return dataclasses.replace(target, stack=(layer,), target=target)


class MtpDecoder(Decoder):
    def __init__(self, plan: ModelPlan, kernels: Kernels, blocks: int) -> None:
        spec, tensors = plan.spec, Checkpoint.of(plan.spec)
        loader = WeightLoader(tensors, spec, shards(spec, 1, plan.vocab_size)[0], kernels, plan.int8)
        (embedding, head), family = loader.embedding_and_head(), family_class(spec.family)(loader)
        self._norms = [family.norm(f"mtp.pre_fc_norm_{name}") for name in ("embedding", "hidden")]
        self._join = loader.weight(Projection("mtp.fc", spec.hidden_size, 2 * spec.hidden_size))
        layer = family.layer("mtp.layers.0", 0)
        assert isinstance(layer, PreNormLayer) and isinstance(layer.mixer, SelfAttention)
        layer = dataclasses.replace(layer, mixer=from_position_one(layer.mixer))
        weights = Weights(embedding, [layer], family.norm("mtp.norm"), head, loader.operand)
        tensors.require_all_read((), under="mtp.")
        super().__init__(spec, weights, kernels, plan.vocab_size, Ranks(), blocks, plan.max_positions)

    def _compute(self, prepared: Pass) -> None:
        flow = Activations(self, prepared, self.weights.operand)
        both, sources = flow.buffer("both", 2 * flow.width), (flow.residual, carried(self, prepared))
        self._embed(prepared, flow.residual)
        for source, norm, half in zip(sources, self._norms, both.chunk(2, dim=1), strict=True):
            self.kernels.add_and_norm(source, None, norm, flow.epsilon, prepared.hidden)
            self.kernels.copy(prepared.hidden, half)
        self.kernels.linear(self._join, both, flow.residual)
        self._run_layers(flow)
