"""Sizes settings against devices with the engine's own planning, from the configs in examples/models."""

import dataclasses
from pathlib import Path

from rayspec.models.loading.description import describe
from rayspec.models.loading.eagle_config import default_aux_layers
from rayspec.models.specs.model_spec import Eagle
from rayspec.models.specs.plan import Drafter, Models
from rayspec.planning.kv_sizing import Memory, cache_blocks, pool_blocks, replica_blocks
from rayspec.planning.topology import plan_topology
from rayspec.protocol import BLOCK_SIZE
from rayspec.tools.training.network import head_spec
from tests.support.fake_models import PLAIN

ROOT = Path(__file__).parents[2]

# Free bytes by a card's nominal GB. With ECC on, torch sees 21.9 GiB of an L4 or an A10G and 44.3 GiB of an L40S.
# The CUDA context takes up to 0.5 GiB of that.
GPU_FREE_BYTES = {24: int(21.4 * 2**30), 48: int(43.8 * 2**30)}


def spec(model):
    folder = model.rpartition("/")[2].lower().replace("-instruct", "")
    return describe(str(ROOT / "examples/models" / folder)).spec


def topology_on(config, nodes):
    target = spec(config.target_model)
    if config.draft_model.endswith("-head"):  # the shape that `rayspec train` gives it
        draft = dataclasses.replace(
            head_spec(target), target=target, aux_layers=default_aux_layers(target.layers), eagle=Eagle("midlayer")
        )
    else:
        draft = spec(config.draft_model)
    return plan_topology(
        config, Models(target, draft and Drafter(draft, PLAIN), target.vocab_size), nodes, embedded=False
    )


def cache_tokens(config, topology, free_bytes):
    """The smaller KV cache's size when each GPU, or the one host, has `free_bytes`. Raises if nothing fits."""

    def memory(gpu):
        return Memory(f"GPU {gpu}" if topology.target.device == "cuda" else "the host", free_bytes)

    ranks = topology.target.ranks
    placements = [(memory(rank), topology.target, rank) for rank in range(ranks)]
    if topology.pool:
        shared = pool_blocks(config, memory(ranks), topology.draft, topology.pool)
        return min(shared, cache_blocks(config, placements)) * BLOCK_SIZE
    placements.append((memory(ranks if topology.draft_bundle else 0), topology.draft, 0))
    return min(filter(None, replica_blocks(config, topology, placements))) * BLOCK_SIZE
