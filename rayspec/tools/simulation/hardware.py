"""The profile and the cache size that a configuration would have."""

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
    token_bytes: int  # of KV, on one rank
    pool: int = 0  # draft actors
    pool_blocks: int = 0  # KV blocks of each draft actor
    draft_blocks: int | None = None  # the most KV blocks that a dedicated drafter has


HardwareFor = Callable[[Config], Hardware]


def measured(profile: Profile, config: Config) -> Hardware:
    """Describe the hardware from a measured profile, which fixes the models, the ranks and the threads."""
    if unused := config.target.model_fields_set - {"kv_cache_tokens", "max_model_len"}:
        raise ConfigError(f"A profile fixes target.{min(unused)}. Remove the setting, or use --gpu.")
    if config.draft.model not in (None, "none") or config.draft.model_fields_set - {"model", "placement", "replicas"}:
        raise ConfigError(
            "A profile fixes the drafter. Set only draft.placement, draft.replicas or draft.model=none, or use --gpu."
        )
    dedicated = config.draft.placement == "dedicated" or (config.draft.placement == "auto" and profile.dedicated)
    changes = {"dedicated": dedicated or config.speculation.overlaps or config.draft.pooled}
    drafting = config.has_draft_model and profile.draft and profile.guesses
    blocks = blocks_for(config.target.kv_cache_tokens or _MEASURED_CACHE_TOKENS)
    profile = profile.model_copy(update=changes if drafting else {"draft": None, "dedicated": False})
    device, positions = "cpu" if profile.on_cpu else "cuda", config.target.max_model_len or blocks * BLOCK_SIZE
    token_bytes = max(1, int(profile.target.context_token * _BANDWIDTHS[device]))
    pool = config.draft.replicas or 1 if drafting and config.draft.pooled else 0
    return Hardware(profile, blocks, positions, device, token_bytes, pool, blocks * -(-config.replicas // max(1, pool)))


def estimated(gpu: str, acceptance: float, config: Config) -> Hardware:
    """Describe the hardware from a GPU's data sheet and the models' configs, with an assumed acceptance rate."""
    from rayspec.models.loading.description import describe

    if config.draft_model in LOOKUPS:
        raise ConfigError("Lookup depends on the text, so it cannot be simulated. Name a --draft model, or none.")
    if config.draft_model == "mtp":
        raise ConfigError("A draft head cannot be estimated. Name a whole --draft model, or give a measured --profile.")
    device, target = _data_sheet(gpu), describe(config.target_model, config.target.dtype, config.target.revision).spec
    draft = describe(config.draft_model, revision=config.draft.revision).spec if config.has_draft_model else None
    models = Models(target, Drafter(draft, PROPOSERS["draft_model"]) if draft else None, target.vocab_size)
    if (config.target.accelerator_type or gpu).upper() != gpu.upper():
        raise ConfigError(f"target.accelerator_type is {config.target.accelerator_type}. Give that as --gpu.")
    kinds = config.target.accelerator_type or gpu.upper(), config.draft.accelerator_type
    topology = plan_topology(config, models, [Node(1e6, 1e6, gpu_type=kind) for kind in kinds], embedded=False)
    draft_device, shared_blocks = _data_sheet(config.draft.accelerator_type or gpu), 0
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
    if not all(0 < each < 1e30 for each in figures):
        raise ConfigError(
            f"Unknown GPU {gpu!r}. Use one of {', '.join(DATA_SHEETS)}, or give its memory GB/s, dense 16-bit TFLOPS, "
            "GB of memory and link GB/s, like 864,181,48,32."
        )
    return Device(*figures)
