"""Files that the release wrote still open, and those that other programs read keep their keys."""

import json
import shutil

import pytest

from rayspec import Engine, SamplingParams
from tests.release.checkpoints import RECORDED, narrow_target
from tests.release.stored import COMMANDS
from tests.support.commands import invoke
from tests.support.rig import Rig, answer

OUTPUTS = RECORDED / "outputs"


@pytest.fixture(autouse=True)
def folder(cluster, tmp_path, monkeypatch):
    for part in "inputs", "outputs":
        shutil.copytree(RECORDED / part, tmp_path, dirs_exist_ok=True)
    narrow_target(tmp_path / "target")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def key_paths(value, prefix=""):
    if isinstance(value, dict):
        return {path for key, each in value.items() for path in (prefix + key, *key_paths(each, f"{prefix}{key}."))}
    return {path for each in value for path in key_paths(each, prefix)} if isinstance(value, list) else set()


def keeps_its_keys(folder, name):
    released, now = (key_paths(json.loads((each / name).read_text())) for each in (OUTPUTS, folder))
    return released <= now


def test_a_batch_output_is_resumed_under_its_settings_file(folder):
    def answers(text):
        results = map(json.loads, text.splitlines())
        return {r["id"]: (r["custom_id"], r["line"], r["response"]["body"].get("choices")) for r in results}

    released = (OUTPUTS / "batch.jsonl").read_text()
    kept = "".join(released.splitlines(keepends=True)[:2])
    (folder / "batch.jsonl").write_text(kept)
    assert "3 answered, 0 failed, 2 done before" in invoke(*COMMANDS["batch"]).stderr
    resumed = (folder / "batch.jsonl").read_text()
    assert resumed.startswith(kept) and answers(resumed) == answers(released)


@pytest.mark.slow
def test_trained_heads_draft_and_predict(folder):
    chats, params = [[{"role": "user", "content": str(n)}] for n in range(20)], SamplingParams(seed=1, max_tokens=6)
    settings = {"routing": {"predictor": folder / "head"}, "speculation": {"policy": "constant"}, "progress": False}
    with Engine(folder / "target", folder / "head", **settings) as engine:
        outputs = engine.chat(chats, params)
    assert [*map(answer, outputs)] == [*map(answer, Rig(str(folder / "target")).generate(chats, params))]
    assert sum(each.stats.accepted_tokens for each in outputs) > 0


@pytest.mark.slow
def test_a_training_folder_is_resumed_with_nothing_done_again(folder):
    result = invoke(*COMMANDS["train"])
    assert "Answering" not in result.stderr and keeps_its_keys(folder, "head/report.json")
    for name in "model.safetensors", "length_head.safetensors", "held_out.jsonl":
        assert (folder / "head" / name).read_bytes() == (OUTPUTS / "head" / name).read_bytes()


def test_a_profile_is_simulated(folder):
    assert "colocated" in invoke(*COMMANDS["simulate"]).stdout and keeps_its_keys(folder, "simulation.json")


@pytest.mark.slow
def test_benchmark_results_and_traces_keep_their_keys(folder):
    assert invoke(*COMMANDS["bench"]).exit_code == 0
    assert [keeps_its_keys(folder, name) for name in ("bench.json", "profile.json", "trace.json")] == [True] * 3


def test_an_evaluation_is_taken_from_its_journal(folder):
    result = invoke(*COMMANDS["eval"])
    assert "Loading" not in result.stderr and keeps_its_keys(folder, "evaluation/results.json")
    (released,), (now,) = (
        json.loads((e / "evaluation/results.json").read_text())["results"] for e in (OUTPUTS, folder)
    )
    assert released.items() <= now.items()
