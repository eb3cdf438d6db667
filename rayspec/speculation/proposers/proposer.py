"""The interface that every way of drafting shares. No proposer can change an answer, only its speed."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from rayspec.protocol import Array, DraftBudget, Drafts, HiddenStates, PersistentBatch, Shape


@dataclass(slots=True)
class DraftRequest:
    """The requests to draft for. `assumed` and `exempt` are given only to a standalone proposer: see `DraftStep`."""

    batch: PersistentBatch
    slots: Array
    max_tokens: Array
    budget: DraftBudget
    assumed: list[list[int]] | None = None
    exempt: Array | None = None
    is_async: bool = False  # the target is on the same device, and can verify tokens that the host has not seen

    @property
    def starts(self) -> Array:
        """The position, among the target's tokens, at which each draft starts."""
        lengths = self.batch.num_tokens[self.slots]
        return lengths if self.assumed is None else lengths + [len(each) for each in self.assumed]


@dataclass(slots=True)
class Proposal:
    """The drafts. A proposer with a model fills in the rest: see `DraftReport`.

    For a `is_async` request it may leave its work on the device. Then a draft token -1 - i stands for `unread[i]`.
    Once the device has been waited for, `finish` completes the proposal, and returns how long ago that work ended.
    """

    drafts: Drafts
    num_computed: Array | None = None
    remaining: Array | None = None
    cache_usage: float = 0.0
    shapes: list[Shape] = field(default_factory=list)
    device_tokens: Any = None  # a tensor
    finish: Callable[[], float] | None = None


class Proposer(ABC):
    """Drafts tokens for the requests in a worker's batch.

    One without a model is built from the number of slots and of tokens that its worker can hold.
    One with a model is built by its class method `load`: see `DraftModelProposer`.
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
        """Keep the target's hidden states. Only a proposer whose spec has `reads_target` is given any."""
        return

    def paged_tensors(self) -> list[Any]:
        """The tensors that the target's block ids index, which move with a request's KV."""
        return []
