"""Suffix decoding (arXiv 2411.04975): drafts what followed the request's latest tokens in earlier answers."""

import hashlib

import numpy as np

from rayspec.protocol import Array, Drafts, PersistentBatch, first_true
from rayspec.speculation.proposers.ngram import LOOK_BACK, SIZES, match_scores, ngram_hashes
from rayspec.speculation.proposers.proposer import DraftRequest, Proposal, Proposer

_HISTORY_BITS = 19  # half a million tokens, which with their index take 22 MB
_MAX_ANSWER = 1 << 14  # tokens kept of one answer, so that storing it does not hold up a step
_SHARED_STRETCH = 16  # tokens that one of a prompt's samples gathers before it shows them to the others
_VOTERS = 4  # the latest occurrences that are kept of each n-gram
_END = -1  # follows each answer, and so ends every match and every draft
_SIZES = np.array(SIZES)
_PAIRS = np.array(np.triu_indices(_VOTERS, 1))  # [2, pairs] of voters
_IN_PAIR = (_PAIRS[..., None] == np.arange(_VOTERS)).sum(axis=0)  # [pairs, voters]


class SuffixProposer(Proposer):
    """Keeps the latest answers in a ring buffer, and a hash table of where their n-grams end.

    An answer is drafted only for requests with its own `cache_salt`, since speed and acceptance counts would reveal
    its text to others. What the table finds is checked against the buffer, so stale entries need no removal.

    An answer is stored when it ends. One of several samples of a prompt is also stored piece by piece as it grows.
    """

    def __init__(self, num_slots: int, num_tokens: int, history_bits: int = _HISTORY_BITS) -> None:
        self._history = np.full(1 << history_bits, _END, np.int32)
        self._owners = np.zeros(1 << history_bits, np.uint64)  # the hashed salt of each token
        self._bits = history_bits + 1
        self._ends = np.zeros((1 << self._bits, _VOTERS), np.int32)  # latest first
        self._head = 0  # where the next answer is written
        self._slot_owners = np.zeros(num_slots, np.uint64)  # 0 until the slot's salt has been hashed
        self._num_shared = np.zeros(num_slots, np.int64)  # by slot: the tokens of a running answer that are stored

    def propose(self, request: DraftRequest) -> Proposal:
        self._share_with_siblings(request.batch, request.slots[request.batch.has_siblings[request.slots]])
        ends, matched = self._matches(request.batch, request.slots)
        rows = np.flatnonzero(matched.any(axis=1))
        if not (len(rows) and (width := request.max_tokens[rows].max())):
            return Proposal(Drafts.empty(len(ends)))
        ends, matched = ends[rows], matched[rows]
        following = self._read(ends[..., None] + np.arange(width))  # [rows, voters, width]
        usable = _run_lengths(following == _END) * (matched > 0)

        # Each occurrence gets a vote for every token on which another agrees with it. The latest wins a tie.
        agreed = _run_lengths(following[:, _PAIRS[0]] != following[:, _PAIRS[1]])
        votes = np.minimum(agreed, usable[:, _PAIRS].min(axis=1)) @ _IN_PAIR
        best = np.arange(len(rows)), (votes + (matched > 0)).argmax(axis=1)

        counts = np.minimum(usable[best], request.max_tokens[rows])
        drafts = Drafts.empty(len(request.slots), counts.max())
        drafts.tokens[rows], drafts.counts[rows] = following[best][:, : drafts.width].clip(0), counts
        drafts.scores[rows] = match_scores(matched[best], drafts.width)
        return Proposal(drafts)

    def rewind(self, slots: Array, lengths: Array) -> None:
        self._slot_owners[slots[lengths == 0]] = self._num_shared[slots[lengths == 0]] = 0

    def release(self, batch: PersistentBatch, slots: list[int]) -> None:
        """Store each request's answer after the end of its prompt, so that the answer's start can be matched too."""
        for slot, owner in zip(slots, self._owners_of(batch, np.array(slots)), strict=True):
            self._store(batch, slot, batch.prompt_length[slot], owner)

    def _share_with_siblings(self, batch: PersistentBatch, slots: Array) -> None:
        """Store these samples' new tokens. Their siblings run at the same time, so cannot wait for them to end."""
        generated = batch.num_tokens[slots] - batch.prompt_length[slots]
        due = slots[generated >= self._num_shared[slots] + _SHARED_STRETCH]
        for slot, owner in zip(due.tolist(), self._owners_of(batch, due), strict=True):
            self._store(batch, slot, batch.prompt_length[slot] + self._num_shared[slot], owner)
        self._num_shared[due] = batch.num_tokens[due] - batch.prompt_length[due]

    def _store(self, batch: PersistentBatch, slot: int, first: int, owner: int) -> None:
        """Store a request's tokens from `first` on, after the few before them."""
        if (length := batch.num_tokens[slot]) > first:
            start = max(first - len(LOOK_BACK), 0)
            end = min(length, start + min(_MAX_ANSWER, len(self._history) // 2))
            self._append(batch.tokens.data[slot, start:end], first - start, owner)

    def _matches(self, batch: PersistentBatch, slots: Array) -> tuple[Array, Array]:
        """Find the longest known n-gram that ends each request.

        Returns [requests, voters] twice: where its occurrences end, and how many tokens each matches, or 0.
        """
        lengths, owners = batch.num_tokens[slots], self._owners_of(batch, slots)
        latest = batch.tokens.data[slots[:, None], np.maximum(lengths[:, None] - LOOK_BACK, 0)]
        ends = self._ends[ngram_hashes(latest, owners, self._bits)]  # [requests, sizes, voters]
        # Most entries are empty or stale, and one token shows that.
        likely = (self._read(ends - _SIZES[:, None]) == latest[:, _SIZES - 1, None]).nonzero()
        rows, found = likely[0], ends[likely]
        runs = np.minimum(first_true(self._read(found[:, None] - LOOK_BACK) != latest[rows]), lengths[rows])
        valid = (runs >= _SIZES[likely[1]]) & (self._owners[found] == owners[rows]) & (self._history[found] != _END)
        matched = np.zeros(ends.shape, np.int64)
        matched[likely] = runs * valid
        longest = np.arange(len(slots)), (matched.any(axis=2) * _SIZES).argmax(axis=1)
        return ends[longest], matched[longest]

    def _append(self, tokens: Array, first: int, owner: int) -> None:
        """Write tokens over the oldest ones, and index the n-grams that those from `first` on follow."""
        positions = (self._head + np.arange(len(tokens) + 1)) % len(self._history)
        self._history[positions], self._owners[positions] = np.append(tokens, _END), owner
        self._head, ends = positions[-1] + 1, positions[first:-1]
        hashes = ngram_hashes(self._read(ends[:, None] - LOOK_BACK), self._owners[ends], self._bits)
        self._ends[hashes, 1:] = self._ends[hashes, :-1]
        self._ends[hashes, 0] = ends[:, None]

    def _owners_of(self, batch: PersistentBatch, slots: Array) -> Array:
        """A hash of each request's `cache_key`, which is never 0."""
        for slot in slots[self._slot_owners[slots] == 0].tolist():
            digest = hashlib.blake2b(batch.rows[slot].cache_key.encode(), digest_size=8).digest()
            self._slot_owners[slot] = int.from_bytes(digest) | 1
        return self._slot_owners[slots]

    def _read(self, positions: Array) -> Array:
        return self._history.take(positions & (len(self._history) - 1))


def _run_lengths(stops: Array) -> Array:
    """How many values come before the first true one, along the last axis."""
    return first_true(stops.reshape(-1, stops.shape[-1])).reshape(stops.shape[:-1])
