"""Suffix decoding, against a search of every earlier answer."""

from random import Random

import numpy as np
import pytest

from rayspec import ConfigError, ModelActors, SamplingParams
from rayspec.config.settings import build_config
from rayspec.speculation.proposers import suffix, suffix_history
from rayspec.speculation.proposers.ngram_hashing import NGRAM_SIZES
from rayspec.tools.variants import parse_variants
from tests.support.lookups import Lookups
from tests.support.rig import Rig, answer


def history(bits=16):
    return Lookups(suffix.SuffixProposer(8, 1024, 1 << bits))


def drafted(lookups, tokens, salt="", length=5):
    lookups.put(0, tokens, salt=salt)
    return lookups.propose([0], length)[0]


def continuations(finished, tokens, sizes):
    """What follows, in the answers, the longest of these n-grams that ends the tokens."""
    for size in sorted(sizes, reverse=True):
        found = [
            (prompt + output)[end : end + 5]
            for prompt, output in finished
            for end in range(max(size, len(prompt)), len(prompt + output))
            if (prompt + output)[end - size : end] == tokens[-size:]
        ]
        if found:
            return found
    return [[]]


def test_it_drafts_what_followed_the_longest_match_in_the_answers_with_the_same_salt():
    random = Random(0)
    lookups = history()
    finished = {"": [], "a": [], "b": []}
    found = 0

    def text(most):
        return random.choices(range(12), k=random.randint(1, most))

    for _ in range(40):
        finished[salt := random.choice(["", "a"])].append((text(30), text(40)))
        lookups.finish(*finished[salt][-1], salt)
        whole = finished[salt][-1][0] + finished[salt][-1][1]
        asked = [(whole[: random.randint(1, len(whole))], salt), *((text(30), each) for each in finished)]
        for slot, (tokens, salt) in enumerate(asked):
            lookups.put(slot, tokens, salt=salt)
        for (tokens, salt), draft in zip(asked, lookups.propose([0, 1, 2, 3], 5), strict=True):
            assert draft in continuations(finished[salt], tokens, NGRAM_SIZES)
            found += bool(draft)
    assert 60 < found < 120


def test_the_continuation_that_most_answers_share_beats_the_latest():
    lookups = history()
    for ending in [5, 6, 7], [5, 6, 8], [9, 9, 9, 9, 9]:
        lookups.finish([1, 2], [3, 4, *ending])
    assert drafted(lookups, [3, 4]) == [5, 6, 8]


def test_salts_stay_apart_even_if_all_their_hashes_collide(monkeypatch):
    monkeypatch.setattr(
        suffix_history, "ngram_hashes", lambda windows, _: np.zeros((len(windows), len(NGRAM_SIZES)), np.int64)
    )
    lookups = history()
    lookups.finish([1, 2], [3], salt="a")
    assert [drafted(lookups, [1, 2], salt) for salt in ("a", "b", "", "a")] == [[3], [], [], [3]]


def test_the_oldest_answers_make_way_and_nothing_is_drafted_from_what_replaced_them():
    lookups = history(bits=10)
    answers = [[*range(start, start + 90)] for start in range(100, 4100, 100)]
    for each in answers:
        lookups.finish([1, 2], each)
    kept = [drafted(lookups, each[:40]) for each in answers]
    assert kept == [[]] * 29 + [each[40:45] for each in answers[29:]]
    lookups.finish([1, 2], [*range(5000, 9000)])  # one answer may take half of the history
    assert drafted(lookups, [*range(5000, 5507)]) == [5507, 5508, 5509]


def test_a_repeated_request_is_drafted_from_its_first_answer_which_stays_the_same(models):
    lookups = build_config({"draft": "suffix"}).resolved_speculation().lookups
    rig = Rig(models.target, speculation={"lookups": lookups})
    params = SamplingParams(seed=1, max_tokens=60, ignore_eos=True)
    first, again, other = (
        rig.generate(["the cat sat"], params.model_copy(update={"cache_salt": salt}))[0] for salt in ("a", "a", "b")
    )
    assert (
        answer(first)
        == answer(again)
        == answer(other)
        == answer(Rig(models.target).generate(["the cat sat"], params)[0])
    )
    assert again.stats.accepted_tokens > 40 and other.stats.accepted_tokens == first.stats.accepted_tokens < 10


