"""Jobs for the workers, which keep nothing between jobs but the KV cache."""

from dataclasses import dataclass, field

from rayspec.protocol.draft_rule import DraftRule
from rayspec.protocol.requests import Logprob, Sampling


@dataclass(slots=True)
class Segment:
    """Consecutive tokens of one sequence, the first at position `start`."""

    tokens: list[int]
    start: int
    block_table: list[int]


@dataclass(slots=True)
class DraftItem:
    segment: Segment
    guesses: int = 0  # zero only fills the cache
    sampling: Sampling | None = None
    history: list[int] | None = None  # every token up to the segment's end, if sampling needs it
    lead: int = 0  # leading guesses that stand for the target's own token, and that the rule passes over
    sequence: str = ""  # the request, for a drafter that keeps a cache of its own
    target_blocks: list[int] = field(default_factory=list)  # where an EAGLE-3 head finds the features


@dataclass(slots=True)
class Draft:
    tokens: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)  # each guess's share of the softmax of the noisy scores
    runners_up: list[int] = field(default_factory=list)  # the second choices, if the job asked for them
    remaining: float | None = None  # a length head's prediction


@dataclass(slots=True)
class VerifyItem:
    segment: Segment  # ends with the guesses
    sampling: Sampling
    picks: int  # guesses + 1, or zero for a chunk in the middle of a prompt
    history: list[int] | None = None  # every token before the guesses, if sampling needs it
    labels: list[int] = field(default_factory=list)  # prompt tokens to score against the first rows


@dataclass(slots=True)
class Verdict:
    tokens: list[int] = field(default_factory=list)  # the accepted guesses, then the target's own token
    logprobs: list[Logprob] = field(default_factory=list)
    label_logprobs: list[Logprob] = field(default_factory=list)
    error: str | None = None
    bad_request: bool = False  # the error is the request's own fault
    remaining: float | None = None  # a probe's prediction


@dataclass(slots=True)
class Features:
    """What an EAGLE-3 head needs of a pass of the target."""

    slots: list[int]
    values: bytes  # bfloat16 [slots, hidden]


@dataclass(slots=True)
class DraftJob:
    items: list[DraftItem]
    rule: DraftRule = field(default_factory=DraftRule)
    copies: list[tuple[int, int]] = field(default_factory=list)  # KV blocks, source and destination, done first
    runners_up: bool = False
    typical_length: int = 1  # a GPU makes this many guesses before the host looks at any
    may_defer: bool = True  # a draft may end early because its grammar's masks are slow


@dataclass(slots=True)
class VerifyJob:
    items: list[VerifyItem]
    may_defer: bool = True  # a verdict may have fewer tokens, or none, because its grammar's masks are slow


@dataclass(slots=True)
class DraftReply:
    drafts: list[Draft]
    seconds: float
    began: float = 0.0  # on the worker's wall clock
    kernel_seconds: float = 0.0


@dataclass(slots=True)
class VerifyReply:
    verdicts: list[Verdict]
    seconds: float
    began: float = 0.0
    kernel_seconds: float = 0.0
    features: Features | None = None


@dataclass(slots=True)
class RewardItem:
    sequence: str
    problem: str
    steps: list[str]  # without their delimiters; the last is the one to score


@dataclass(slots=True)
class Score:
    reward: float = 0.0
    error: str | None = None


Job = DraftJob | VerifyJob
Reply = DraftReply | VerifyReply
