"""Which requests hold KV blocks: admission, growth and preemption."""

import bisect
import heapq
import itertools
from collections.abc import Callable
from dataclasses import dataclass

from rayspec.paging.blocks import BlockPool, Lane
from rayspec.protocol import BLOCK_SIZE, blocks_for
from rayspec.scheduling.request import Proposal, Request, Seniority
from rayspec.scheduling.totals import Totals

_MOST_SCOUTED = 256


@dataclass(slots=True, frozen=True)
class Limits:
    blocks: int  # in each model's pool
    max_positions: int  # the target's context
    draft_positions: int = 0  # the drafter's context; zero if there is no draft model
    max_running: int = 64
    prompt_chunk: int = 256  # prompt tokens in one job
    prefix_cache: bool = True
    drafter: str = "model"  # or foreign, with another tokenizer, or eagle
    predictor: str | None = None  # whose state a length head reads: the target's or the draft's
    ageing: float = 2.0  # predicted tokens that a second of waiting makes up for


class Residency:
    def __init__(self, limits: Limits, totals: Totals, clock: Callable[[], float]) -> None:
        self.limits = limits
        self.target_pool = BlockPool(limits.blocks)
        self.draft_pool = BlockPool(limits.blocks if limits.draft_positions else 0)
        self.running: list[Request] = []  # most senior first
        self._totals = totals
        self._clock = clock
        self._waiting: list[tuple[Seniority, Request]] = []  # a heap; ended requests are skipped
        self._starved = False

    def enqueue(self, request: Request) -> None:
        heapq.heappush(self._waiting, (request.seniority, request))

    def admit(self) -> Request | None:
        """Start the most senior waiting request, if all its tokens fit and no running one lacks room."""
        while self._waiting and self._waiting[0][1].finished:
            heapq.heappop(self._waiting)
        if not self._waiting or self._starved:
            return None
        request = self._waiting[0][1]
        if len(self.running) >= self.limits.max_running and not self._may_scout(request):
            return None
        # The last token is always run, for its logits; so is every prompt token still to be scored.
        reusable = len(request.prompt_logprobs) if request.scoring_prompt else len(request.tokens) - 1
        self._reuse(self.target_pool, request.target, request, reusable)
        if not self.target_pool.grow(request.target, request.room):
            self.target_pool.release(request.target)
            return None
        if request.submission.parcel:
            request.imported_from, request.submission.parcel = request.target.published, None
            request.target.computed = max(request.target.computed, len(request.submission.prompt))
        if not request.stats.preemptions:
            request.stats.queue_seconds = self._clock() - request.arrived
        if not (request.stats.preemptions or request.submission.output):
            request.stats.cached_tokens = request.target.computed
            self._totals.prompt_tokens += request.stats.prompt_tokens
            self._totals.cached_tokens += request.stats.cached_tokens
        heapq.heappop(self._waiting)
        bisect.insort(self.running, request, key=lambda each: each.seniority)
        return request

    def ready(self) -> list[Request]:
        """The idle running requests that have room for their tokens, made if need be at juniors' cost."""
        self._starved = False
        ready, places = [], self.limits.max_running
        if self.limits.predictor:
            self.running.sort(key=lambda each: each.seniority)
        for request in self.running:  # preemption pops only requests behind this one
            ranked = request.remaining is not None or request.stats.rounds > 0  # a scouted one is, after its prompt
            places -= ranked
            if request.jobs or (ranked and places < 0):
                continue
            if len(request.target.blocks) * BLOCK_SIZE >= request.room or self._make_room(request):
                ready.append(request)
            else:
                self._starved = True
        return ready

    def rank(self, request: Request, remaining: float | None) -> None:
        """Shortest predicted first. A request is passed only by those that arrive soon enough after it."""
        priority, _, number = request.seniority
        delay = min(remaining, request.output_left) / self.limits.ageing if remaining is not None else 0.0
        request.seniority = priority, request.arrived + delay, number

    def forget_drafts(self) -> None:
        """The drafter has lost its cache. None of its jobs may be in flight."""
        self.draft_pool = BlockPool(self.draft_pool.size)
        for request in self.running:
            request.draft, request.branches = Lane(), []
            request.proposal.cached, request.proposal.from_model = 0, False
        if self.limits.drafter == "eagle":
            self.target_pool.forget_prefixes()  # their features went with it
            for request in (*self.running, *(each for _, each in self._waiting if each.submission.parcel)):
                request.lost_features = True  # so none of its blocks may be shared

    def reserve_guesses(self, request: Request, guesses: int) -> int:
        """Make room in both lanes for up to `guesses`, from free blocks alone. Returns how many fit."""
        length = len(request.tokens)
        if not request.draft.blocks:
            self._reuse(self.draft_pool, request.draft, request, length - 1)
        # The drafter never runs its last guess, so it needs one position less than the target.
        draft_room = min(self.draft_pool.room(request.draft), self.limits.draft_positions) + 1
        if guesses := self.reserve_verification(request, min(guesses, draft_room - length)):
            self.draft_pool.grow(request.draft, length + guesses - 1)
        return guesses

    def reserve_step(self, request: Request) -> bool:
        """Make room in the drafter's lane for a whole step, at the cost of idle juniors' lanes if need be."""
        if not request.draft.blocks:
            self._reuse(self.draft_pool, request.draft, request, len(request.tokens) - 1)
        juniors = itertools.takewhile(lambda each: each is not request, reversed(self.running))
        while not self.draft_pool.grow(request.draft, request.room - 1):
            junior = next((each for each in juniors if each.draft.blocks and not each.jobs), None)
            if junior is None:
                return False
            self.draft_pool.release(junior.draft)
            junior.proposal.cached = 0
        return True

    def reserve_verification(self, request: Request, guesses: int) -> int:
        """The same in the target's lane alone."""
        length = len(request.tokens)
        guesses = max(0, min(guesses, request.output_left - 1, self.target_pool.room(request.target) - length))
        if guesses:
            self.target_pool.grow(request.target, length + guesses)
        return guesses

    def settle(self, request: Request) -> None:
        """After a job: share what is computed, and give back what only rejected guesses needed."""
        if request.remaining is not None and request.submission.predicted is not None:
            self.rank(request, request.remaining)
        kept = request.room if request.stepping else len(request.tokens) + len(request.proposal.tokens)
        for pool, lane in (self.target_pool, request.target), (self.draft_pool, request.draft):
            if lane.computed // BLOCK_SIZE > lane.published and self.limits.prefix_cache and not request.lost_features:
                pool.publish(lane, request.hashes())
            if (len(lane.blocks) - 1) * BLOCK_SIZE >= kept:
                pool.shrink(lane, kept)
        if request.finished:
            self.release(request)

    def release(self, request: Request) -> None:
        if request.target.blocks:
            self.running.remove(request)
        self.target_pool.release(request.target)
        self.draft_pool.release(request.draft)
        request.proposal, request.drafted, request.lost_features = Proposal(), False, False

    def _may_scout(self, request: Request) -> bool:
        """A length head predicts only after the prompt. So prompts are read ahead, and then wait for a place."""
        wanted = self.limits.predictor and request.submission.predicted is not None
        spare = self.target_pool.free - blocks_for(len(request.tokens)) > self.target_pool.size // 2
        return bool(wanted) and spare and len(self.running) < self.limits.max_running + _MOST_SCOUTED

    def _make_room(self, request: Request) -> bool:
        while not self.target_pool.grow(request.target, request.room):
            if self._drop_a_proposal():
                continue
            junior = self.running[-1]
            if junior is request or junior.jobs:
                return False
            self.release(junior)
            self.enqueue(junior)
            junior.stats.preemptions += 1
            self._totals.preemptions += 1
        return True

    def _drop_a_proposal(self) -> bool:
        """Guesses are cheaper to lose than a request's cache."""
        for request in reversed(self.running):
            if not request.jobs and (len(request.target.blocks) - 1) * BLOCK_SIZE >= request.room:
                request.proposal = Proposal()
                self.settle(request)
                return True
        return False

    def _reuse(self, pool: BlockPool, lane: Lane, request: Request, tokens: int) -> None:
        if self.limits.prefix_cache:
            pool.reuse(lane, request.hashes()[: tokens // BLOCK_SIZE])
