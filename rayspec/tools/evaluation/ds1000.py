"""DS-1000 (Lai et al., arXiv 2211.11501): its problems, how they are asked and how an answer is checked."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from random import Random

from rayspec.errors import ConfigError
from rayspec.frontend.prompts import Prompt
from rayspec.tools.workload import interleave, records_in

STOPS = ("</code>", "# SOLUTION END")
_INSTRUCTION = (
    "Answer with short code only. Keep to the format and the indentation of the code that is given, "
    "and put yours between <code> and </code>."
)


@dataclass(slots=True, frozen=True)
class Problem:
    id: int
    library: str
    text: str
    reference: str
    tests: str

    def prompt(self, chat: bool) -> Prompt:
        if not chat:
            return self.text
        return [{"role": "system", "content": _INSTRUCTION}, {"role": "user", "content": self.text}]

    def program(self, code: str) -> str:
        """Build the test program for a solution. It raises unless the solution is right."""
        lines = [self.tests, f"test_execution({code!r})"]
        if "test_string(" in self.tests:
            lines.append(f"test_string({code!r})")
        return "\n".join(lines)


def code_of(answer: str) -> str:
    """Extract the code from an answer. Leading whitespace stays, since some answers are the body of a function."""
    code = answer.partition("</code>")[0].replace("```python", "").partition("```")[0]
    return code.partition("\nEND SOLUTION")[0].replace("<code>", "")


def read_problems(path: Path) -> list[Problem]:
    problems: dict[int, Problem] = {}
    for place, record in records_in(path):
        metadata = record.value.get("metadata")
        if not isinstance(metadata, dict):
            metadata = {}
        number = metadata.get("problem_id")
        library = metadata.get("library")
        text = record.value.get("prompt")
        reference = record.value.get("reference_code")
        tests = record.value.get("code_context")

        has_texts = all(isinstance(value, str) for value in (library, text, reference, tests))
        if not isinstance(number, int) or not has_texts:
            fields = "prompt, reference_code, code_context, and metadata with problem_id and library"
            raise ConfigError(f"{place}: {record.error or f'not a DS-1000 problem. Give {fields}'}.")
        if number in problems:
            raise ConfigError(f"{place}: problem {number} appears twice. Keep one.")
        problems[number] = Problem(number, str(library), str(text), str(reference), str(tests))
    if not problems:
        raise ConfigError(f"{path} has no problems. Give DS-1000's ds1000.jsonl.")
    return list(problems.values())


def shuffled(problems: list[Problem], seed: int) -> list[Problem]:
    """Shuffle the problems, taking from each library in turn, so that any prefix is a sample that covers them all."""
    libraries: defaultdict[str, list[Problem]] = defaultdict(list)
    for problem in Random(seed).sample(sorted(problems, key=lambda problem: problem.id), len(problems)):
        libraries[problem.library].append(problem)
    return interleave(libraries[name] for name in sorted(libraries))
