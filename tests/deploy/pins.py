"""What constraints.txt pins, and what PyPI's wheel of torch requires."""

from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]


def read_requirements(path):
    lines = (line.partition("#")[0].strip() for line in path.read_text().splitlines())
    return [Requirement(line) for line in lines if line]


def versions(requirements):
    """The exact versions among them, by package."""
    return {
        canonicalize_name(each.name): clause.version
        for each in requirements
        for clause in each.specifier
        if clause.operator == "=="
    }


PINS = versions(read_requirements(ROOT / "constraints.txt"))
PYPI_TORCH = read_requirements(ROOT / "tests/deploy/pypi-torch.txt")
