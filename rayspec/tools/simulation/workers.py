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

# These three token ids stand for any token of a prompt, for a draft token that will be rejected, and for the end.
PROMPT = 1
WRONG = 2
END = 3

# If the drafter's first choice is wrong, its second is right this often. For a poor drafter, the chance is lower.
_RUNNER_UP_CHANCE = 0.45
# A distribution has this many nats of entropy for each nat of its best token's surprise.
_ENTROPY_SCALE = 2.2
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
        self.rates = rates
        self.asynchronous = asynchronous
        self._cost = cost
        self._clock = clock
        self._random = random

    def prefill(self, batch: PersistentBatch, slots: Array, inputs: ForwardBatch, drafting: Array) -> None:
        self._clock.now += self._cost.total_seconds([inputs.shape(len(drafting))])

    def draft(self, multi_step: MultiStepDraft) -> MultiStepOutput:
        num_passes = multi_step.passes
        pass_seconds = self._cost.seconds(len(multi_step.left), int(multi_step.inputs.starts.sum()))
        self._clock.now += (num_passes - multi_step.first) * pass_seconds

        right_tokens = []
        for step in range(num_passes):
            rows = dataclasses.replace(multi_step.rows, positions=multi_step.rows.positions + step)
            right_tokens.append(_tokens(multi_step.batch, rows))
        choices = self._choices(np.concatenate(right_tokens))
        tokens, runners_up, scores = (values.reshape(num_passes, -1) for values in choices)
        if not multi_step.budget.runners_up:
            runners_up = np.full(tokens.shape, -1)

        output = MultiStepOutput(tokens, scores, -_ENTROPY_SCALE * np.log(scores), runners_up)
        if multi_step.is_async:
            output.device_tokens = tokens.ravel()
        return output

    def branch(self, leaves: Leaves) -> Children:
        count = len(leaves.parents)
        if leaves.inputs:
            self._clock.now += self._cost.total_seconds([leaves.inputs.shape(count)])
        tokens = np.full((count, CHILDREN), -1)
        scores = np.zeros((count, CHILDREN), np.float32)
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
        chances = np.array(self.rates.acceptance)[bins]

        first_is_right = first < chances
        second_is_right = ~first_is_right & (second <= np.minimum(_RUNNER_UP_CHANCE, 2 * chances))
        first_choices = np.where(first_is_right, right_tokens, WRONG)
        second_choices = np.where(second_is_right, right_tokens, WRONG)
        return first_choices, second_choices, _CONFIDENCES[bins]


def simulated_workers(
    profile: Profile,
    limits: Limits,
    dedicated: bool,
    clock: DeviceClock,
    random: np.random.Generator,
    draft_blocks: int | None = None,
) -> LocalWorkers:
    target = Worker(limits.num_slots, limits.blocks * BLOCK_SIZE, clock)
    target.target = SimulatedTarget(profile.target.pass_cost(), clock)
    drafter = target
    if dedicated:
        drafter = Worker(limits.num_slots, limits.blocks * BLOCK_SIZE, clock)

    if limits.draft_positions and profile.draft and profile.guesses:
        runner = SimulatedDrafter(profile.draft.pass_cost(), profile.guesses, clock, random, not profile.on_cpu)
        drafter.drafter = DraftModelProposer(runner, limits.blocks, limits.draft_positions, limits.draft_window)
        if draft_blocks and draft_blocks < limits.blocks:
            drafter.drafter.start_cache(draft_blocks, limits.blocks)
    return LocalWorkers(target, drafter)


def simulated_pool_worker(
    profile: Profile, blocks: int, positions: int, window: int, clock: DeviceClock, random: np.random.Generator
) -> PoolWorker:
    assert profile.draft and profile.guesses
    runner = SimulatedDrafter(profile.draft.pass_cost(), profile.guesses, clock, random, not profile.on_cpu)
    worker = Worker(blocks, blocks * BLOCK_SIZE, clock)
    worker.drafter = DraftModelProposer(runner, blocks, positions, window)
    return PoolWorker(worker, blocks)


def _tokens(batch: PersistentBatch, rows: SampleRows) -> Array:
    """Return the tokens that the target samples at these rows."""
    ends = batch.prompt_length[rows.slots] + batch.seeds[rows.slots].astype(np.int64)
    return np.where(rows.positions + 1 >= ends, END, END + rows.positions)
