"""An evaluation from start to end."""

import contextlib
import json
from collections import Counter
from pathlib import Path

from rayspec.errors import ConfigError
from rayspec.files.access import require_lasting, require_replaceable
from rayspec.tools.evaluation import report
from rayspec.tools.evaluation.ds1000 import Problem, code_of
from rayspec.tools.evaluation.generation import Plan, generate
from rayspec.tools.evaluation.journal import FORMAT, FORMAT_VERSION, Journal
from rayspec.tools.evaluation.sandbox import Sandbox
from rayspec.tools.evaluation.scoring import Scorer
from rayspec.tools.figures import cpu_name


def evaluate(problems: list[Problem], wanted: int, sandbox: Sandbox, plan: Plan | None, folder: Path) -> None:
    """Generate answers, score them and write the report. Without a plan, only the reference solutions run."""
    require_lasting(folder)
    with contextlib.closing(Journal(folder)) as journal:
        summary = folder / "results.json"
        picture = folder / "plot.png"
        for path in summary, picture:
            require_replaceable(path, FORMAT)

        scorer = Scorer(sandbox, journal)
        problems, skipped = scorer.scorable(problems, wanted)
        skipped_by_library = Counter(problem.library for problem in skipped)
        failures = ", ".join(f"{count} of {name}" for name, count in skipped_by_library.most_common())
        print(f"{len(problems)} reference solutions pass. {len(skipped)} fail and are left out: {failures or 'none'}.")
        if not problems:
            raise ConfigError("No problem can be scored. Give --python an environment with the problems' libraries.")
        if plan is None:
            return

        scored = []
        for name, turns in generate(plan, problems, journal).items():
            codes = [code_of(answer.text) for turn in turns for answer in turn.answers]
            passes = scorer.passes(name, list(zip(problems, codes, strict=True)))
            scored.append(report.Scored(name, turns, passes))

        rows = [report.row_of(variant, scored[0], problems) for variant in scored]
        left_out = [problem.id for problem in skipped]
        facts = {"format": FORMAT, "version": FORMAT_VERSION, "cpu": cpu_name(), "left_out": left_out}
        summary.write_text(json.dumps(facts | {"results": rows}, indent=2) + "\n")
        report.print_tables(rows)
        report.plot(rows, picture)
