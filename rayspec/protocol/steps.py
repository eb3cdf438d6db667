"""The messages between a coordinator and its workers.

A slot is a request's row in the scheduler's request table, and in each worker's copy of that table. A step lists the
slots of its requests. An array with the shape [requests] has one entry for each of them, in the same order, and a
request's index is its place in that list.
"""

from dataclasses import dataclass, field
from typing import Any

from rayspec.protocol.arrays import Array, Spans
from rayspec.protocol.costs import Shape
from rayspec.protocol.drafts import DraftBudget, Drafts
from rayspec.protocol.forward import Snapshots
from rayspec.protocol.outputs import Logprob
from rayspec.protocol.reward import StepToJudge
from rayspec.protocol.sampling import Sampling


@dataclass(slots=True)
class NewRequest:
    """A request that the worker does not have yet. The request's tokens and blocks come in the same `TableUpdate`."""

    slot: int  # The request's row in the table.
    sampling: Sampling  # How the answer's tokens are sampled.
    max_length: int  # The most tokens that the prompt and the answer may have together.
    num_computed: int = 0  # The number of leading tokens whose KV is already in the target's blocks.
    cache_key: str = ""  # See `EngineRequest.cache_key`.
    shares_prefix: bool = False  # The draft model may use its prefix cache for this request.
    scores_prompt: bool = False  # The prompt's logprobs are still to be reported.
    adapter: int = 0  # The number of the request's LoRA adapter. The number 0 means no adapter.
    has_siblings: bool = False  # The request is one of several samples of its prompt.
    caller: str = ""  # See `EngineRequest.caller`.
    history_key: str | None = ""  # See `EngineRequest.history_key`.
    history_is_temporary: bool = False  # The suffix history is of no use once this request's call has ended.


@dataclass(slots=True)
class TableUpdate:
    """How the scheduler's request table differs from a worker's copy of the table."""

    freed: list[int] = field(default_factory=list)  # The slots whose requests have left the table.
    added: list[NewRequest] = field(default_factory=list)  # The new requests, which may take the freed slots.
    tokens: Spans | None = None  # The tokens that the worker lacks. A request's tokens end where its span ends.
    blocks: Spans | None = None  # The new entries in the tables of the target's full-attention blocks.
    hybrid_blocks: Spans | None = None  # The new entries in the tables of the target's window blocks or state slots.


@dataclass(slots=True)
class Step:
    """The work of one round: the drafting, and then one forward pass of the target.

    A step names no positions. The worker knows them, so a step can be sent before the previous step has ended.
    """

    # The changes to apply to the worker's table first.
    update: TableUpdate
    # [requests] The slots of the requests to run.
    slots: Array
    # [requests] The most uncomputed tokens to run. A request whose last token is run gets new tokens.
    chunks: Array
    # [requests] The most draft tokens to ask the worker's own draft model for.
    num_draft: Array
    # [requests] The most draft tokens to ask the worker's lookup proposers for.
    num_lookup: Array
    # What draft tokens are worth in this step.
    budget: DraftBudget
    # The drafts that another worker has made for this step.
    drafts: Drafts | None = None
    # By a request's index, a reasoning step that the target is to judge, for reward-guided decoding.
    to_judge: dict[int, StepToJudge] = field(default_factory=dict)
    # The copies of recurrent state to make before and after the pass.
    snapshots: Snapshots | None = None


@dataclass(slots=True)
class DraftStep:
    """A step that only drafts, for a target that is in another worker or is not to verify yet."""

    # The changes to apply to the worker's table first.
    update: TableUpdate
    # [requests] The slots to draft for. A slot is listed several times to draft for several outcomes of a verification.
    slots: Array
    # [requests] The most tokens to draft. With zero, the request's tokens are only prefilled into the drafter's cache.
    num_draft: Array
    # What draft tokens are worth in this step.
    budget: DraftBudget
    # For each request, unverified tokens that come between the request's own tokens and the draft.
    assumed: list[list[int]] | None = None
    # [requests] The number of leading draft tokens that the budget does not count.
    exempt: Array | None = None


