"""An evaluation or a training run, even one that a release stored, never passes off old weights' work as new."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from rayspec import ConfigError
from rayspec.tools.training import run
from tests.release.stored import COMMANDS, FIRST_OUTPUTS, NEWER_OUTPUTS, prepare_folder
from tests.support.commands import invoke

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def folder(cluster, tmp_path, monkeypatch):
    prepare_folder(tmp_path)
    shutil.copytree(NEWER_OUTPUTS, tmp_path, dirs_exist_ok=True)
    shutil.copytree(FIRST_OUTPUTS / "head", tmp_path / "head")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def swap_weights(model):
    """Reverse the rows of each matrix of a model. A second call restores the file."""
    path = model / "model.safetensors"
    weights = load_file(path)
    flipped = {name: weight.flip(0) if weight.dim() == 2 else weight for name, weight in weights.items()}
    original = model / "original"
    if original.exists():
        original.replace(path)
    else:
        path.rename(original)
        save_file(flipped, path, {"format": "pt"})


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def stored_texts(folder):
    lines = (folder / "evaluation" / "journal.jsonl").read_text().splitlines()
    results = [json.loads(line).get("result") for line in lines]
    return [result["answers"][0]["text"] for result in results if isinstance(result, dict)]


def test_a_finished_evaluation_is_refused(folder):
    swap_weights(folder / "target")
    with pytest.raises(ConfigError, match="other weights"):
        invoke(*COMMANDS["eval"])


def test_an_evaluation_without_a_fingerprint_is_answered_again(folder):
    shutil.copytree(FIRST_OUTPUTS / "evaluation", folder / "evaluation", dirs_exist_ok=True)
    swap_weights(folder / "target")
    invoke(*COMMANDS["eval"])
    released, answered_again = stored_texts(folder)
    assert answered_again != released


def test_an_evaluation_is_refused_once_its_drafter_is_replaced(folder):
    shutil.copytree(folder / "target", folder / "drafter")
    command = [*COMMANDS["eval"], "--draft", "drafter"]
    invoke(*command)
    swap_weights(folder / "drafter")
    with pytest.raises(ConfigError, match="drafter with other weights"):
        invoke(*command)


@pytest.mark.parametrize(
    ("command", "output", "removed"),
    [
        pytest.param("dspark", "dspark", [], id="finished"),
        pytest.param("dspark", "dspark", ["model.safetensors"], id="before training"),
        pytest.param("dspark", "dspark", ["states/00000000.safetensors"], id="without shards"),
        pytest.param("train", "head", [], id="without a fingerprint"),
    ],
)
def test_a_training_folder_is_refused_and_left_as_it_was(folder, command, output, removed):
    for name in removed:
        (folder / output / name).unlink()
    before = contents(folder / output)
    swap_weights(folder / "target")
    with pytest.raises(ConfigError, match="other weights"):
        invoke(*COMMANDS[command])
    assert contents(folder / output) == before


def test_a_length_head_is_refused_once_its_draft_head_is_replaced(folder):
    command = ["train", "prompts.jsonl", "--target", "target", "--max-tokens", 6, "--output", "lengths"]
    command += ["--fit", "length", "--draft", "head"]
    invoke(*command)
    swap_weights(folder / "head")
    with pytest.raises(ConfigError, match="draft head with other weights"):
        invoke(*command)
    swap_weights(folder / "head")
    assert "Answering" not in invoke(*command).stderr


def test_a_target_that_is_replaced_during_training_gets_no_report(folder, monkeypatch):
    drafter = folder / "dspark" / "model.safetensors"
    drafter.unlink()
    (folder / "dspark" / "report.json").unlink()

    def train_while_replaced(*_):
        shutil.copy(NEWER_OUTPUTS / "dspark" / "model.safetensors", drafter)
        swap_weights(folder / "target")

    monkeypatch.setattr(run, "train_on_devices", train_while_replaced)
    with pytest.raises(ConfigError, match="other weights"):
        invoke(*COMMANDS["dspark"])
    assert not (folder / "dspark" / "report.json").exists()
