"""The interface that every way of drafting shares. No proposer can change an answer, only its speed."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from rayspec.protocol import Array, DraftBudget, Drafts, HiddenStates, PersistentBatch, Shape


@dataclass(slots=True)
class DraftRequest:
    """Asks for one draft for each entry of `slots`."""

    batch: PersistentBatch
    slots: Array
    max_tokens: Array  # [drafts]: the most tokens in each draft.
    budget: DraftBudget

    # These two are for drafting ahead, and only a standalone proposer is given them. A slot may then be repeated.
    assumed: list[list[int]] | None = None  # Each draft follows its request's tokens, and then these unverified tokens.
    exempt: Array | None = None  # The budget does not count this many leading tokens of each draft.

    # The target is on the same device, and can verify draft tokens that the host has not read.
    is_async: bool = False

    @property
    def starts(self) -> Array:
        """The position, among the target's tokens, at which each draft starts."""
        num_tokens = self.batch.num_tokens[self.slots]
        if self.assumed is None:
            return num_tokens
        return num_tokens + [len(tokens) for tokens in self.assumed]


@dataclass(slots=True)
class Proposal:
    """A proposer's drafts. Only a proposer with a model fills in the other fields."""

    drafts: Drafts

    # These fields go into the step's `DraftReport`, which describes them.
    num_computed: Array | None = None
    remaining: Array | None = None
    cache_usage: float = 0.0
    shapes: list[Shape] = field(default_factory=list)

    # For an async request, the draft tokens may still be on the device, in this flat tensor. `drafts` then holds
    # placeholders, where -1 - i stands for `device_tokens[i]`.
    device_tokens: Any = None
    # If this function is set, call it once the device has been waited for. It completes the proposal, and returns the
    # seconds that have passed since the device finished drafting.
    finish: Callable[[], float] | None = None


class Proposer(ABC):
    """Drafts tokens for the requests in a worker's batch.

    A proposer without a model is built from the numbers of slots and of tokens that its worker can hold.
    A proposer with a model is built by its class method `load`, as `DraftModelProposer` is.
    """

    @abstractmethod
    def propose(self, request: DraftRequest) -> Proposal:
        """Draft up to `max_tokens` for each slot, with a score from 0 to 1 for each token."""

    @abstractmethod
    def rewind(self, slots: Array, lengths: Array) -> None:
        """Note that these requests' tokens may have changed from these lengths on. A new request has length 0."""

    def release(self, batch: PersistentBatch, slots: list[int]) -> None:
        """Forget these requests, which are about to leave the batch."""
        return

    def store(self, states: HiddenStates) -> None:
        """Keep the target's hidden states. Only a proposer whose spec has `reads_target` is given hidden states."""
        return

    def paged_tensors(self) -> list[Any]:
        """Return the tensors that are indexed by the target's block ids, and so must move with a request's KV."""
        return []
