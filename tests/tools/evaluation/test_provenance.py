"""An evaluation reuses only the answers that its engine would give."""

import contextlib
from types import SimpleNamespace

import pytest

from rayspec import ConfigError, SamplingParams
from rayspec.frontend.outputs import Output
from rayspec.tools.evaluation import generation
from rayspec.tools.evaluation.ds1000 import Problem
from rayspec.tools.evaluation.journal import Journal
from rayspec.tools.variants import engine_variants
from tests.support.resuming import TOPOLOGY

SHORT = "short: speculation.length=1"
LONG = "long: speculation.length=2"


@pytest.fixture
def evaluate(tmp_path, monkeypatch):
    """Evaluate on an engine whose every answer is the name of its weights. Return the texts and how many are new."""

    def evaluate(weights, variants, problem_count=1):
        asked = []

        async def aanswers(requests):
            asked.extend(requests)
            return [Output(weights, [], "stop", 0, None, [])]

        connection = SimpleNamespace(
            encoder=SimpleNamespace(request_for=lambda prompt, *_, **__: prompt),
            handle=SimpleNamespace(fingerprint=f"fp_{weights}", topology=TOPOLOGY),
            aanswers=aanswers,
            ask=lambda *_: None,
        )
        monkeypatch.setattr(generation.Connection, "to_new_engine", lambda *_: connection)
        plan = generation.Plan(engine_variants(variants, {}), SamplingParams(), False, 1, False, None)
        problems = [Problem(number, "Numpy", "Add.", "", "") for number in range(problem_count)]
        with contextlib.closing(Journal(tmp_path)) as journal:
            turns = generation.generate(plan, problems, journal)
        texts = {answer.text for own in turns.values() for turn in own for answer in turn.answers}
        return texts, len(asked)

    return evaluate


def remove_fingerprints(folder):
    path = folder / "journal.jsonl"
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(line for line in lines if '"fp_' not in line))


@pytest.mark.parametrize("problem_count", [5, 10], ids=["finished", "unfinished"])
def test_other_weights_are_refused_and_the_first_can_go_on(evaluate, problem_count):
    evaluate("old", [SHORT], 5)
    with pytest.raises(ConfigError, match="other weights"):
        evaluate("new", [SHORT], problem_count)
    assert evaluate("old", [SHORT], problem_count) == ({"old"}, problem_count - 5)


@pytest.mark.parametrize("variants", [[LONG], [LONG, SHORT]], ids=["dropped", "reordered"])
def test_another_first_variant_reuses_answers_only_under_their_fingerprint(evaluate, variants):
    evaluate("old", [SHORT, LONG])
    assert evaluate("new", variants) == ({"new"}, len(variants))
    assert evaluate("old", [SHORT, LONG]) == ({"old"}, 0)


def test_answers_without_a_fingerprint_are_reused_if_one_turn_comes_out_the_same(evaluate, tmp_path):
    evaluate("old", [SHORT], 15)
    remove_fingerprints(tmp_path)
    assert evaluate("old", [SHORT], 15) == ({"old"}, 5)
    assert evaluate("old", [SHORT], 15) == ({"old"}, 0)


def test_answers_without_a_fingerprint_are_replaced_if_one_turn_differs(evaluate, tmp_path):
    evaluate("old", [SHORT], 15)
    remove_fingerprints(tmp_path)
    texts, _ = evaluate("new", [SHORT], 15)
    assert texts == {"new"}
