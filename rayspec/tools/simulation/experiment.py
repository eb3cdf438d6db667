"""Runs one configuration on one trace."""

import dataclasses
import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from random import Random

from numpy.random import default_rng

from rayspec.config.settings import Config
from rayspec.errors import ConfigError
from rayspec.planning.kv_sizing import with_swap
from rayspec.protocol import BLOCK_SIZE, EngineOutput, EngineRequest, Sampling
from rayspec.router.draft_pool import assign_drafters
from rayspec.router.replica import Replica
from rayspec.scheduler.engine_core import EngineCore
from rayspec.scheduler.executors import build_executor
from rayspec.speculation.proposers import PROPOSERS
from rayspec.tools.simulation.hardware import Hardware
from rayspec.tools.simulation.traffic import Arrival
from rayspec.tools.simulation.transfers import TimedConnector
from rayspec.tools.simulation.workers import END, PROMPT, DeviceClock, simulated_pool_worker, simulated_workers
from rayspec.tools.simulation.world import PoolSite, Site, World
from rayspec.tools.variants import Variant

_POOL_RATIOS = (2, 4, 8)  # the replicas for each draft actor that are tried


@dataclass(slots=True, frozen=True)
class Load:
    arrivals: list[Arrival]
    concurrency: int | None  # a closed loop of this many clients, in place of the arrival times
    correlation: float  # of the predicted and the true log length; 1 is an oracle


@dataclass(slots=True)
class Timing:
    """When one request was submitted and answered, in virtual seconds."""

    output: int  # tokens
    submitted: float
    first_token: float = math.nan
    finished: float = math.nan  # until then, the time of its latest token
    longest_pause: float = 0.0  # between two of its tokens


@dataclass(slots=True)
class Outcome:
    timings: list[Timing] = field(default_factory=list)
    sites: list[Site] = field(default_factory=list)
    pool: list[PoolSite] = field(default_factory=list)


class _NoisyPredictor:
    """Predicts lengths as well as possible from a signal that has a given correlation with the true log length."""

    def __init__(self, load: Load, random: Random) -> None:
        logs = [math.log(each.output) for each in load.arrivals]
        mean, spread, rho = statistics.fmean(logs), statistics.pstdev(logs), load.correlation
        noise = spread * math.sqrt(1 - rho**2)
        self._lengths = [math.exp(mean + rho * (rho * (each - mean) + random.gauss(0, noise))) for each in logs]

    def predict(self, request: EngineRequest) -> float:
        return self._lengths[int(request.id)]

    def observe(self, request: EngineRequest, cut: bool) -> None:
        """Do nothing, since its predictions are fixed in advance."""


def sizes_of(variant: Variant, counts: list[int] | None) -> Iterator[tuple[str, Config]]:
    """Yield a variant's name and settings for each number of replicas, and for each size of a pool that has none."""
    config, draft = variant.config, variant.config.draft
    for count in counts or [config.replicas]:
        sized = config.model_copy(update={"replicas": count, "autoscaling": None})
        if draft.pooled and draft.replicas is None:
            for size in sorted({math.ceil(count / ratio) for ratio in _POOL_RATIOS}):
                pool = draft.model_copy(update={"replicas": size})
                yield f"{variant.name} of {size}", sized.model_copy(update={"draft": pool})
        elif (draft.replicas or 1) > count:
            raise ConfigError(f"draft.replicas is {draft.replicas}, which is more than --replicas {count}. Lower it.")
        else:
            yield variant.name, sized


def run_experiment(config: Config, hardware: Hardware, load: Load, seed: int, traced: bool = False) -> Outcome:
    if config.reward.on:
        raise ConfigError("A trace has no text for a reward to score. Remove the reward settings.")
    longest = max(each.prompt + each.output for each in load.arrivals)
    if longest > hardware.max_positions:
        raise ConfigError(
            f"The trace has a request of {longest} tokens, and a replica holds {hardware.max_positions}. "
            "Raise target.kv_cache_tokens or target.max_model_len."
        )
    outcome, random = Outcome(), Random(seed)

    def submit(time: float) -> None:
        number = len(outcome.timings)
        arrival = load.arrivals[number]
        sampling = Sampling(arrival.output, arrival.prompt, stop_token_ids=[END])
        outcome.timings.append(Timing(arrival.output, time))
        world.submit(
            time,
            EngineRequest(str(number), [PROMPT] * arrival.prompt, sampling, hardware.max_positions - arrival.prompt),
        )

    def listen(output: EngineOutput) -> None:
        timing = outcome.timings[int(output.request_id)]
        if math.isnan(timing.first_token):
            timing.first_token = timing.finished = world.now
        timing.longest_pause, timing.finished = max(timing.longest_pause, world.now - timing.finished), world.now
        if output.finish_reason and len(outcome.timings) < len(load.arrivals):
            submit(world.now)

    routing = dataclasses.replace(config.resolved_routing(hardware.profile.target.pass_cost()), prefix_cache=False)
    world = World(routing, _NoisyPredictor(load, random), listen)
    numbers = range(config.prefill_replicas + config.replicas)
    outcome.pool = [_pool_site(hardware, random) for _ in range(hardware.pool)]
    drafters = assign_drafters(numbers[config.prefill_replicas :], range(hardware.pool), {})
    for number in numbers:
        outcome.sites.append(_site(config, hardware, world, number, random))
        outcome.sites[-1].pool = outcome.pool[drafters[number]] if number in drafters else None
        outcome.sites[-1].executor.timeline = [] if traced else None
        world.open(outcome.sites[-1])
    for arrival in load.arrivals[: load.concurrency]:
        submit(0.0 if load.concurrency else arrival.time)
    world.run()
    return outcome


def _site(config: Config, hardware: Hardware, world: World, number: int, random: Random) -> Site:
    """Build one simulated replica. A trace has no text, so the prefix cache and lookups are off."""
    profile, positions, prefill_only = hardware.profile, hardware.max_positions, number < config.prefill_replicas
    draft = profile.draft.pass_cost() if profile.draft and not prefill_only else None
    proposer = PROPOSERS["draft_model"] if draft else None
    limits = config.limits(hardware.device, hardware.blocks, positions, positions if draft else 0, proposer)
    limits = with_swap(limits, config, profile.target.pass_cost(), hardware.token_bytes, math.inf)
    block_bytes = BLOCK_SIZE * hardware.token_bytes  # on one rank
    limits = dataclasses.replace(limits, prefix_cache=False, block_bytes=block_bytes * profile.ranks)
    placement = ("pool" if hardware.pool else "dedicated") if draft and profile.dedicated else "colocated"
    speculation = dataclasses.replace(config.resolved_speculation(), lookups=())
    costs, connector = (profile.target.pass_cost(), draft), TimedConnector(block_bytes)
    executor = build_executor(limits, speculation, costs, world.clock, placement, connector=connector)
    clock, replica = DeviceClock(), Replica(number, hardware.blocks * BLOCK_SIZE, limits.max_running, prefill_only)
    generator = default_rng(random.getrandbits(64))
    workers = simulated_workers(profile, limits, placement == "dedicated", clock, generator, hardware.draft_blocks)
    return Site(replica, EngineCore(executor), workers, clock, profile.target.overhead, connector)


def _pool_site(hardware: Hardware, random: Random) -> PoolSite:
    clock, generator = DeviceClock(), default_rng(random.getrandbits(64))
    worker = simulated_pool_worker(hardware.profile, hardware.pool_blocks, hardware.max_positions, clock, generator)
    return PoolSite(worker, clock)
