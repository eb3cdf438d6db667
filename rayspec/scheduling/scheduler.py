"""Builds draft and verify jobs, and commits their replies."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from rayspec.errors import RequestError
from rayspec.protocol import (
    BLOCK_SIZE,
    Draft,
    DraftItem,
    DraftJob,
    DraftReply,
    Event,
    Job,
    Reply,
    Segment,
    Stats,
    Submission,
    Verdict,
    VerifyItem,
    VerifyJob,
    VerifyReply,
)
from rayspec.scheduling.request import Request, Text
from rayspec.scheduling.residency import Limits, Residency
from rayspec.scheduling.totals import Totals

_DRAFT_CHUNKS = 4  # the drafter is small, so it may catch up on this many prompt chunks in one job


@dataclass(slots=True, eq=False)
class Ticket:
    """A job in flight. Hand it back to `complete` or `fail`, once."""

    job: Job
    requests: list[Request]  # one for each item


class Scheduler:
    def __init__(self, limits: Limits, draft_length: int, clock: Callable[[], float]) -> None:
        self.limits = limits
        self.totals = Totals()
        self._clock = clock
        self.residency = Residency(limits, self.totals, clock)
        self.draft_length = draft_length if limits.draft_positions else 0
        self.requests: dict[str, Request] = {}  # the unfinished ones
        self._arrivals = itertools.count()
        self._in_flight: list[Ticket] = []
        self._drafters_turn = True

    def add(self, submission: Submission, text: Text | None = None) -> None:
        capacity = min(self.limits.max_positions, self.limits.blocks * BLOCK_SIZE)
        length = len(submission.prompt)
        if not length or length + submission.max_tokens > capacity:
            raise RequestError(
                f"A prompt of {length} tokens and {submission.max_tokens} new ones must be non-empty and fit in "
                f"{capacity}. Shorten the prompt or lower max_tokens."
            )
        if submission.id in self.requests:
            raise RequestError(f"The request id {submission.id} is in use. Give each request its own.")
        seniority = submission.priority, next(self._arrivals)
        request = Request(
            submission, text, seniority, list(submission.prompt), Stats(prompt_tokens=length), self._clock()
        )
        self.requests[request.id] = request
        self.residency.enqueue(request)

    def abort(self, request_id: str, error: str | None = None) -> list[Event]:
        """End a request at once. Its blocks are freed when its jobs are back."""
        request = self.requests.pop(request_id, None)
        if request is None:
            return []
        event = request.end(Event(request_id), "error" if error else "abort", error)
        if not request.jobs:
            self.residency.release(request)
        return [event]

    def next_jobs(self) -> list[Ticket]:
        if self._in_flight:
            return []
        ready = self.residency.ready()
        ticket = (self._drafters_turn and self._draft_job(ready)) or self._verify_job(ready)
        if ticket is None:
            return []
        self._drafters_turn = isinstance(ticket.job, VerifyJob)
        for request in ticket.requests:
            request.jobs += 1
        self._in_flight.append(ticket)
        return [ticket]

    def complete(self, ticket: Ticket, reply: Reply) -> list[Event]:
        events = []
        if isinstance(ticket.job, DraftJob) and isinstance(reply, DraftReply):
            self.totals.draft_seconds += reply.seconds
            for request, draft_item, draft in zip(ticket.requests, ticket.job.items, reply.drafts, strict=True):
                request.stats.draft_seconds += reply.seconds
                self._take_draft(request, draft_item, draft)
        elif isinstance(ticket.job, VerifyJob) and isinstance(reply, VerifyReply):
            self.totals.verify_seconds += reply.seconds
            for request, item, verdict in zip(ticket.requests, ticket.job.items, reply.verdicts, strict=True):
                request.stats.target_seconds += reply.seconds
                if not request.finished and (event := self._take_verdict(request, item, verdict)):
                    events.append(event)
        self._retire(ticket)
        return events

    def fail(self, ticket: Ticket, error: str) -> list[Event]:
        """A failed draft costs only its guesses. A failed verification ends its requests."""
        events = []
        if isinstance(ticket.job, VerifyJob):
            events = [event for request in ticket.requests for event in self.abort(request.id, error)]
        self._retire(ticket)
        return events

    def _draft_job(self, ready: list[Request]) -> Ticket | None:
        items, requests = [], []
        budget = _DRAFT_CHUNKS * self.limits.prompt_chunk
        for request in ready:
            if not (self.draft_length and request.decoding) or request.drafted:
                continue
            guesses = self.residency.reserve_guesses(request, self.draft_length)
            start, length = request.draft.computed, len(request.tokens)
            end = min(length, start + budget + 2)  # a drafter in step is at most two tokens behind
            if not guesses or (end < length and not budget):
                continue
            budget -= max(0, end - start - 2)
            segment = Segment(request.tokens[start:end], start, list(request.draft.blocks))
            caught_up = end == length
            sampling = request.submission.sampling
            items.append(DraftItem(segment, guesses, sampling, request.history()) if caught_up else DraftItem(segment))
            requests.append(request)
        return Ticket(DraftJob(items), requests) if items else None

    def _verify_job(self, ready: list[Request]) -> Ticket | None:
        requests = [request for request in ready if request.decoding]
        items = [_verify_item(request, len(request.tokens)) for request in requests]
        # Admitting only as the budget allows lets a request reuse the prefix that the one before it computes.
        prompts = itertools.chain([each for each in ready if not each.decoding], iter(self.residency.admit, None))
        budget = self.limits.prompt_chunk
        while budget and (request := next(prompts, None)):
            end = min(len(request.tokens), request.target.computed + budget)
            budget -= end - request.target.computed
            items.append(_verify_item(request, end))
            requests.append(request)
        return Ticket(VerifyJob(items), requests) if items else None

    def _take_draft(self, request: Request, item: DraftItem, draft: Draft) -> None:
        request.draft.computed = item.segment.start + len(item.segment.tokens)
        request.proposal, request.guesses_cached = draft.tokens, max(0, len(draft.tokens) - 1)
        request.drafted = True

    def _take_verdict(self, request: Request, item: VerifyItem, verdict: Verdict) -> Event | None:
        if item.labels:
            request.prompt_logprobs[item.segment.start :] = verdict.label_logprobs
        if not item.picks:
            request.target.computed += len(item.segment.tokens)
            return None
        length, stats = len(request.tokens), request.stats
        accepted = max(0, len(verdict.tokens) - 1)
        stats.rounds += stats.generated_tokens > 0
        stats.drafted_tokens += len(request.proposal)
        stats.accepted_tokens += accepted
        self.totals.count_proposal(len(request.proposal), accepted)
        event = request.commit(verdict)
        self.totals.generated_tokens += len(event.token_ids)
        accepted = min(accepted, len(event.token_ids))  # a stop can cut the run short
        request.target.computed = length + accepted
        request.draft.computed += min(accepted, request.guesses_cached)
        request.proposal, request.guesses_cached, request.drafted = [], 0, False
        if request.finished:
            del self.requests[request.id]
        return event

    def _retire(self, ticket: Ticket) -> None:
        self._in_flight.remove(ticket)
        for request in ticket.requests:
            request.jobs -= 1
            if not request.jobs:
                self.residency.settle(request)


def _verify_item(request: Request, end: int) -> VerifyItem:
    """Run the target up to token `end`, and over the proposal if that is the last."""
    start, last = request.target.computed, end == len(request.tokens)
    segment = Segment(request.tokens[start:end] + request.proposal, start, list(request.target.blocks))
    labels = request.tokens[start + 1 : end + 1] if request.scoring_prompt else []
    picks, history = (len(request.proposal) + 1, request.history()) if last else (0, None)
    return VerifyItem(segment, request.submission.sampling, picks, history, labels)
