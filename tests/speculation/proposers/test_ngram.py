"""Prompt lookup, against a search of every earlier position."""

from random import Random

from rayspec.speculation.proposers import ngram
from rayspec.speculation.proposers.ngram import NgramProposer
from rayspec.speculation.proposers.ngram_hashing import NGRAM_SIZES
from tests.support.lookups import Lookups


def continuations(tokens, length):
    """What follows each occurrence of the longest indexed n-gram that ends the tokens and occurred before."""
    for size in reversed(NGRAM_SIZES):
        if ends := [end for end in range(size, len(tokens)) if tokens[end - size : end] == tokens[-size:]]:
            return [(tokens[end:] * length)[:length] for end in ends]
    return [[]]


def test_it_drafts_what_followed_the_longest_match_as_requests_grow_and_are_replaced(monkeypatch):
    monkeypatch.setattr(ngram, "_MIN_BUCKETS", 1 << 22)  # A collision would cost a draft.
    random = Random(0)
    lookups = Lookups(NgramProposer(8, 1024))
    found = 0
    for _ in range(10):
        requests = {slot: [100 + slot, *random.choices(range(6), k=random.randint(1, 40))] for slot in (0, 3, 5)}
        for slot, tokens in requests.items():
            lookups.put(slot, tokens)
        for _ in range(20):
            for tokens, draft in zip(requests.values(), lookups.propose(list(requests), 5), strict=True):
                assert draft in continuations(tokens, 5)
                found += bool(draft)
            for slot, tokens in requests.items():
                tokens += (more := random.choices(range(6), k=random.randint(1, 3)))
                lookups.append(slot, more)
    assert 300 < found < 600


def test_a_longer_match_scores_higher_and_no_request_drafts_from_another():
    lookups = Lookups(NgramProposer(8, 1024))
    lookups.put(0, [*range(1, 20), *range(1, 12)])
    lookups.put(1, [7, 8, 9, 50, 7, 8])
    lookups.put(2, [60, 1, 2, 3, 4])
    assert lookups.propose([0, 1, 2], 2) == [[12, 13], [9, 50], []]
    assert lookups.drafts.scores[0, 0] > lookups.drafts.scores[1, 0]


def test_an_earlier_request_in_the_slot_does_not_change_a_draft():
    """A leftover entry for the last six tokens would point at a better match than the request's own entries do."""
    guess = [1, 2, 3, 4, 5, 6]
    tokens = [50, *guess[1:], 70, 51, 52, *guess[2:], 80, *guess]
    found = []
    for secret in guess, [9] * 6:
        lookups = Lookups(NgramProposer(8, 1024))
        lookups.put(0, [*secret, 7, 8])
        lookups.propose([0], 1)
        lookups.put(0, tokens)
        found.append(lookups.propose([0], 1))
    assert found[0] == found[1]


def test_a_request_still_finds_its_start_after_its_table_has_grown():
    lookups = Lookups(NgramProposer(8, 1024))
    lookups.put(0, range(100))
    lookups.put(1, [7, 8, 9, 50, 7, 8])
    for start in range(100, 9100, 1000):
        lookups.append(0, range(start, start + 1000))
        assert lookups.propose([0, 1], 2) == [[], [9, 50]]
    lookups.append(0, range(20))
    assert lookups.propose([0], 2) == [[20, 21]]
