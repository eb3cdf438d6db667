"""What the scheduler keeps of a request besides its row in the table."""

from dataclasses import dataclass, field

import numpy as np

from rayspec.protocol import Array, EngineRequest, Logprob, Stats

PriorityClass = tuple[int, bool]  # a request's priority, and whether it is past its head start; the lowest goes first


@dataclass(slots=True, eq=False, weakref_slot=True)
class Request:
    source: EngineRequest
    stats: Stats
    arrived: float
    last_token: float  # when it last got one; infinite before its first
    max_length: int  # the tokens at which it ends here
    num_reported: int  # the leading tokens that its caller has
    key: tuple[int, bool, float] = (0, False, 0.0)  # see `SchedulingPolicy.key`
    passed_over: bool = False  # a step has been made while it waited for a slot
    slot: int | None = None  # while it runs or is paused
    finished: bool = False
    remaining: float = np.nan  # the tokens to come, by the running predictor
    shares_prefix: bool = True  # it may add to the prefix cache
    held: bool = False  # it keeps its blocks, but the target does not decode it
    prefills: bool = False  # while it is held, the target still prefills all but its last token
    reserved: int = 0  # further tokens that its blocks must hold; it gets no drafts meanwhile
    by_drafter: bool | None = None  # if it is reported in whole reasoning steps: who is writing the present one
    logprobs: list[Logprob] = field(default_factory=list)  # those not yet reported
    prompt_logprobs: list[Logprob] | None = None  # while they are not yet reported
    hashes: list[bytes] = field(default_factory=list)  # of its leading full blocks
    saved_tokens: Array | None = None  # int32; its prompt and output while it has no slot

    @property
    def id(self) -> str:
        return self.source.id

    @property
    def priority_class(self) -> PriorityClass:
        """The standing of a request without a slot."""
        return self.source.priority, len(self.tokens) - len(self.source.prompt) >= self.source.head_start

    @property
    def tokens(self) -> Array:
        """The tokens of a request without a slot. Those of one with a slot are in the table."""
        if self.saved_tokens is None:
            self.saved_tokens = np.array(self.source.prompt + self.source.output, np.int32)
        return self.saved_tokens