def test_the_actor_api_refuses_it(models):
    with pytest.raises(ConfigError, match="Use Engine"):
        ModelActors(models.target, "suffix")


@pytest.mark.parametrize(
    ("settings", "lookups"),
    [
        ({"draft": "some/model"}, {"ngram", "suffix"}),
        ({"draft": "ngram"}, {"ngram", "suffix"}),
        ({"draft": "none"}, set()),
        ({"speculation.suffix": False}, {"ngram"}),
        ({"speculation.lookup": False}, set()),
        ({"draft": "ngram", "speculation.policy": "constant"}, {"ngram"}),
        ({"speculation.policy": "constant", "speculation.suffix": True}, {"suffix"}),
    ],
)
def test_auto_adds_the_history_to_any_drafter(settings, lookups):
    assert set(build_config(settings).resolved_speculation().lookups) == lookups


def test_variants_that_share_a_salt_do_not_draft_from_each_others_answers():
    (variant,) = parse_variants(["default"], {})
    assert ["suffix" in variant.tuning(shared).resolved_speculation().lookups for shared in (False, True)] == [
        True,
        False,
    ]


def test_samples_of_one_prompt_draft_from_each_other_while_they_run():
    for has_siblings, expected in (True, [[106, 107, 108], [137, 138, 139]]), (False, [[], []]):
        lookups = history()
        found = []
        for generated, ending in (20, [103, 104, 105]), (40, [134, 135, 136]):
            lookups.put(0, [1, 2], range(100, 100 + generated))
            lookups.put(1, [1, 2], [7, *ending])
            lookups.batch.has_siblings[:2] = has_siblings
            found.append(lookups.propose([0, 1], 3)[1])
        assert found == expected


def test_no_amount_of_one_owners_text_changes_anothers_drafts():
    random = Random(0)
    answers = [random.choices(range(40), k=100) for _ in range(8)]
    found = []
    for others_answers in 0, 30:
        lookups = history(bits=10)
        for each in answers:
            lookups.finish([1, 2], each, salt="mine")
            for _ in range(others_answers):
                lookups.finish([1, 2], random.choices(range(40), k=100), salt="other")
        found.append([drafted(lookups, each[:end], "mine") for each in answers for end in range(2, 100, 3)])
    assert found[0] == found[1]
    assert all(found[0][5:30])


def test_a_history_keeps_its_answers_as_it_grows():
    lookups = history()
    answers = [[*range(start, start + 90)] for start in range(100, 20_100, 100)]
    for each in answers:
        lookups.finish([1, 2], each)
    assert [drafted(lookups, each[:40]) for each in answers] == [each[40:45] for each in answers]


def test_among_many_owners_the_least_recent_histories_make_way():
    lookups = history(bits=19)
    for owner in range(1100):
        lookups.finish([1, 2], [3 + owner], salt=str(owner))
        lookups.finish([1, 2], [7], salt="regular")
    assert lookups.proposer.histories.num_bytes <= 64 << 20
    assert [drafted(lookups, [1, 2], salt) for salt in ("0", "500", "1099", "regular")] == [[], [503], [1102], [7]]


def test_only_what_a_later_request_can_use_stays_in_the_history():
    lookups = history()
    for call in range(20):
        lookups.finish([1, 2], [3, 4], salt=f"call {call}", temporary=True)
        assert drafted(lookups, [1, 2], f"call {call}") == [3, 4]  # A choice that starts only now.
    lookups.put(0, [9], salt=None)
    lookups.finish([1, 2], [3, 4], salt=None)
    assert len(lookups.proposer.histories) == 0
