"""Records what a release gives: `python -m tests.release.record`, with that release's `rayspec` first on the path.

A file that exists is never written again. To pin what a later release adds, add a model, a request or a file.
"""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

from rayspec import Engine
from rayspec.actors.cluster import Cluster
from tests.release.answers import answers_of
from tests.release.checkpoints import MODELS, RECORDED, checkpoint, narrow_target
from tests.release.stored import COMMANDS
from tests.release.surface import surface
from tests.support.commands import run


def record_answers(scratch):
    cluster = Cluster.acquire()
    for name, ranks in ((name, ranks) for name in MODELS for ranks in (1, 2)):
        if (path := RECORDED / "answers" / f"{name}-tp{ranks}.jsonl").exists():
            continue
        target = {"model": checkpoint(name, scratch / path.stem), "tensor_parallel": ranks}
        with Engine(target, "none", progress=False) as engine:
            answers = answers_of(engine.generate)
        path.write_text("".join(json.dumps([request, answer]) + "\n" for request, answer in answers.items()))
    cluster.release()


def record_files(scratch):
    if (RECORDED / "outputs").exists():
        return
    folder = shutil.copytree(RECORDED / "inputs", scratch / "files")
    narrow_target(folder / "target")
    for command in COMMANDS.values():
        result = run(*command, cwd=folder)
        assert result.returncode == 0, result.stderr
    profile = folder / "profile.json"
    profile.write_text(profile.read_text().replace(f"{folder}/", ""))
    inputs = [each.name for each in (RECORDED / "inputs").iterdir()]
    shutil.copytree(folder, RECORDED / "outputs", ignore=shutil.ignore_patterns("target", "*.lock", "*.png", *inputs))


if __name__ == "__main__":
    with contextlib.suppress(FileExistsError), (RECORDED / "surface.txt").open("x") as file:
        file.writelines(line + "\n" for line in surface())
    with tempfile.TemporaryDirectory() as temporary:
        record_answers(Path(temporary))
        record_files(Path(temporary))
