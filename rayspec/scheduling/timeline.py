"""A record of one job, for traces and for fitting profiles."""

from dataclasses import dataclass

from rayspec.protocol import DraftReply, Reply
from rayspec.scheduling.costs import Shape, shapes_of
from rayspec.scheduling.scheduler import Ticket


@dataclass(slots=True, frozen=True)
class Interval:
    actor: str  # drafter or target
    name: str
    began: float
    seconds: float
    kernel_seconds: float  # zero unless they are the native CPU kernels
    overhead: float | None  # the rest of the time from sending to the reply, unless the job was queued
    requests: int
    shapes: list[Shape]
    trials: list[tuple[int, bool]]  # the bin of each of the model's guesses that was judged, and if it was accepted

    @classmethod
    def of(cls, ticket: Ticket, reply: Reply, now: float) -> "Interval":
        """Call it before the scheduler completes the ticket."""
        trials = []
        if isinstance(reply, DraftReply):
            actor, name = "drafter", "draft ahead" if any(entry.branch for entry in ticket.entries) else "draft"
        else:
            actor, name = "target", "verify" if all(each.decoding for each in ticket.requests) else "prompt"
            for request, verdict in zip(ticket.requests, reply.verdicts, strict=True):
                proposal, accepted = request.proposal, len(verdict.tokens) - 1
                judged = proposal.bins[: min(len(proposal.tokens), accepted + 1)] if proposal.from_model else []
                trials += [(each, position < accepted) for position, each in enumerate(judged)]
        overhead = None if ticket.sent is None else now - ticket.sent - reply.seconds
        return cls(
            actor,
            name,
            reply.began,
            reply.seconds,
            reply.kernel_seconds,
            overhead,
            len(ticket.requests),
            shapes_of(ticket.job, reply),
            trials,
        )
