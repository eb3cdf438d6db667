"""Builds a decoder from a plan."""

from rayspec.kernels.interface import Kernels
from rayspec.models.checkpoint import Checkpoint
from rayspec.models.collectives import Ranks
from rayspec.models.decoder import Decoder
from rayspec.models.hub import weight_files
from rayspec.models.weights import WeightLoader
from rayspec.workers.plan import ModelPlan


def load_decoder(plan: ModelPlan, kernels: Kernels, blocks: int, rank: int = 0) -> Decoder:
    spec, shards = plan.spec, plan.shards
    checkpoint = Checkpoint(spec.source, weight_files(spec.source, spec.revision))
    weights = WeightLoader(checkpoint, spec, shards[rank], kernels, plan.int8).load()
    decoder = Decoder(spec, weights, kernels, shards, Ranks(rank, plan.ranks))
    decoder.allocate(blocks, plan.max_positions)
    return decoder
