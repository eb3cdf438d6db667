"""Files that a release wrote still open, and those that other programs read keep their keys."""

import json
import re
import shutil

import pytest
import torch
import yaml
from pyarrow import parquet
from safetensors.torch import load_file

from rayspec import Engine, SamplingParams
from rayspec.cluster import devices
from rayspec.config.parsing import read_settings
from rayspec.config.settings import build_config
from rayspec.gpucheck.report import Report
from tests.release.recording import RECORDED
from tests.release.stored import COMMANDS, FIRST_OUTPUTS, NEWER_OUTPUTS, key_paths, prepare_folder
from tests.support.commands import invoke
from tests.support.rig import Rig, answer

SLOW = pytest.mark.slow
BOTH_RELEASES = pytest.mark.parametrize("outputs", [FIRST_OUTPUTS, NEWER_OUTPUTS], ids=["6a201e7", "89c6180"])


@pytest.fixture
def outputs():
    """The folder of the release whose files are opened, unless a test names another."""
    return NEWER_OUTPUTS


@pytest.fixture
def folder(cluster, outputs, tmp_path, monkeypatch):
    prepare_folder(tmp_path)
    shutil.copytree(outputs, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def read_json(path):
    return json.loads(path.read_text())


def lost_keys(released_path, new_path):
    return key_paths(read_json(released_path)) - key_paths(read_json(new_path))


def first_lines(path, count):
    return "".join(path.read_text().splitlines(keepends=True)[:count])


def batch_answers(lines):
    """Return the parts of a batch's results that are the same in every run, by the id of each result."""
    answers = {}
    for result in map(json.loads, lines):
        body = result["response"]["body"]
        texts = [part["text"] for item in body.get("output", []) for part in item["content"]]
        answers[result["id"]] = [result["custom_id"], result["line"], result.get("extra"), body.get("choices"), texts]
    return answers


@pytest.mark.parametrize("name", ["settings.yaml", "newer-settings.yaml", "gpu-settings.yaml"])
def test_a_settings_file_is_read_whole(name):
    path = RECORDED / "inputs" / name
    read = build_config(read_settings(str(path))).model_dump()
    for key, stated in yaml.load(path.read_text(), yaml.SafeLoader).items():
        if isinstance(stated, dict):
            stated = json.loads(json.dumps(stated, default=str))  # A date is dumped as text.
            assert stated.items() <= read[key].items()
        else:
            assert stated == read[key]


@pytest.mark.parametrize(
    ("outputs", "command"),
    [pytest.param(FIRST_OUTPUTS, "batch", id="v1"), pytest.param(NEWER_OUTPUTS, "newer batch", id="v2", marks=SLOW)],
)
def test_a_batch_output_is_resumed_under_its_settings_file(folder, outputs, command):
    kept = first_lines(outputs / "batch.jsonl", 2)
    (folder / "batch.jsonl").write_text(kept)
    assert "3 answered, 1 failed, 1 done before" in invoke(*COMMANDS[command]).stderr

    released = (outputs / "batch.jsonl").read_text().splitlines()
    resumed = (folder / "batch.jsonl").read_text()
    _, kept_answer = kept.splitlines()  # The first line is an error, which every run tries again.
    assert resumed.startswith(kept_answer)
    assert batch_answers(resumed.splitlines()) == batch_answers(released)
    assert key_paths([*map(json.loads, released)]) <= key_paths([*map(json.loads, resumed.splitlines())])


@pytest.mark.parametrize(
    ("outputs", "command", "began_with_bfloat16"),
    [
        pytest.param(NEWER_OUTPUTS, "parquet", False, id="float32"),
        pytest.param(NEWER_OUTPUTS, "newer batch", True, id="bfloat16", marks=SLOW),
        pytest.param(FIRST_OUTPUTS, "batch", False, id="v1", marks=SLOW),
        pytest.param(NEWER_OUTPUTS, "dspark", False, id="training", marks=SLOW),
        pytest.param(FIRST_OUTPUTS, "train", False, id="first training", marks=SLOW),
        pytest.param(NEWER_OUTPUTS, "eval", False, id="evaluation", marks=SLOW),
        pytest.param(FIRST_OUTPUTS, "eval", False, id="first evaluation", marks=SLOW),
    ],
)
def test_under_auto_work_goes_on_with_the_activations_that_it_began_with(
    folder, outputs, command, began_with_bfloat16, monkeypatch, caplog
):
    """On these nodes, `auto` would choose the other type for new work."""
    monkeypatch.setattr(devices, "all_nodes_have_bfloat16", lambda *_: not began_with_bfloat16)
    result = invoke(*COMMANDS[command], "--set", "target.activations=auto")
    assert result.exit_code == 0
    assert f"Trying {'bfloat16' if began_with_bfloat16 else 'float32'}" in caplog.text + result.stderr

    if command == "eval":
        (released,) = read_json(outputs / "evaluation/results.json")["results"]
        (resumed,) = read_json(folder / "evaluation/results.json")["results"]
        assert released.items() <= resumed.items()
    elif command in ("dspark", "train"):
        assert "Answering" not in result.stderr
    else:
        assert "0 answered, 1 failed" in result.stderr


def test_a_finished_parquet_output_keeps_its_rows(folder):
    assert "0 answered, 1 failed, 3 done before" in invoke(*COMMANDS["parquet"]).stderr
    released = parquet.read_table(NEWER_OUTPUTS / "table.parquet")
    resumed = parquet.read_table(folder / "table.parquet")
    is_answered = released["error"].is_null()
    assert resumed.filter(is_answered) == released.filter(is_answered)
    assert resumed.drop_columns("result") == released.drop_columns("result")


@SLOW
def test_an_unfinished_parquet_output_is_resumed(folder):
    name = "table.parquet.unfinished.jsonl"
    (folder / "table.parquet").unlink()
    (folder / name).write_text(first_lines(folder / "unfinished" / name, 2))
    assert "2 answered, 1 failed, 1 done before" in invoke(*COMMANDS["parquet"]).stderr

    released = parquet.read_table(NEWER_OUTPUTS / "table.parquet").to_pydict()
    resumed = parquet.read_table(folder / "table.parquet").to_pydict()
    assert batch_answers(resumed.pop("result")) == batch_answers(released.pop("result"))
    assert resumed == released
    assert not (folder / name).exists()


@SLOW
@pytest.mark.parametrize(
    ("outputs", "head"), [(FIRST_OUTPUTS, "head"), (NEWER_OUTPUTS, "dspark")], ids=["eagle3", "dspark"]
)
def test_trained_heads_draft_and_predict(folder, head):
    chats = [[{"role": "user", "content": str(number)}] for number in range(20)]
    params = SamplingParams(seed=1, max_tokens=6)
    target = {"model": folder / "target", "activations": "float32"}
    settings = {"routing": {"predictor": folder / head}, "speculation": {"policy": "constant"}, "progress": False}
    with Engine(target, folder / head, **settings) as engine:
        drafted = engine.chat(chats, params)
    plain = Rig(str(folder / "target"), activations="float32").generate(chats, params)
    assert [*map(answer, drafted)] == [*map(answer, plain)]
    assert sum(each.stats.accepted_tokens for each in drafted) > 0


@SLOW
@pytest.mark.parametrize(
    ("outputs", "command", "head", "unchanged"),
    [
        pytest.param(FIRST_OUTPUTS, "train", "head", ["model.safetensors", "length_head.safetensors"], id="eagle3"),
        pytest.param(NEWER_OUTPUTS, "dspark", "dspark", ["model.safetensors"], id="dspark"),
    ],
)
def test_a_training_folder_is_resumed_with_nothing_done_again(folder, outputs, command, head, unchanged):
    result = invoke(*COMMANDS[command])
    assert "Answering" not in result.stderr
    assert "Training" not in result.stderr
    assert lost_keys(outputs / head / "report.json", folder / head / "report.json") == set()
    for name in *unchanged, "held_out.jsonl":
        assert (folder / head / name).read_bytes() == (outputs / head / name).read_bytes()


@SLOW
def test_training_goes_on_from_a_checkpoint(folder):
    weights = folder / "dspark" / "model.safetensors"
    weights.unlink()
    shutil.copy(folder / "unfinished" / "checkpoint.pt", folder / "dspark")
    result = invoke(*COMMANDS["dspark"])
    first_progress = re.search(r"Training:.*?(\d+/\d+)", result.stderr)
    assert first_progress[1] == "1/3"
    # Training runs on torch's kernels, whose last bits depend on the CPU.
    released = load_file(NEWER_OUTPUTS / "dspark" / "model.safetensors")
    torch.testing.assert_close(load_file(weights), released, atol=0.01, rtol=0.02)


@BOTH_RELEASES
def test_a_profile_is_simulated(folder, outputs):
    assert "colocated" in invoke(*COMMANDS["simulate"]).stdout
    assert lost_keys(outputs / "simulation.json", folder / "simulation.json") == set()


@SLOW
def test_benchmark_results_and_traces_keep_their_keys(folder):
    assert invoke(*COMMANDS["bench"]).exit_code == 0
    for outputs in FIRST_OUTPUTS, NEWER_OUTPUTS:
        for name in "bench.json", "profile.json", "trace.json":
            assert lost_keys(outputs / name, folder / name) == set()


@SLOW
@BOTH_RELEASES
def test_an_evaluation_is_taken_from_its_journal(folder, outputs):
    assert invoke(*COMMANDS["eval"]).exit_code == 0
    name = "evaluation/results.json"
    assert lost_keys(outputs / name, folder / name) == set()
    (released,) = read_json(outputs / name)["results"]
    (resumed,) = read_json(folder / name)["results"]
    assert released.items() <= resumed.items()


def test_a_gpucheck_report_keeps_its_first_line_and_the_form_of_its_results(tmp_path, monkeypatch):
    def without_numbers(line):
        return re.sub(r"^rayspec \S+|\(\d+ s\)$", "", line)

    monkeypatch.chdir(tmp_path)
    released = (NEWER_OUTPUTS / "gpucheck.txt").read_text().splitlines()
    report = Report(torch.device("cpu"))
    report.run("the timings ran", lambda: None)
    written = report.path.read_text().splitlines()
    assert without_numbers(written[0]) == without_numbers(released[0])
    assert without_numbers(written[-1]) in map(without_numbers, released)
