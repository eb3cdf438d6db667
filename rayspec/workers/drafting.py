"""Collects a round's drafts from the proposers.

On a GPU, drafting can be asynchronous. The host then sends the target's pass without having seen the draft tokens. The
drafts hold negative stand-ins until the round's single wait for the device, which comes after the target's pass.
"""

import math
from dataclasses import dataclass
from typing import Any

from rayspec.protocol import Array, DraftOutput, DraftReport, Drafts, PersistentBatch, Step
from rayspec.speculation.proposers.proposer import DraftRequest, Proposer
from rayspec.workers.stopwatch import Clock, Stopwatch

_NO_DRAFTS = Drafts.empty(0)


def can_draft_async(batch: PersistentBatch, step: Step) -> bool:
    """Return whether the host can send the target's pass without having seen the draft model's tokens."""
    budget = step.budget
    host_chooses_tokens = budget.tree or budget.max_entropy < math.inf or budget.max_verified is not None
    if host_chooses_tokens or step.to_judge:
        return False
    return not batch.needs_history[step.slots].any()


class DrafterRun:
    """One call of the draft model. Creating the run starts the model."""

    def __init__(self, drafter: Proposer, request: DraftRequest, indices: Array, clock: Clock) -> None:
        """`indices` says where each request of `request` comes in the step."""
        self.indices = indices
        self._stopwatch = Stopwatch(clock)
        self.proposal = drafter.propose(request)

    @property
    def is_async(self) -> bool:
        """Whether the draft tokens are left on the device."""
        return self.proposal.finish is not None

    def finish(self) -> DraftOutput:
        """Return the drafts and the report. For an asynchronous run, the device must have been waited for."""
        proposal = self.proposal
        seconds_since_end = 0.0
        if proposal.finish is not None:
            seconds_since_end = proposal.finish()

        timing = self._stopwatch.read(proposal.shapes)
        timing.seconds = max(0.0, timing.seconds - seconds_since_end)

        assert proposal.num_computed is not None
        report = DraftReport(
            rows=self.indices,
            num_computed=proposal.num_computed,
            remaining=proposal.remaining,
            cache_usage=proposal.cache_usage,
            timing=timing,
        )
        return DraftOutput(proposal.drafts, report)


@dataclass(slots=True)
class _DraftsPart:
    """One proposer's drafts for some requests of a step."""

    indices: Array
    drafts: Drafts


class RoundDrafts:
    """The draft of each request in a round, and what the round's `StepOutput` is to say about the drafting."""

    def __init__(self, num_requests: int, drafter_is_colocated: bool) -> None:
        # A draft for each request of the step. `merge` fills it in.
        self.drafts = _NO_DRAFTS
        # Whether the worker that verifies these drafts has a draft model of its own.
        self.drafter_is_colocated = drafter_is_colocated
        # Whether the drafts are made only to learn how they fare. Such drafts are verified whatever their price.
        self.is_probe = False

        # These become `lookup`, `draft` and `draft_error` in the `StepOutput`.
        self.lookup_outcome: str | None = None
        self.report: DraftReport | None = None
        self.error: str | None = None

        self._num_requests = num_requests
        self._parts: list[_DraftsPart] = []
        self._async_run: DrafterRun | None = None

    @property
    def device_tokens(self) -> Any:
        """The tensor of the draft tokens that the host has not seen, or None. See `Proposal`."""
        if self._async_run is None:
            return None
        return self._async_run.proposal.device_tokens

    def add(self, indices: Array, drafts: Drafts) -> None:
        """Add one proposer's drafts for these requests. They take the place of drafts that were added earlier."""
        self._parts.append(_DraftsPart(indices, drafts))

    def add_drafter_run(self, run: DrafterRun) -> None:
        """Add the draft model's drafts. If the run is asynchronous, they are stand-ins until `resolve_stand_ins`."""
        self.add(run.indices, run.proposal.drafts)
        if run.is_async:
            self._async_run = run
        else:
            self.report = run.finish().report

    def merge(self) -> None:
        """Put the drafts that were added into `drafts`. A request that got none has an empty draft."""
        width = max((part.drafts.width for part in self._parts), default=0)
        self.drafts = Drafts.empty(self._num_requests, width)
        for part in self._parts:
            self.drafts.put(part.indices, part.drafts)

    def resolve_stand_ins(self) -> None:
        """Replace the stand-ins with the real tokens, after the target's pass has waited for the device.

        A draft can turn out to be shorter than its stand-ins were, as when it reaches a stop token.
        """
        if self._async_run is None:
            return

        output = self._async_run.finish()
        self.drafts.put(self._async_run.indices, output.drafts)
        self.report = output.report
        self._async_run = None
