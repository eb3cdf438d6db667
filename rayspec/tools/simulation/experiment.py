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
from rayspec.planning.model_plans import draft_window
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

# A pool without a size is tried with one draft actor for every this many replicas.
_POOL_RATIOS = (2, 4, 8)


@dataclass(slots=True, frozen=True)
class Load:
    arrivals: list[Arrival]
    concurrency: int | None  # If it is set, a closed loop of this many clients replaces the arrival times.
    correlation: float  # The predicted and the true log lengths have this correlation. An oracle has 1.


@dataclass(slots=True)
class Timing:
    """When one request was submitted and answered, in virtual seconds."""

    output: int  # The answer has this many tokens.
    submitted: float
    first_token: float = math.nan
    finished: float = math.nan  # Until the request ends, this is the time of its latest token.
    longest_pause: float = 0.0  # This is the longest time between two tokens.


@dataclass(slots=True)
class Outcome:
    timings: list[Timing] = field(default_factory=list)
    sites: list[Site] = field(default_factory=list)
    pool: list[PoolSite] = field(default_factory=list)


class _NoisyPredictor:
    """Predicts lengths as well as possible from a signal that has a given correlation with the true log length."""

    def __init__(self, load: Load, random: Random) -> None:
        logs = [math.log(arrival.output) for arrival in load.arrivals]
        mean = statistics.fmean(logs)
        spread = statistics.pstdev(logs)
        rho = load.correlation
        noise = spread * math.sqrt(1 - rho**2)

        self._lengths = []
        for log_length in logs:
            signal = rho * (log_length - mean) + random.gauss(0, noise)
            self._lengths.append(math.exp(mean + rho * signal))

    def predict(self, request: EngineRequest) -> float:
        return self._lengths[int(request.id)]

    def observe(self, request: EngineRequest, cut: bool) -> None:
        """Do nothing, since its predictions are fixed in advance."""


def sizes_of(variant: Variant, counts: list[int] | None) -> Iterator[tuple[str, Config]]:
    """Yield a variant's name and settings for each number of replicas, and for each size of a pool that has none."""
    config = variant.config
    draft = variant.config.draft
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
    longest = max(arrival.prompt + arrival.output for arrival in load.arrivals)
    if longest > hardware.max_positions:
        raise ConfigError(
            f"The trace has a request of {longest} tokens, and a replica holds {hardware.max_positions}. "
            "Raise target.kv_cache_tokens or target.max_model_len."
        )
    outcome = Outcome()
    random = Random(seed)

    def submit(time: float) -> None:
        number = len(outcome.timings)
        arrival = load.arrivals[number]
        sampling = Sampling(arrival.output, arrival.prompt, stop_token_ids=[END])
        outcome.timings.append(Timing(arrival.output, time))
        max_tokens = hardware.max_positions - arrival.prompt
        world.submit(time, EngineRequest(str(number), [PROMPT] * arrival.prompt, sampling, max_tokens))

    def listen(output: EngineOutput) -> None:
        timing = outcome.timings[int(output.request_id)]
        if math.isnan(timing.first_token):
            timing.first_token = world.now
            timing.finished = world.now
        timing.longest_pause = max(timing.longest_pause, world.now - timing.finished)
        timing.finished = world.now
        if output.finish_reason and len(outcome.timings) < len(load.arrivals):
            submit(world.now)

    routing = dataclasses.replace(config.resolved_routing(hardware.profile.target.pass_cost()), prefix_cache=False)
    world = World(routing, _NoisyPredictor(load, random), listen)
    numbers = range(config.prefill_replicas + config.replicas)
    outcome.pool = [_pool_site(config, hardware, random) for _ in range(hardware.pool)]
    drafters = assign_drafters(numbers[config.prefill_replicas :], range(hardware.pool), {})
    for number in numbers:
        site = _site(config, hardware, world, number, random)
        if number in drafters:
            site.pool = outcome.pool[drafters[number]]
        if traced:
            site.executor.timeline = []
        outcome.sites.append(site)
        world.open(site)

    for arrival in load.arrivals[: load.concurrency]:
        submit(0.0 if load.concurrency else arrival.time)
    world.run()
    return outcome


def _site(config: Config, hardware: Hardware, world: World, number: int, random: Random) -> Site:
    """Build one simulated replica. A trace has no text, so the prefix cache and lookups are off."""
    profile = hardware.profile
    positions = hardware.max_positions
    prefill_only = number < config.prefill_replicas
    draft = None
    proposer = None
    draft_positions = 0
    window = 0
    placement = "colocated"
    if profile.draft and not prefill_only:
        draft = profile.draft.pass_cost()
        proposer = PROPOSERS["draft_model"]
        draft_positions = positions
        window = _draft_window(config, hardware)
        if profile.dedicated:
            placement = "pool" if hardware.pool else "dedicated"

    limits = config.limits(hardware.device, hardware.blocks, positions, draft_positions, proposer, draft_window=window)
    limits = with_swap(limits, config, profile.target.pass_cost(), hardware.token_bytes, math.inf)
    block_bytes = BLOCK_SIZE * hardware.token_bytes  # This is one rank's part of a block.
    limits = dataclasses.replace(limits, prefix_cache=False, block_bytes=block_bytes * profile.ranks)

    speculation = dataclasses.replace(config.resolved_speculation(), lookups=())
    costs = (profile.target.pass_cost(), draft)
    connector = TimedConnector(block_bytes)
    executor = build_executor(limits, speculation, costs, world.clock, placement, connector=connector)
    clock = DeviceClock()
    replica = Replica(number, hardware.blocks * BLOCK_SIZE, limits.max_running, prefill_only)
    generator = default_rng(random.getrandbits(64))
    workers = simulated_workers(profile, limits, placement == "dedicated", clock, generator, hardware.draft_blocks)
    return Site(replica, EngineCore(executor), workers, clock, profile.target.overhead, connector)


def _draft_window(config: Config, hardware: Hardware) -> int:
    """A simulated draft model has the target's context length."""
    return draft_window(config, hardware.device, hardware.max_positions, hardware.max_positions)


def _pool_site(config: Config, hardware: Hardware, random: Random) -> PoolSite:
    clock = DeviceClock()
    generator = default_rng(random.getrandbits(64))
    window = _draft_window(config, hardware)
    worker = simulated_pool_worker(
        hardware.profile, hardware.pool_blocks, hardware.max_positions, window, clock, generator
    )
    return PoolSite(worker, clock)
