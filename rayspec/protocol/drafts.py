"""Draft tokens, and the budget within which a worker proposes and verifies them."""

import math
from dataclasses import dataclass, field

import numpy as np

from rayspec.protocol.arrays import Array
from rayspec.protocol.costs import PassCost

# The most draft tokens that a chain can have.
MAX_DRAFT_LENGTH = 40

# The most draft tokens that a tree can have. A node's tree mask is an int32, with a bit for each node before it.
MAX_TREE_SIZE = 31

# Acceptance is counted by where a draft token came from, which is called its source.
MODEL = 0  # The token is the draft model's first choice after its parent.
SIBLING = 1  # The token is in a tree, and is not its parent's first child.
FIRST_LOOKUP = 2  # The lookup proposers are numbered from here, in the order of `DraftBudget.lookups`.

# Acceptance is also counted by the proposer's confidence in the token. These are a typical score of each bin, and the
# scores at which the bins meet.
CONFIDENCE_BINS = (0.05, 0.15, 0.25, 0.35, 0.45, 0.55, 0.65, 0.75, 0.85, 0.93, 0.99)
_BIN_EDGES = np.array((0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.97), np.float32)


def confidence_bins(scores: Array) -> Array:
    """Return the index of each score's bin in `CONFIDENCE_BINS`."""
    return _BIN_EDGES.searchsorted(scores, "right")


@dataclass(slots=True, frozen=True)
class ProposerSpec:
    """A proposer's class, and all that the rest of the engine may know about the proposer."""

    path: str  # The class, as "module:class". The module is in `rayspec.speculation.proposers`.
    has_model: bool = False  # The proposer has weights and a KV cache of its own.
    reads_target: bool = False  # The proposer needs the target's hidden states, which it stores by the target's blocks.
    standalone: bool = False  # The proposer can continue any tokens of the target's vocabulary, verified or not.
    block_tokens: int = 0  # If the proposer drafts a whole chain in one pass, this is the chain's greatest length.
    learns: bool = False  # The proposer drafts from the requests that have been released.
    on_request: bool = False  # A request can turn the proposer on for itself, whatever the engine's drafter is.


@dataclass(slots=True)
class Drafts:
    """A tree of draft tokens for each of several requests. A chain is a tree without siblings.

    A request's likeliest tokens come first, so a parent always comes before its children.
    """

    tokens: Array  # [requests, width] The draft tokens. The columns from a request's count on are padding.
    parents: Array  # [requests, width] The column of each token's parent, or -1 if that is the request's last token.
    scores: Array  # [requests, width] The proposer's confidence in each token, given the token's parent.
    runners_up: Array  # [requests, width] The proposer's second choice for each token, or -1.
    counts: Array  # [requests] The number of draft tokens that each request has.
    sources: Array  # [requests] Which proposer made each draft: `MODEL`, or a number from `FIRST_LOOKUP` on.

    @classmethod
    def empty(cls, requests: int, width: int = 0) -> "Drafts":
        """Make empty drafts, with room for chains of `width` tokens."""
        tokens = np.zeros((requests, width), np.int32)
        chain_parents = np.arange(-1, width - 1, dtype=np.int32)
        return cls(
            tokens=tokens,
            parents=tokens + chain_parents,
            scores=np.zeros((requests, width), np.float32),
            runners_up=tokens - 1,
            counts=np.zeros(requests, np.int64),
            sources=np.zeros(requests, np.int64),
        )

    @property
    def width(self) -> int:
        return self.tokens.shape[1]

    def siblings(self) -> Array | None:
        """Mark each token that has the same parent as an earlier token: [requests, width].

        Returns None if all the drafts are chains.
        """
        chain_parents = np.arange(-1, self.width - 1)
        if (self.parents == chain_parents).all():
            return None

        have_same_parent = self.parents[:, :, None] == self.parents[:, None, :]  # [requests, width, width]
        return np.tril(have_same_parent, -1).any(axis=2)

    def take(self, rows: Array, first: int = 0) -> "Drafts":
        """Copy these requests' drafts, without their `first` leading tokens. Only chains can lose leading tokens."""
        counts = np.maximum(self.counts[rows] - first, 0)
        columns = slice(first, first + counts.max(initial=0))
        return Drafts(
            tokens=self.tokens[rows, columns],
            parents=self.parents[rows, columns] - first,
            scores=self.scores[rows, columns],
            runners_up=self.runners_up[rows, columns],
            counts=counts,
            sources=self.sources[rows],
        )

    def put(self, rows: Array, drafts: "Drafts") -> None:
        """Replace these requests' drafts with `drafts`, which must be no wider."""
        width = drafts.width
        self.tokens[rows, :width] = drafts.tokens
        self.parents[rows, :width] = drafts.parents
        self.scores[rows, :width] = drafts.scores
        self.runners_up[rows, :width] = drafts.runners_up
        self.counts[rows] = drafts.counts
        self.sources[rows] = drafts.sources

        # The padding must look like a chain, or `siblings` would take an old tree's remains for branches.
        self.parents[rows, width:] = np.arange(width - 1, self.width - 1)


@dataclass(slots=True)
class DraftBudget:
    """What draft tokens are worth in one step. The default budget refuses nothing.

    The controller sets the budget and the worker applies it, so that no forward pass waits for the scheduler.
    A price is in tokens: it is the number of tokens that the same time would have yielded if spent otherwise.
    """

    # [source, confidence bin] The chance that a draft token is accepted, given that its parent is accepted.
    chances: Array = field(default_factory=lambda: np.ones((1, len(CONFIDENCE_BINS))))
    # A GPU drafts this many tokens before the host looks at any of them. The length is 0 while drafting is off.
    typical_length: int = 1
    # A draft model that has fallen behind may prefill at most this many tokens in one step.
    max_prefill: int = 1 << 30
    # Whether the draft model reports its second choices.
    runners_up: bool = False
    # Whether the draft model grows trees in place of chains.
    tree: bool = False
    # Whether a request may get fewer tokens in this step, or none, because its grammar's masks are slow.
    may_defer: bool = True

    # The next fields say when a draft model stops.

    # A draft ends after a token whose distribution had a higher entropy than this.
    max_entropy: float = math.inf
    # The chance that a token that has not been drafted yet will be accepted.
    mean_chance: float = 1.0
    # The price of drafting and verifying one more token.
    token_price: float = 0.0
    # The price of one more forward pass of the draft model, however few drafts the pass extends.
    pass_price: float = 0.0
    # [place in a draft] How much less a token costs to verify than `token_price` and `row_price` say. A draft's first
    # tokens can be nearly free, since the target's pass has to read the weights in any case.
    discounts: Array = field(default_factory=lambda: np.zeros(MAX_DRAFT_LENGTH + 1))

    # The next fields say when a lookup takes the draft model's place.

    # The names of the lookup proposers, which are the proposers without a model.
    lookups: list[str] = field(default_factory=list)
    # The price of verifying one more token.
    row_price: float = 0.0
    # The number of tokens that the draft model's draft is expected to yield, less that draft's price.
    model_gain: float = 0.0
    # A lookup is used only if its first token has at least this chance of being accepted.
    min_chance: float = 0.0
    # Whether to verify one short lookup even if no lookup is worth its price, in order to learn from the result.
    probe: bool = False

    # The next fields say which draft tokens are verified.

    # The most draft tokens to verify, over all the requests of the step.
    max_verified: int | None = None
    # The price of one second of the target's time.
    time_price: float = 0.0
    # The cost model of the target's forward pass.
    target_cost: PassCost | None = None
    # The seconds that one more draft token adds to the target's attention.
    attention_seconds: float = 0.0
