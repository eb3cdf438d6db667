"""The recorded files. A table is a JSON Lines file with a `[name, value]` pair on each line."""

import json
from pathlib import Path

RECORDED = Path(__file__).parent / "recorded"
CONFIGS = RECORDED / "configs.jsonl"
FINGERPRINTS = RECORDED / "fingerprints.jsonl"
SURFACES = [RECORDED / "surface.txt", RECORDED / "surface-89c6180.txt"]  # Each has what the earlier ones lack.
SERVED = RECORDED / "served-89c6180.txt"


def read_table(path):
    return dict(json.loads(line) for line in path.read_text().splitlines())


def extend_table(path, values):
    with path.open("a") as file:
        for name, value in values.items():
            file.write(json.dumps([name, value]) + "\n")


def pinned_lines(*paths):
    return {line for path in paths for line in path.read_text().splitlines()}
