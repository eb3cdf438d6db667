"""The profile and the cache size that a configuration would have."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from rayspec.config.settings import Config
from rayspec.errors import ConfigError
from rayspec.models.specs.plan import Drafter, Models
from rayspec.planning.kv_sizing import Memory, pool_blocks, replica_blocks
from rayspec.planning.nodes import Node
from rayspec.planning.roofline import DATA_SHEETS, Device, estimate
from rayspec.planning.topology import plan_topology
from rayspec.protocol import BLOCK_SIZE, blocks_for
from rayspec.speculation.proposers import LOOKUPS, PROPOSERS
from rayspec.tools.simulation.profile import Costs, DraftRates, Profile

_MEASURED_CACHE_TOKENS = 65536
# Assumed bytes a second. A profile has only the time to read a token's KV, and this gives its size.
_BANDWIDTHS = {"cpu": 30e9, "cuda": 1600e9}


@dataclass(slots=True, frozen=True)
class Hardware:
    profile: Profile
    blocks: int
    max_positions: int
    device: str
    token_bytes: int  # One token's KV has this many bytes on each rank.
    pool: int = 0  # The pool has this many draft actors.
    pool_blocks: int = 0  # Each draft actor has this many KV blocks.
    draft_blocks: int | None = None  # A dedicated drafter has at most this many KV blocks.


HardwareFor = Callable[[Config], Hardware]


def measured(profile: Profile, config: Config) -> Hardware:
    """Describe the hardware from a measured profile, which fixes the models, the ranks and the threads."""
    unused = config.target.model_fields_set - {"kv_cache_tokens", "max_model_len"}
    if unused:
        raise ConfigError(f"A profile fixes target.{min(unused)}. Remove the setting, or use --gpu.")
    if config.draft.model not in (None, "none") or config.draft.model_fields_set - {"model", "placement", "replicas"}:
        raise ConfigError(
            "A profile fixes the drafter. Set only draft.placement, draft.replicas or draft.model=none, or use --gpu."
        )

    pool_size = 0
    if config.has_draft_model and profile.draft and profile.guesses:
        is_dedicated = profile.dedicated if config.draft.placement == "auto" else config.draft.placement == "dedicated"
        needs_own_device = config.speculation.overlaps or config.draft.pooled
        profile = profile.model_copy(update={"dedicated": is_dedicated or needs_own_device})
        if config.draft.pooled:
            pool_size = config.draft.replicas or 1
    else:
        profile = profile.model_copy(update={"draft": None, "dedicated": False})

    device = "cpu" if profile.on_cpu else "cuda"
    blocks = blocks_for(config.target.kv_cache_tokens or _MEASURED_CACHE_TOKENS)
    replicas_per_actor = math.ceil(config.replicas / max(1, pool_size))
    return Hardware(
        profile,
        blocks,
        max_positions=config.target.max_model_len or blocks * BLOCK_SIZE,
        device=device,
        token_bytes=max(1, int(profile.target.context_token * _BANDWIDTHS[device])),
        pool=pool_size,
        pool_blocks=blocks * replicas_per_actor,
    )


def estimated(gpu: str, acceptance: float, config: Config) -> Hardware:
    """Describe the hardware from a GPU's data sheet and the models' configs, with an assumed acceptance rate."""
    from rayspec.models.loading.description import describe

    if config.draft_model in LOOKUPS:
        raise ConfigError("Lookup depends on the text, so it cannot be simulated. Name a --draft model, or none.")
    if config.draft_model == "mtp":
        raise ConfigError("A draft head cannot be estimated. Name a whole --draft model, or give a measured --profile.")
    device = _data_sheet(gpu)
    target = describe(config.target_model, config.target.dtype, config.target.revision).spec
    drafter = None
    if config.has_draft_model:
        drafter = Drafter(describe(config.draft_model, revision=config.draft.revision).spec, PROPOSERS["draft_model"])
    models = Models(target, drafter, target.vocab_size)

    # The plan is made for a cluster that has as many GPUs of each kind as it wants.
    if (config.target.accelerator_type or gpu).upper() != gpu.upper():
        raise ConfigError(f"target.accelerator_type is {config.target.accelerator_type}. Give that as --gpu.")
    kinds = config.target.accelerator_type or gpu.upper(), config.draft.accelerator_type
    topology = plan_topology(config, models, [Node(1e6, 1e6, gpu_type=kind) for kind in kinds], embedded=False)

    draft_device = _data_sheet(config.draft.accelerator_type or gpu)
    shared_blocks = 0
    placements = [
        (Memory(f"{gpu} {rank}", int(device.memory)), topology.target, rank) for rank in range(topology.target.ranks)
    ]
    memory = Memory("the drafter's GPU" if topology.draft_bundle else f"{gpu} 0", int(draft_device.memory))
    if topology.draft and topology.pool:
        shared_blocks = pool_blocks(config, memory, topology.draft, topology.pool)
    elif topology.draft:
        placements.append((memory, topology.draft, 0))

    profile = Profile(
        source=f"{config.target_model} on {gpu}, from its data sheet, with acceptance {acceptance:g} assumed",
        on_cpu=False,
        ranks=topology.target.ranks,
        dedicated=topology.draft_bundle is not None,
        target=Costs.of(estimate(topology.target, device)),
        draft=Costs.of(estimate(topology.draft, draft_device)) if topology.draft else None,
        guesses=DraftRates.assumed(acceptance),
    )
    blocks, draft_blocks = replica_blocks(config, topology, placements)
    positions = min(topology.target.max_positions, blocks * BLOCK_SIZE)
    token_bytes = topology.target.kv_bytes_per_token(0)
    return Hardware(profile, blocks, positions, "cuda", token_bytes, topology.pool, shared_blocks, draft_blocks)


def _data_sheet(gpu: str) -> Device:
    if gpu.upper() in DATA_SHEETS:
        return DATA_SHEETS[gpu.upper()]
    try:
        figures = [float(part) * unit for part, unit in zip(gpu.split(","), (1e9, 1e12, 1e9, 1e9), strict=True)]
    except ValueError:
        figures = [0.0]
    if not all(0 < figure < 1e30 for figure in figures):
        raise ConfigError(
            f"Unknown GPU {gpu!r}. Use one of {', '.join(DATA_SHEETS)}, or give its memory GB/s, dense 16-bit TFLOPS, "
            "GB of memory and link GB/s, like 864,181,48,32."
        )
    return Device(*figures)
