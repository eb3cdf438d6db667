"""The running and the paused requests, as arrays indexed by slot."""

import heapq
import itertools
from typing import Protocol

import numpy as np

from rayspec.protocol import NO_SLOTS, Array, RowTable, num_skipped_tokens
from rayspec.scheduler.request import Request
from rayspec.scheduler.rule_hooks import RuleConstraints
from rayspec.speculation.control.policies.policy import Progress

_ROUND_COUNTS = ("rounds", "drafted_tokens", "accepted_tokens", "ahead_rounds", "ahead_hits")
_ROUND_SECONDS = ("draft_seconds", "target_seconds")

# The fields of `Stats` that every round adds to.
ROUND_STATS = _ROUND_COUNTS + _ROUND_SECONDS


class TableExtension(Protocol):
    """The owner of further columns, whose values must follow a request into the table and out again."""

    def load_row(self, slot: int, request: Request) -> None:
        """Fill in the columns for a request that has just got this slot."""

    def save_row(self, slot: int, request: Request) -> None:
        """Copy the columns back into a request that is about to lose this slot."""


class RequestTable:
    """The admitted requests' state, with a column for each field and a row for each slot.

    A decoding round reads and writes whole columns. Only admitting or removing a request touches a single row.
    """

    def __init__(self, num_slots: int, draft_window: int) -> None:
        self.requests: dict[int, Request] = {}  # The request in each slot.
        self.tokens = RowTable()
        self.used_slots = NO_SLOTS  # They are in the order of their requests' admission.
        self.extensions: list[TableExtension] = []
        self._num_slots = num_slots
        self._draft_window = draft_window
        self._free_slots = list(range(num_slots))  # A heap gives out the lowest slots, so that the tables stay small.
        self._serial_counter = itertools.count(1)
        self._columns_and_defaults: list[tuple[Array, float]] = []

        # Each admission gets a new serial number, which tells a slot's request from the slot's earlier requests.
        # A free slot has the serial number zero.
        self.serial = self.add_column(0)

        # Lengths, in tokens.
        self.num_tokens = self.add_column(0)  # The prompt and the committed output.
        self.num_cached = self.add_column(0)  # The tokens that had KV when the request was admitted.
        self.num_computed = self.add_column(0)  # The tokens that will have KV once the steps in flight are back.
        self.num_pending = self.add_column(0)  # The most tokens that the steps in flight can add.
        self.num_reported = self.add_column(0)  # The first tokens, which the caller has.
        self.prompt_length = self.add_column(0)
        self.max_length = self.add_column(0)

        # What decides whether a request runs.
        self.priority = self.add_column(0)
        self.head_start = self.add_column(0)
        self.arrival_time = self.add_column(0.0)
        self.last_token_time = self.add_column(np.inf)
        self.swapped = self.add_column(False)  # The request's KV is in host memory.

        # Drafting.
        self.num_draft_computed = self.add_column(0)  # The draft model has KV for about this many tokens.
        self.num_prefix_hits = self.add_column(0)  # The prefix cache supplied this many tokens of the prompt.
        self.draft_length = self.add_column(0)  # See `Policy.next_lengths`.
        self.has_predicted_output = self.add_column(False)  # The caller has given the text that it expects.

        # What the acceptance rule asks for. See `RuleState` and `RuleConstraints`.
        self.is_rule_driven = self.add_column(False)
        self.is_deferred = self.add_column(False)
        self.prefills_while_deferred = self.add_column(False)
        self.num_rule_tokens = self.add_column(0)

        # Reporting.
        self.is_streamed = self.add_column(
            False
        )  # The caller reads tokens as they come, to show them or to find a stop.
        self.stats = {name: self.add_column(0) for name in _ROUND_COUNTS}
        self.stats |= {name: self.add_column(0.0) for name in _ROUND_SECONDS}

    def add_column(self, default: float) -> Array:
        """Add a column of the default's type, and return the column. A slot gets the default whenever it is freed."""
        column = np.full(self._num_slots, default)
        self._columns_and_defaults.append((column, default))
        return column

    def add(self, request: Request) -> int:
        """Copy a request into the lowest free slot, and return that slot."""
        slot = heapq.heappop(self._free_slots)
        self.requests[slot] = request
        self.used_slots = np.append(self.used_slots, slot)
        self.serial[slot] = next(self._serial_counter)

        source = request.source
        self.tokens.write_row(slot, 0, request.tokens)
        self.num_tokens[slot] = len(request.tokens)
        self.num_reported[slot] = request.num_reported
        self.prompt_length[slot] = len(source.prompt)
        self.max_length[slot] = request.max_length

        self.priority[slot] = source.priority
        self.head_start[slot] = source.head_start
        self.arrival_time[slot] = request.arrival_time
        self.last_token_time[slot] = request.last_token_time

        self.has_predicted_output[slot] = bool(source.sampling.prediction)
        self.is_streamed[slot] = source.streamed or bool(source.stop)
        self.is_rule_driven[slot] = request.rule_state is not None
        self.set_constraints(slot, request.constraints)
        for extension in self.extensions:
            extension.load_row(slot, request)

        request.slot = slot
        request.saved_tokens = None
        return slot

    def remove(self, slot: int) -> None:
        """Save a slot's row in its request, and free the slot."""
        self.collect_stats(slot)
        request = self.requests.pop(slot)
        request.slot = None
        request.saved_tokens = self.token_ids(slot).copy()
        request.num_reported = int(self.num_reported[slot])
        request.last_token_time = float(self.last_token_time[slot])
        for extension in self.extensions:
            extension.save_row(slot, request)

        for column, default in self._columns_and_defaults:
            column[slot] = default
        self.used_slots = self.used_slots[self.used_slots != slot]
        heapq.heappush(self._free_slots, slot)

    def set_constraints(self, slot: int, constraints: RuleConstraints) -> None:
        self.is_deferred[slot] = constraints.is_deferred
        self.prefills_while_deferred[slot] = constraints.prefills_while_deferred
        self.num_rule_tokens[slot] = constraints.num_rule_tokens

    def token_ids(self, slot: int) -> Array:
        """Return a view of the request's prompt and output."""
        return self.tokens.data[slot, : self.num_tokens[slot]]

    def collect_stats(self, slot: int) -> None:
        """Move what the rounds have counted for a request into its `Stats`."""
        stats = self.requests[slot].stats
        stats.generated_tokens = int(self.num_tokens[slot] - self.prompt_length[slot])
        for name, column in self.stats.items():
            total = getattr(stats, name) + column[slot].item()
            setattr(stats, name, total)
            column[slot] = 0

    def has_same_request(self, slots: Array, serials: Array) -> Array:
        """Return whether each slot still holds the request that it held when it had this serial number."""
        return self.serial[slots] == serials

    def is_decoding(self, slots: Array) -> Array:
        """Return whether each request's prefill is over, or will be over once the steps in flight are back."""
        num_tokens = self.num_tokens[slots]
        has_output = num_tokens + self.num_pending[slots] > self.prompt_length[slots]
        lacks_only_last_token = self.num_computed[slots] == num_tokens - 1
        return has_output & lacks_only_last_token

    def is_blocked(self, slots: Array | int) -> Array:
        """Return whether each request is deferred, with nothing for the target to prefill meanwhile."""
        has_tokens_to_prefill = self.num_computed[slots] < self.num_tokens[slots] - 1
        can_prefill = self.prefills_while_deferred[slots] & has_tokens_to_prefill
        return self.is_deferred[slots] & ~can_prefill

    def needed_length(self, slots: Array) -> Array:
        """Count the tokens that each request's blocks must hold for its next step, whatever the steps in flight add."""
        longest = self.num_tokens[slots] + self.num_pending[slots] + self.num_rule_tokens[slots]
        return np.minimum(longest, self.max_length[slots])

    def progress(self, slots: Array) -> Progress:
        """Describe these decoding requests for the speculation controller."""
        num_tokens = self.num_tokens[slots]
        draft_context = num_tokens - num_skipped_tokens(self._draft_window, num_tokens)
        return Progress(
            num_tokens=num_tokens,
            num_generated=num_tokens - self.prompt_length[slots],
            tokens_left=self.max_length[slots] - num_tokens,
            draft_context=draft_context,
            draft_lag=np.minimum(num_tokens - self.num_draft_computed[slots], draft_context),
            num_prefix_hits=self.num_prefix_hits[slots],
            draft_length=self.draft_length[slots],
            has_prediction=self.has_predicted_output[slots],
        )
