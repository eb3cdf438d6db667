"""Stand-ins for the models, inside the real worker. They take the time that a profile says real ones would.

The target's token depends on the position alone, so no token of an answer repeats. A request's seed holds the length
of its answer, at which the target samples `END`.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rayspec.protocol import BLOCK_SIZE, CONFIDENCE_BINS, Array, ForwardBatch, PassCost, PersistentBatch, SampleRows
from rayspec.scheduler.limits import Limits
from rayspec.speculation.proposers.draft_model import DraftModelProposer
from rayspec.speculation.proposers.passes import Children, Leaves, MultiStepDraft, MultiStepOutput
from rayspec.speculation.proposers.tree import CHILDREN
from rayspec.tools.simulation.profile import DraftRates, Profile
from rayspec.workers.in_process import LocalWorkers
from rayspec.workers.pool import PoolWorker
from rayspec.workers.target import Advance, Sampled, TargetPass
from rayspec.workers.worker import Worker

PROMPT, WRONG, END = 1, 2, 3  # token ids: of every prompt, of a draft token that will be rejected, and to stop at
_RUNNER_UP_CHANCE = 0.45  # of being the target's token, when the first choice is not; less for a poor drafter
_ENTROPY_SCALE = 2.2  # nats of entropy for each nat of the best token's surprise
_CONFIDENCES = np.array(CONFIDENCE_BINS, np.float32)


@dataclass(slots=True)
class DeviceClock:
    """The virtual time of the step that is running."""

    now: float = 0.0

    def __call__(self) -> tuple[float, float]:
        return self.now, 0.0


@dataclass
class SimulatedTarget:
    cost: PassCost
    clock: DeviceClock

    def run(self, batch: PersistentBatch, work: TargetPass) -> Sampled:
        self.clock.now += self.cost.total_seconds([work.inputs.shape(len(work.sample_at))])
        if work.device_tokens is not None:
            places = work.inputs.token_ids < 0
            work.inputs.token_ids[places] = work.device_tokens[-1 - work.inputs.token_ids[places]]
        return Sampled(_tokens(batch, work.rows))

    def move(self, sources: Array, destinations: Array) -> None:
        """Do nothing, since there is no KV cache."""

    def skip(self) -> None:
        """Do nothing, since there are no other ranks to tell."""

    def predict_lengths(self, batch: PersistentBatch, advance: Advance) -> None:
        """Predict nothing, since there are no hidden states."""


class SimulatedDrafter:
    def __init__(
        self, cost: PassCost, rates: DraftRates, clock: DeviceClock, random: np.random.Generator, asynchronous: bool
    ) -> None:
        self.rates, self.asynchronous = rates, asynchronous
        self._cost, self._clock, self._random = cost, clock, random

    def prefill(self, batch: PersistentBatch, slots: Array, inputs: ForwardBatch, drafting: Array) -> None:
        self._clock.now += self._cost.total_seconds([inputs.shape(len(drafting))])

    def draft(self, burst: MultiStepDraft) -> MultiStepOutput:
        seconds = self._cost.seconds(len(burst.left), int(burst.inputs.starts.sum()))
        self._clock.now += (burst.passes - burst.first) * seconds
        later = (dataclasses.replace(burst.rows, positions=burst.rows.positions + n) for n in range(burst.passes))
        choices = self._choices(np.concatenate([_tokens(burst.batch, rows) for rows in later]))
        firsts, runners_up, scores = (each.reshape(burst.passes, -1) for each in choices)
        runners_up = runners_up if burst.budget.runners_up else np.full(firsts.shape, -1)
        return MultiStepOutput(
            firsts, scores, -_ENTROPY_SCALE * np.log(scores), runners_up, firsts.ravel() if burst.is_async else None
        )

    def branch(self, leaves: Leaves) -> Children:
        count = len(leaves.parents)
        if leaves.inputs:
            self._clock.now += self._cost.total_seconds([leaves.inputs.shape(count)])
        tokens, scores = np.full((count, CHILDREN), -1), np.zeros((count, CHILDREN), np.float32)
        tokens[:, 0], tokens[:, 1], scores[:, 0] = self._choices(_tokens(leaves.batch, leaves.rows))
        scores[:, 1] = _RUNNER_UP_CHANCE * (1 - scores[:, 0])
        return Children(tokens, scores, -_ENTROPY_SCALE * np.log(scores[:, 0]))

    def copy_blocks(self, copies: list[tuple[int, int]]) -> None:
        """Do nothing, since there is no KV cache."""

    def mark(self, wait: bool) -> Callable[[], float]:
        ended = self._clock.now
        return lambda: self._clock.now - ended

    def keep(self, indices: Array) -> None:
        """Do nothing, since there are no hidden states."""

    def _choices(self, right_tokens: Array) -> tuple[Array, Array, Array]:
        """Draw first and second choices, and the scores of the first."""
        confidence, first, second = self._random.random((3, len(right_tokens)))
        edges = np.array(self.rates.shares).cumsum()
        bins = edges[:-1].searchsorted(confidence * edges[-1], "right")
        right = first < (chances := np.array(self.rates.acceptance)[bins])
        seconds = np.where(right | (second > np.minimum(_RUNNER_UP_CHANCE, 2 * chances)), WRONG, right_tokens)
        return np.where(right, right_tokens, WRONG), seconds, _CONFIDENCES[bins]


def simulated_workers(
    profile: Profile,
    limits: Limits,
    dedicated: bool,
    clock: DeviceClock,
    random: np.random.Generator,
    draft_blocks: int | None = None,
) -> LocalWorkers:
    target, other = (Worker(limits.num_slots, limits.blocks * BLOCK_SIZE, clock) for _ in range(2))
    target.target, drafter = SimulatedTarget(profile.target.pass_cost(), clock), other if dedicated else target
    if limits.draft_positions and profile.draft and profile.guesses:
        runner = SimulatedDrafter(profile.draft.pass_cost(), profile.guesses, clock, random, not profile.on_cpu)
        drafter.drafter = DraftModelProposer(runner, limits.blocks, limits.draft_positions)
        if draft_blocks and draft_blocks < limits.blocks:
            drafter.drafter.start_cache(draft_blocks, limits.blocks)
    return LocalWorkers(target, drafter)


def simulated_pool_worker(
    profile: Profile, blocks: int, positions: int, clock: DeviceClock, random: np.random.Generator
) -> PoolWorker:
    assert profile.draft and profile.guesses
    runner = SimulatedDrafter(profile.draft.pass_cost(), profile.guesses, clock, random, not profile.on_cpu)
    worker = Worker(blocks, blocks * BLOCK_SIZE, clock)
    worker.drafter = DraftModelProposer(runner, blocks, positions)
    return PoolWorker(worker, blocks)


def _tokens(batch: PersistentBatch, rows: SampleRows) -> Array:
    """The tokens that the target samples at these rows."""
    ends = batch.prompt_length[rows.slots] + batch.seeds[rows.slots].astype(np.int64)
    return np.where(rows.positions + 1 >= ends, END, END + rows.positions)
