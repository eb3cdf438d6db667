"""The commands that write one file of each stored format. They run in a folder that `prepare_folder` has made."""

import shutil

from tests.release.checkpoints import adapter_for, checkpoint
from tests.release.recording import RECORDED

FIRST_OUTPUTS = RECORDED / "outputs"  # Commit 6a201e7 wrote these.
NEWER_OUTPUTS = RECORDED / "outputs-89c6180"

_FLOAT32 = ["--set", "target.activations=float32"]
_TARGET = ["--target", "target", *_FLOAT32]
_TRAINING = ["--max-tokens", 6, "--epochs", 1, "--draft-vocab", 64, "--temperature", 1]
COMMANDS = {
    "batch": ["batch", "requests.jsonl", "batch.jsonl", "--config", "settings.yaml", *_FLOAT32, "--max-tokens", 6],
    "train": ["train", "prompts.jsonl", *_TARGET, "--output", "head", *_TRAINING],
    "bench": [
        *("bench", "prompts.jsonl", *_TARGET, "--draft", "target", "--set", "speculation.policy=constant"),
        *("--limit", 1, "--max-tokens", 8, "--output", "bench.json", "--profile", "profile.json"),
        *("--trace", "trace.json"),
    ],
    "simulate": ["simulate", "traffic.csv", "--profile", "profile.json", "--output", "simulation.json"],
    "eval": [
        *("eval", "ds1000", "--data", "problems.jsonl", "--run-code", "--output", "evaluation", *_TARGET),
        *("--variant", "plain: speculation.length=0", "--max-tokens", 6),
    ],
    "newer batch": [
        "batch",
        "newer-requests.jsonl",
        "batch.jsonl",
        "--config",
        "newer-settings.yaml",
        "--max-tokens",
        6,
    ],
    "parquet": ["batch", "requests.parquet", "table.parquet", *_TARGET, "--max-tokens", 6],
    "dspark": ["train", "prompts.jsonl", *_TARGET, "--output", "dspark", "--fit", "dspark", *_TRAINING],
}


def prepare_folder(folder):
    """Put the input files, the target and an adapter in a folder."""
    shutil.copytree(RECORDED / "inputs", folder, dirs_exist_ok=True)
    target = checkpoint("narrow", folder / "target")
    adapter_for(target, folder / "adapter")


def key_paths(value, prefix=""):
    """Return the dotted path of every key in a JSON value. A list adds nothing to a path."""
    paths = set()
    if isinstance(value, dict):
        for key, child in value.items():
            paths.add(prefix + key)
            paths |= key_paths(child, f"{prefix}{key}.")
    elif isinstance(value, list):
        for child in value:
            paths |= key_paths(child, prefix)
    return paths
