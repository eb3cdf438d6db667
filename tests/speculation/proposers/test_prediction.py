"""Drafts from a predicted answer. A mistake cannot show in the output, so these look at the drafts and the rounds."""

import pytest

from rayspec import SamplingParams
from rayspec.speculation.proposers.prediction import PredictionProposer
from tests.support.lookups import Lookups
from tests.support.rig import Rig, answer

FILE = [*range(100, 140), 7, 8, 9, *range(140, 180), 7, 8, 9, *range(180, 220)]


def following(answer, prediction=FILE):
    """The draft after each token of an answer."""
    lookups = Lookups(PredictionProposer(8, 1024))
    drafts = []
    lookups.put(0, [1, 2, 3])
    lookups.put(5, [4], prediction=prediction)
    for token in answer:
        lookups.append(5, [token])
        other, draft = lookups.propose([0, 5], 3)
        drafts += [draft, *other]
    return drafts


def test_it_follows_an_answer_that_is_as_predicted_to_its_end():
    assert following(FILE) == [FILE[n : n + 3] for n in range(1, len(FILE) + 1)]


def test_it_finds_its_place_again_after_each_kind_of_edit():
    start = FILE[:50]
    assert following([*start, 1, 2])[-1] == []
    assert following([*start, 1, 2, FILE[50]])[-1] == FILE[51:54]
    assert following([*start, *FILE[70:72]])[-1] == FILE[72:75]
    assert following([1, 2, *FILE[:2]])[-1] == FILE[2:5]


def test_one_different_token_is_taken_for_a_replacement_of_all_its_kind_until_the_answer_shows_otherwise():
    file = [token for n in range(100, 160, 10) for token in (*range(n, n + 10), 7)]
    renamed = [5 if token == 7 and n < 30 else token for n, token in enumerate(file)]
    drafts = following(renamed, file)
    assert drafts[10] == [110, 111, 112]
    assert [drafts[n][0] for n in range(9, 60, 11)] == [7, 5, 5, 7, 7]


def test_replacements_that_one_draft_passes_over_are_all_learnt():
    lookups = Lookups(PredictionProposer(8, 1024))
    lookups.put(0, [1], [20, 21, 5, 22, 6, 23, 24], prediction=[20, 21, 7, 22, 8, 23, 24, 8, 25, 7])
    assert lookups.propose([0], 9) == [[6, 25, 5]]


def test_among_equal_matches_it_takes_the_next_one():
    assert following([*FILE[:20], 1, 7, 8, 9])[-1] == [140, 141, 142]
    assert following([*FILE[:60], 1, 7, 8, 9])[-1] == [180, 181, 182]


def test_a_slots_next_request_has_its_own_prediction():
    lookups = Lookups(PredictionProposer(8, 1024))
    for prediction in [5, 6, 7, 8], [5, 9], []:
        lookups.put(0, [1], [5], prediction=prediction)
        assert lookups.propose([0], 9) == [prediction[1:]]


@pytest.mark.parametrize("policy", ["auto", "constant"])
@pytest.mark.parametrize("drafter", [None, "junk"])
def test_a_prediction_saves_rounds_under_any_drafter_and_changes_no_answer(models, drafter, policy):
    def run(**extra):
        rig = Rig(models.target, drafter and getattr(models, drafter), 8, speculation={"policy": policy})
        letters = [rig.encoder.encode_text(each, False)[0] for each in "ABCDEFGHIJKLMNOPQRSTUVWXYZ"]
        return rig.generate("a", SamplingParams(seed=1, max_tokens=150, allowed_token_ids=letters, **extra))[0]

    plain = run()
    edited = run(prediction=f"{plain.text[:60]} and {plain.text[70:]}")
    wrong = run(prediction=plain.text[::-1])
    assert answer(edited) == answer(wrong) == answer(plain)
    assert edited.stats.tokens_per_round > 3 > 1.5 > plain.stats.tokens_per_round
