"""An evaluation's results as tables, JSON and a plot."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rayspec.tools.estimates import half_width, wilson_interval
from rayspec.tools.evaluation.ds1000 import Problem
from rayspec.tools.evaluation.generation import Answer, Turn
from rayspec.tools.evaluation.journal import FORMAT
from rayspec.tools.figures import print_rows, save_plot

_COLUMNS = (
    ("variant", "variant", "{}"),
    ("kind", "kind", "{}"),
    ("pass@1", "all", "{}"),
    ("won, lost", "against_first", "{0[0]}, {0[1]}"),
    ("tokens a second", "throughput", "{:.1f}"),
    ("ratio", "ratio", "{:.2f}x"),
    ("±", "ratio_interval", "{:.2f}"),
    ("seconds", "seconds", "{:.0f}"),
    ("tokens", "tokens", "{}"),
    ("drafter wrote", "drafter_share", "{:.0%}"),
    ("cut", "cut", "{:.0%}"),
    ("same text", "same_text", "{:.0%}"),
)


@dataclass(slots=True, frozen=True)
class Scored:
    name: str
    turns: list[Turn]
    passes: list[bool]  # This says for each problem whether the answer passed.


def row_of(scored: Scored, first: Scored, problems: list[Problem]) -> dict[str, Any]:
    """Summarise one variant's results, and compare them with `first`, problem by problem and turn by turn."""
    answers = _answers_of(scored.turns)
    first_answers = _answers_of(first.turns)
    lossy = any(answer.drafter_tokens is not None for answer in answers)
    tokens = sum(answer.tokens for answer in answers)
    pairs = list(zip(scored.passes, first.passes, strict=True))
    libraries: dict[str, list[bool]] = {"all": scored.passes}
    for problem, passed in zip(problems, scored.passes, strict=True):
        libraries.setdefault(problem.library, []).append(passed)

    turn_pairs = zip(scored.turns, first.turns, strict=True)
    turn_ratios = [_throughput([ours]) / _throughput([theirs]) for ours, theirs in turn_pairs]
    same_texts = [ours.text == theirs.text for ours, theirs in zip(answers, first_answers, strict=True)]
    drafter_tokens = sum(answer.drafter_tokens or 0 for answer in answers)
    return {
        "variant": scored.name,
        "kind": "lossy" if lossy else "exact",
        "pass_at_1": {name: _rate(passes) for name, passes in libraries.items()},
        "against_first": [pairs.count((True, False)), pairs.count((False, True))],
        "throughput": _throughput(scored.turns),
        "ratio": _throughput(scored.turns) / _throughput(first.turns),
        "ratio_interval": half_width(turn_ratios),
        "seconds": sum(turn.seconds for turn in scored.turns),
        "tokens": tokens,
        "drafter_share": drafter_tokens / tokens if lossy else None,
        "cut": sum(answer.cut for answer in answers) / len(answers),
        "same_text": sum(same_texts) / len(answers),
        "answers": [
            {"problem": answer.problem, "text": answer.text, "passed": passed}
            for answer, passed in zip(answers, scored.passes, strict=True)
        ],
    }


def print_tables(rows: list[dict[str, Any]]) -> None:
    shown = [row | {name: _written(rate) for name, rate in row["pass_at_1"].items()} for row in rows]
    print_rows(_COLUMNS, shown)
    libraries = sorted(set(rows[0]["pass_at_1"]) - {"all"})
    print_rows([_COLUMNS[0], *((name, name, "{}") for name in libraries)], shown)
    print(f"Intervals are 95%. Ratios, won, lost and same text compare with {rows[0]['variant']}.")


def plot(rows: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogFormatter

    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes = figure.subplots()
    for row in rows:
        rate = row["pass_at_1"]["all"]
        share = rate["passed"] / rate["problems"]
        bars = [[100 * max(0, share - rate["low"])], [100 * max(0, rate["high"] - share)]]
        marker = "s" if row["kind"] == "lossy" else "o"
        label = f"{row['variant']} ({row['kind']})"
        axes.errorbar(row["throughput"], 100 * share, bars, marker=marker, linestyle="", capsize=3, label=label)
    axes.set(xscale="log", xlabel="tokens a second", ylabel="pass@1 in %, with 95% intervals", ylim=(-0.5, None))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 0.4)))
    axes.grid(alpha=0.3, which="both")
    figure.legend(loc="outside right upper")
    save_plot(figure, path, FORMAT)


def _answers_of(turns: list[Turn]) -> list[Answer]:
    return [answer for turn in turns for answer in turn.answers]


def _throughput(turns: list[Turn]) -> float:
    return sum(answer.tokens for answer in _answers_of(turns)) / sum(turn.seconds for turn in turns)


def _rate(passes: list[bool]) -> dict[str, float]:
    low, high = wilson_interval(sum(passes), len(passes))
    return {"passed": sum(passes), "problems": len(passes), "low": low, "high": high}


def _written(rate: dict[str, float]) -> str:
    share = rate["passed"] / rate["problems"]
    return f"{rate['passed']}/{rate['problems']}, {share:.1%} ({100 * rate['low']:.1f} to {100 * rate['high']:.1f})"
