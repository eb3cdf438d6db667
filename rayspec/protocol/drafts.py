"""Draft tokens, and the budget within which a worker proposes and verifies them."""

import math
from dataclasses import dataclass, field

import numpy as np

from rayspec.protocol.arrays import Array
from rayspec.protocol.costs import PassCost

MAX_DRAFT_LENGTH = 40
MAX_TREE_SIZE = 31  # draft tokens, if any has a sibling; each has a mask of those before it, in an int32
CONFIDENCE_BINS = (0.05, 0.15, 0.25, 0.35, 0.45, 0.55, 0.65, 0.75, 0.85, 0.93, 0.99)  # a typical score of each

# The sources of draft tokens
MODEL = 0
SIBLING = 1  # any token of a tree but its parent's first child
FIRST_LOOKUP = 2  # the lookup proposers follow in the budget's order

_BIN_EDGES = np.array((0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.97), np.float32)


def confidence_bins(scores: Array) -> Array:
    return _BIN_EDGES.searchsorted(scores, "right")


@dataclass(slots=True, frozen=True)
class ProposerSpec:
    """A proposer's class, and all that the rest of the engine may know of it."""

    path: str  # module:class, in `rayspec.speculation.proposers`
    has_model: bool = False  # it has weights and a KV cache of its own
    reads_target: bool = False  # it needs the target's hidden states, which are stored by the target's blocks
    standalone: bool = False  # it can continue any tokens of the target's vocabulary, verified or not
    block_tokens: int = 0  # if it drafts a whole chain in one pass: the most tokens of that
    learns: bool = False  # it drafts from the requests that have been released
    on_request: bool = False  # a request turns it on for itself, whatever the engine's drafter


@dataclass(slots=True)
class Drafts:
    """A tree of draft tokens for each of several requests. The likeliest come first, so parents do too."""

    tokens: Array  # [requests, width]
    parents: Array  # [requests, width]: the column of each token's parent, or -1 after the request's last token
    scores: Array  # [requests, width]: the proposer's confidence in each token, given its parent
    runners_up: Array  # [requests, width]: the proposer's second choices, or -1
    counts: Array  # [requests]
    sources: Array  # [requests]: which proposer made each

    @classmethod
    def empty(cls, requests: int, width: int = 0) -> "Drafts":
        """Make empty drafts with room for chains of `width` tokens. A chain is a tree without siblings."""
        tokens, counts = np.zeros((requests, width), np.int32), np.zeros(requests, np.int64)
        parents = tokens + np.arange(-1, width - 1, dtype=np.int32)
        return cls(tokens, parents, tokens.astype(np.float32), tokens - 1, counts, counts.copy())

    @property
    def width(self) -> int:
        return self.tokens.shape[1]

    def siblings(self) -> Array | None:
        """[requests, width]: whether an earlier token has the same parent. None if all the drafts are chains."""
        if (self.parents == np.arange(-1, self.width - 1)).all():
            return None
        return np.tril(self.parents[:, :, None] == self.parents[:, None, :], -1).any(axis=2)

    def take(self, rows: Array, first: int = 0) -> "Drafts":
        """Copy these requests' drafts. Chains can be taken from column `first` on."""
        counts = np.maximum(self.counts[rows] - first, 0)
        columns = slice(first, first + counts.max(initial=0))
        tokens, parents, scores, runners_up = (each[rows, columns] for each in self._matrices())
        return Drafts(tokens, parents - first, scores, runners_up, counts, self.sources[rows])

    def put(self, rows: Array, drafts: "Drafts") -> None:
        """Replace these requests' drafts with others that are no wider."""
        for matrix, values in zip(self._matrices(), drafts._matrices(), strict=True):
            matrix[rows, : drafts.width] = values
        self.parents[rows, drafts.width :] = np.arange(drafts.width - 1, self.width - 1)
        self.counts[rows], self.sources[rows] = drafts.counts, drafts.sources

    def _matrices(self) -> tuple[Array, ...]:
        return self.tokens, self.parents, self.scores, self.runners_up


@dataclass(slots=True)
class DraftBudget:
    """What draft tokens are worth. The worker applies it, so that no forward pass waits for the scheduler.

    A price is the number of tokens that the same time would have yielded otherwise. The default refuses nothing.
    """

    chances: Array = field(default_factory=lambda: np.ones((1, len(CONFIDENCE_BINS))))  # [source, confidence bin]
    typical_length: int = 1  # a GPU drafts this many tokens before the host looks at any; 0 while drafting is off
    max_prefill: int = 1 << 30  # the tokens that a draft model may catch up on in one step
    runners_up: bool = False  # report second choices
    tree: bool = False  # the draft model grows trees, not chains
    may_defer: bool = True  # a request may get fewer tokens, or none, because its grammar's masks are slow

    # When a draft model stops
    max_entropy: float = math.inf  # after a token from a flatter distribution
    mean_chance: float = 1.0  # that a token not yet drafted is accepted
    token_price: float = 0.0  # of drafting and verifying one more token
    pass_price: float = 0.0  # of one more forward pass, however few drafts it extends

    # By a token's place in its draft, how much less it costs to verify than `token_price` and `row_price` say.
    # The first ones can be nearly free, since the pass has to read the weights in any case.
    discounts: Array = field(default_factory=lambda: np.zeros(MAX_DRAFT_LENGTH + 1))

    # When a lookup takes the draft model's place
    lookups: list[str] = field(default_factory=list)  # the names of the proposers without a model
    row_price: float = 0.0  # of verifying one more token
    model_gain: float = 0.0  # the tokens that the model's draft is expected to yield, less its price
    min_chance: float = 0.0  # of the lookup's first token
    probe: bool = False  # if no lookup is worth its price, verify a short one anyway, to learn from it

    # Which draft tokens are verified
    max_verified: int | None = None
    time_price: float = 0.0  # of a second of the target's time
    target_cost: PassCost | None = None
    attention_seconds: float = 0.0  # that one more token adds, for its context
