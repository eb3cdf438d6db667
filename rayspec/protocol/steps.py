"""The messages between a coordinator and its workers. Arrays have one entry for each of a step's `slots`."""

from dataclasses import dataclass, field
from typing import Any

from rayspec.protocol.arrays import Array, Spans
from rayspec.protocol.costs import Shape
from rayspec.protocol.drafts import DraftBudget, Drafts
from rayspec.protocol.forward import Snapshots
from rayspec.protocol.requests import Logprob, Sampling


@dataclass(slots=True)
class NewRequest:
    """A request that the worker does not hold yet. Its tokens and blocks come in the same update."""

    slot: int
    sampling: Sampling
    max_length: int  # of the prompt and the output together
    num_computed: int = 0  # leading tokens whose KV is in the target's blocks
    cache_key: str = ""
    shares_prefix: bool = False  # the draft model may use its prefix cache for this request
    scores_prompt: bool = False  # the prompt's logprobs are still to be reported
    adapter: int = 0
    has_siblings: bool = False  # it is one of several samples of its prompt
    caller: str = ""
    history_key: str | None = ""  # See `EngineRequest.history_key`.
    history_is_temporary: bool = False  # The history is of no use once this request's call has ended.


@dataclass(slots=True)
class TableUpdate:
    """How the scheduler's request table differs from a worker's copy of it."""

    freed: list[int] = field(default_factory=list)
    added: list[NewRequest] = field(default_factory=list)
    tokens: Spans | None = None  # each span ends its row
    blocks: Spans | None = None  # of the target's block tables
    hybrid_blocks: Spans | None = None  # of its tables of pages


@dataclass(slots=True)
class StepToJudge:
    """A reasoning step from the draft model, to be kept whole if the target finds it likely enough."""

    tokens: list[int]
    threshold: float


@dataclass(slots=True)
class Step:
    """One forward pass of the target, and the drafting before it.

    It names no positions. The worker knows them, so a step can be sent before the one before it has ended.
    """

    update: TableUpdate
    slots: Array
    chunks: Array  # the most uncomputed tokens to run; a request that reaches its last one gets new tokens
    num_draft: Array  # the most tokens to ask the worker's own draft model for
    num_lookup: Array  # the most to ask its other proposers for
    budget: DraftBudget
    drafts: Drafts | None = None  # those that were made elsewhere
    to_judge: dict[int, StepToJudge] = field(default_factory=dict)  # by index in `slots`
    snapshots: Snapshots | None = None


@dataclass(slots=True)
class DraftStep:
    """A step that only drafts. A slot appears more than once to draft for several outcomes of a verification."""

    update: TableUpdate
    slots: Array
    num_draft: Array  # zero only fills the draft model's cache
    budget: DraftBudget
    assumed: list[list[int]] | None = None  # unverified tokens that each draft is to follow
    exempt: Array | None = None  # leading draft tokens that the budget does not count


@dataclass(slots=True)
class Timing:
    began: float  # on the worker's wall clock
    seconds: float
    kernel_seconds: float  # zero unless they are the native CPU kernels
    shapes: list[Shape]  # one for each forward pass


@dataclass(slots=True)
class DraftReport:
    """What the draft model did in a step."""

    rows: Array  # the indices in the step's `slots` that it was asked about
    num_computed: Array  # for each of them, the leading tokens and draft tokens that its cache holds
    remaining: Array | None  # a length head's predictions, or NaN
    cache_usage: float
    timing: Timing
    share: float = 1.0  # of that time, if other replicas' requests were in the same passes
    replicas: int = 1  # that shared them


@dataclass(slots=True)
class DraftOutput:
    drafts: Drafts
    report: DraftReport


@dataclass(slots=True)
class AcceptanceStats:
    """Counts of a step's draft tokens, and of the right ones. A token counts only if its ancestors were accepted."""

    trials: Array  # [source, confidence bin]
    accepted: Array  # [source, confidence bin]
    runner_up_trials: int  # the draft model's wrong first choices, where it gave others or grew a tree
    runner_up_hits: int


@dataclass(slots=True)
class HiddenStates:
    """What a proposer needs of a forward pass of the target."""

    cache_slots: Array
    rows: Array  # for each slot, the row of `values` that belongs in it; a tree's accepted nodes have moved up
    values: Any  # bfloat16 [rows, hidden]: bytes, or for a proposer in the same worker, a tensor on its device


@dataclass(slots=True)
class RowError:
    message: str
    bad_request: bool  # it is the request's own fault


@dataclass(slots=True)
class StepOutput:
    counts: Array  # of new tokens
    token_ids: Array  # the new tokens, end to end
    stopped: Array  # the last of them is a stop token
    num_drafted: Array  # draft tokens verified
    num_accepted: Array
    timing: Timing
    acceptance_stats: AcceptanceStats | None = None
    lookup: str | None = None  # what the lookup proposers gave: no_match, refused, probed or used
    draft: DraftReport | None = None
    draft_error: str | None = None
    remaining: Array | None = None  # a length head's predictions, or NaN
    hidden_states: HiddenStates | None = None  # for a proposer in another worker
    # These are by index in `slots`.
    logprobs: dict[int, list[Logprob]] = field(default_factory=dict)
    prompt_logprobs: dict[int, list[Logprob]] = field(default_factory=dict)  # the next of them
    errors: dict[int, RowError] = field(default_factory=dict)
    kept: list[int] = field(default_factory=list)  # those of `to_judge` that passed


@dataclass(slots=True)
class RewardItem:
    sequence: str
    problem: str
    steps: list[str]  # without their delimiters; the last is the one to score


@dataclass(slots=True)
class Score:
    reward: float = 0.0
    error: str | None = None