@dataclass(slots=True)
class Timing:
    """How long one model worked in a step, and on what."""

    began: float  # When the work began, on the worker's wall clock.
    seconds: float  # How long the work took.
    kernel_seconds: float  # The part of that time inside the native CPU kernels. With other kernels it is zero.
    shapes: list[Shape]  # The size of each forward pass.


@dataclass(slots=True)
class DraftReport:
    """What the draft model did in a step."""

    # [asked] The indices of the requests that the draft model was asked about.
    rows: Array
    # [asked] The number of leading tokens, draft tokens included, whose KV is in the draft model's cache.
    num_computed: Array
    # [asked] The number of tokens still to come by the drafter's length head, or NaN. It is None without such a head.
    remaining: Array | None
    # The fraction of the draft model's KV cache that is in use.
    cache_usage: float
    # The draft model's time and passes.
    timing: Timing

    # An actor of the draft pool runs several replicas' requests in the same passes. This is the fraction of `timing`
    # that this replica's requests account for.
    share: float = 1.0
    # The number of replicas that shared those passes.
    replicas: int = 1


@dataclass(slots=True)
class DraftOutput:
    """The result of a `DraftStep`."""

    drafts: Drafts  # A draft for each request of the step.
    report: DraftReport  # What making the drafts took.


@dataclass(slots=True)
class AcceptanceStats:
    """How a step's draft tokens fared. A draft token counts only if all its ancestors were accepted."""

    trials: Array  # [source, confidence bin] The number of draft tokens that count.
    accepted: Array  # [source, confidence bin] The number of those tokens that equal the target's token.
    runner_up_trials: int  # The draft model's wrong first choices, where the model also gave other choices.
    runner_up_hits: int  # The number of those trials in which one of the other choices was right.


@dataclass(slots=True)
class HiddenStates:
    """The hidden states from a forward pass of the target, for a draft head that reads them."""

    # [rows] The index of each row's KV slot in the target's cache.
    cache_slots: Array
    # [rows] The row of `values` that belongs in each of those slots. A tree's accepted nodes move to earlier slots.
    rows: Array
    # [rows, hidden] The states in bfloat16. They are bytes, or a tensor on the device for a head in the same worker.
    values: Any


@dataclass(slots=True)
class RowError:
    """An error that ends one request of a step, while the step's other requests go on."""

    message: str  # The message for the user.
    bad_request: bool  # The error is the request's own fault, and so would happen again.


@dataclass(slots=True)
class StepOutput:
    """The result of a `Step`. The worker has already appended the new tokens to its own table."""

    # [requests] The number of new tokens.
    counts: Array
    # [sum of the counts] The new tokens of all the requests, end to end.
    token_ids: Array
    # [requests] Whether the request's last new token is a stop token.
    stopped: Array
    # [requests] The number of draft tokens that were verified.
    num_drafted: Array
    # [requests] The number of draft tokens that were accepted.
    num_accepted: Array
    # The step's time without the draft model's, and the size of the target's pass if there was one.
    timing: Timing

    # How the draft tokens fared, if the step had any.
    acceptance_stats: AcceptanceStats | None = None
    # What came of asking the lookup proposers: "no_match", "refused", "probed" or "used". None if none was asked.
    lookup: str | None = None
    # What the worker's own draft model did, if that model ran.
    draft: DraftReport | None = None
    # Why the worker's own draft model failed. The round then went on without that model's drafts.
    draft_error: str | None = None
    # [requests] The predicted number of tokens still to come, or NaN. It is None if no request has a prediction.
    remaining: Array | None = None
    # The target's hidden states, for a draft head in another worker.
    hidden_states: HiddenStates | None = None

    # By a request's index, the logprobs of the new tokens.
    logprobs: dict[int, list[Logprob]] = field(default_factory=dict)
    # By a request's index, the logprobs of the next tokens of the prompt.
    prompt_logprobs: dict[int, list[Logprob]] = field(default_factory=dict)
    # By a request's index, the error that has ended the request.
    errors: dict[int, RowError] = field(default_factory=dict)
    # The indices of the requests whose reasoning steps in `Step.to_judge` were kept.
    kept: list[int] = field(default_factory=list)
