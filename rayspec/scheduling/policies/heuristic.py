"""The heuristic of transformers' assisted generation: two more after a full acceptance, and otherwise one less."""

from rayspec.scheduling.policies.policy import MAX_LENGTH, Policy
from rayspec.scheduling.request import Request


class Heuristic(Policy):
    def limit(self, request: Request) -> int:
        return request.draft_length or self.longest

    def observe(self, request: Request, accepted: int) -> None:
        step = 2 if accepted == len(request.proposal.tokens) else -1
        request.draft_length = max(1, min(MAX_LENGTH, self.limit(request) + step))
