"""Records what a release gives: `python -m tests.release.record`, with that release's `rayspec` first on the path.

What is recorded is never written again. To pin what a later release adds, add a pin or a file.
"""

import json
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from unittest import mock

import rayspec
from rayspec.cluster.session import Cluster
from rayspec.tools.training import loop
from tests.release.checkpoints import TINY_MODELS, save_random_checkpoint
from tests.release.pins import ENGINE_PINS, RIG_PINS, run_engine, run_rig
from tests.release.recording import CONFIGS, FINGERPRINTS, SERVED, SURFACES, extend_table, pinned_lines, read_table
from tests.release.served import served_surface
from tests.release.stored import COMMANDS, NEWER_OUTPUTS, prepare_folder
from tests.release.surface import surface
from tests.support.commands import invoke, run


def record_configs(scratch):
    CONFIGS.touch()
    for name in TINY_MODELS:
        if name not in read_table(CONFIGS):
            folder = Path(save_random_checkpoint(name, scratch / "configs" / name))
            extend_table(CONFIGS, {name: json.loads((folder / "config.json").read_text())})


def record_rig_answers(scratch):
    for pin in RIG_PINS:
        if not pin.path.exists():
            extend_table(pin.path, run_rig(pin, scratch / pin.name, drafts_for_itself=False))


def record_engine_answers(scratch):
    FINGERPRINTS.touch()
    for pin in ENGINE_PINS:
        if pin.name in read_table(FINGERPRINTS):
            continue
        answers, fingerprint = run_engine(pin, scratch / pin.name, "none")
        if not pin.path.exists():
            extend_table(pin.path, answers)
        assert answers == read_table(pin.path), f"{pin.name} has other answers than those recorded."
        extend_table(FINGERPRINTS, {pin.name: fingerprint})


def record_files(scratch):
    if NEWER_OUTPUTS.exists():
        return
    folder = scratch / "files"
    prepare_folder(folder)
    inputs = [each.name for each in folder.iterdir()]
    with chdir(folder):
        _leave_unfinished_files()
        for name in "newer batch", "parquet", "dspark", "bench", "simulate", "eval":
            assert invoke(*COMMANDS[name]).exit_code == 0, name

    run("-m", "rayspec.gpucheck", program=[sys.executable], cwd=folder, seconds=1800, check=True)
    (report,) = folder.glob("rayspec-gpucheck-*.txt")
    report.rename(folder / "gpucheck.txt")
    profile = folder / "profile.json"
    profile.write_text(profile.read_text().replace(f"{folder}/", ""))
    shutil.copytree(folder, NEWER_OUTPUTS, ignore=shutil.ignore_patterns("*.lock", "*.png", *inputs))


def _leave_unfinished_files():
    """Cut off a Parquet batch and a training run, and keep in `unfinished` the files from which they resume."""
    kept = Path("unfinished")
    kept.mkdir()
    with mock.patch("rayspec.batch.table.TableOutput.finish"):
        invoke(*COMMANDS["parquet"])
    shutil.copy("table.parquet.unfinished.jsonl", kept)

    saving_each_step = mock.patch("rayspec.tools.training.loop._SAVE_SECONDS", -1)
    interrupting = mock.patch("rayspec.tools.training.loop._backward", side_effect=_interrupt_second_step())
    with saving_each_step, interrupting:
        invoke(*COMMANDS["dspark"])
    shutil.copy("dspark/checkpoint.pt", kept)


def _interrupt_second_step():
    backward = mock.Mock(wraps=loop._backward)

    def step(*arguments):
        if backward.called:
            raise KeyboardInterrupt
        return backward(*arguments)

    return step


def record_surfaces(scratch):
    if not SURFACES[-1].exists():
        earlier = pinned_lines(*SURFACES[:-1])
        _write_lines(SURFACES[-1], surface() - earlier)
    if not SERVED.exists():
        _write_lines(SERVED, served_surface(scratch / "served"))


def _write_lines(path, lines):
    path.write_text("".join(line + "\n" for line in sorted(lines)))


def main():
    print(f"Recording {rayspec.__file__}")
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        record_configs(scratch)
        record_rig_answers(scratch)
        record_surfaces(scratch)
        cluster = Cluster.acquire()
        try:
            record_engine_answers(scratch)
            record_files(scratch)
        finally:
            cluster.release()


if __name__ == "__main__":
    main()
