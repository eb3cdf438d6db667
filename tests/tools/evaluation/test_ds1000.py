import json
import sys
from pathlib import Path

import pytest
from scipy import stats

from rayspec import ConfigError
from rayspec.tools.estimates import wilson_interval
from rayspec.tools.evaluation.ds1000 import code_of, read_problems, shuffled
from rayspec.tools.evaluation.journal import Journal
from rayspec.tools.evaluation.sandbox import Sandbox
from rayspec.tools.evaluation.scoring import Scorer
from tests.support.commands import invoke, run

RUNS = "def test_execution(code):\n    scope = {}\n    exec(code, scope)\n    assert scope['result'] == 3\n"
NO_LOOP = "def test_string(code):\n    assert 'for' not in code\n"
ANYTHING = "def test_execution(code):\n    pass\n"


@pytest.fixture
def data(tmp_path):
    cases = [
        ("A", "result = 3", RUNS + NO_LOOP),
        ("A", "result = 4", RUNS),
        ("A", "", ANYTHING),
        ("B", "result = 3", RUNS),
    ]
    lines = [
        {
            "prompt": f"the {n}",
            "reference_code": code,
            "code_context": tests,
            "metadata": {"problem_id": n, "library": name},
        }
        for n, (name, code, tests) in enumerate(cases)
    ]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return tmp_path / "data.jsonl"


@pytest.mark.parametrize(
    "answer",
    ["    x = 1\n</code>junk", "```python    x = 1\n```\nThat is all.", "<code>    x = 1\n\nEND SOLUTION\ny"],
)
def test_an_answer_is_cleaned_and_keeps_its_indentation(answer):
    assert code_of(answer) == "    x = 1\n"


def test_answers_are_run_against_both_checks(data, tmp_path):
    problems = read_problems(data)
    scorer = Scorer(Sandbox(Path(sys.executable), 20, 1 << 28), Journal(tmp_path))
    codes = ["result = 1 + 2", "", "result = 2", "for result in range(4): pass"]
    assert scorer.passes("", [(problems[0], code) for code in codes]) == [True, False, False, False]
    assert scorer.scorable(problems, 2) == ([problems[0], problems[2]], [problems[1]])
    assert [each.library for each in shuffled(problems, 1)] == ["A", "B", "A", "A"]


def test_a_journal_survives_a_torn_line_and_spares_other_files(tmp_path):
    (journal := Journal(tmp_path)).put("a", result=1)
    with pytest.raises(ConfigError, match="Another run"):
        Journal(tmp_path)
    journal.close()
    path = tmp_path / "journal.jsonl"
    path.write_text(path.read_text() + '{"key": "b')
    (journal := Journal(tmp_path)).put("b", result=2)
    journal.close()
    journal = Journal(tmp_path)
    assert (journal.get("a"), journal.get("b")) == (1, 2)
    journal.close()
    path.write_text("my notes")
    with pytest.raises(ConfigError, match="no journal"):
        Journal(tmp_path)
    assert path.read_text() == "my notes"


def test_adapters_are_refused(data, tmp_path):
    with pytest.raises(ConfigError, match="Remove the lora settings"):
        invoke("eval", "ds1000", "--data", data, "--output", tmp_path / "out", "--run-code", "--set", "lora.sql=folder")


@pytest.mark.parametrize("successes", [0, 7, 120])
def test_intervals_are_wilsons(successes):
    expected = stats.binomtest(successes, 120).proportion_ci(method="wilson")
    assert wilson_interval(successes, 120) == pytest.approx(tuple(expected), abs=1e-4)


@pytest.mark.slow
def test_the_command_needs_leave_then_reports_and_resumes(models, data, tmp_path):
    command = ["eval", "ds1000", "--data", data, "--output", tmp_path / "out", "--max-tokens", 20, "--share-prompts"]
    command += ["--target", models.target, "--draft", models.good, "--set", "reward.longest_step=4"]
    assert "--run-code" in run(*command).stderr and not (tmp_path / "out").exists()
    first = invoke(*command, "--run-code")
    assert "3 reference solutions pass. 1 fail" in first.stdout and "RSD 0.5" in first.stdout, first.stderr
    rows = {row["variant"]: row for row in json.loads((tmp_path / "out/results.json").read_text())["results"]}
    assert [row["kind"] for row in rows.values()] == ["exact"] * 2 + ["lossy"] * 4
    assert rows["speculative"]["same_text"] == 1 == rows["drafter"]["drafter_share"] > rows["drafter"]["same_text"]
    assert {name: rate["passed"] for name, rate in rows["plain"]["pass_at_1"].items()} == {"all": 1, "A": 1, "B": 0}
    assert (tmp_path / "out/plot.png").stat().st_size > 5000
    again = invoke(*command, "--run-code")
    assert again.stdout == first.stdout  # The times are the same too, so no turn was taken again.
