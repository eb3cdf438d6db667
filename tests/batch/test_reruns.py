"""What a rerun, a failure or a changed input does to a batch's files. The engine is a stand-in."""

import json
from types import SimpleNamespace

import pyarrow as pa
import pytest
from pyarrow import parquet

from rayspec import ConfigError
from rayspec.batch import job
from rayspec.config.settings import build_config
from tests.support.resuming import TOPOLOGY


@pytest.fixture
def batch(monkeypatch, tmp_path):
    """Run a batch of prompts, each of which is answered in capitals. `meanwhile` is called before each answer."""
    handle = SimpleNamespace(capacity=1, fingerprint="fp_1", topology=TOPOLOGY)
    connection = SimpleNamespace(controls=SimpleNamespace(adapters=dict), handle=handle)
    monkeypatch.setattr(job.Connection, "to_new_engine", lambda *_: connection)
    monkeypatch.setattr(job, "Service", lambda *_, **__: None)

    def run(prompts, output="out.parquet", meanwhile=lambda prompt: None):
        async def answer(_, line, *__):
            meanwhile(prompt := line.record.value["prompt"])
            return {"choices": [{"text": prompt.upper(), "finish_reason": "stop"}]}

        monkeypatch.setattr(job.BatchJob, "_answer", answer)
        parquet.write_table(pa.table({"prompt": [*prompts]}), tmp_path / "in.parquet", row_group_size=256)
        job.BatchJob(str(tmp_path / "in.parquet"), str(tmp_path / output), build_config({}), {}, []).run(None)
        return parquet.read_table(tmp_path / output)["text"].to_pylist()

    return run


def failing_at(last):
    def meanwhile(prompt):
        if prompt == last:
            raise RuntimeError("killed")

    return meanwhile


def names_in(folder):
    return sorted(each.name for each in folder.iterdir())


def test_a_run_that_adds_to_a_table_can_be_interrupted(batch, tmp_path):
    batch("ab")
    with pytest.raises(RuntimeError, match="killed"):
        batch("cadb", meanwhile=failing_at("d"))
    answered = []
    assert batch("cadb", meanwhile=answered.append) == [*"CADB"] and answered == ["d"]
    assert names_in(tmp_path) == ["in.parquet", "out.parquet"]


def test_unfinished_results_do_not_overwrite_the_table_of_another_input(batch, tmp_path):
    batch("xy", "other.parquet")
    with pytest.raises(RuntimeError, match="killed"):
        batch("ab", meanwhile=failing_at("b"))
    before = (tmp_path / "other.parquet").rename(tmp_path / "out.parquet").read_bytes()
    with pytest.raises(ConfigError, match=r"out.parquet holds an answer to a line that the input does not have"):
        batch("ab")
    assert (tmp_path / "out.parquet").read_bytes() == before
    assert (tmp_path / "out.parquet.unfinished.jsonl").exists()


@pytest.mark.parametrize(
    "edit", [lambda table: table.append_column("score", [[1, 2]]), lambda table: table.drop_columns("result")]
)
def test_a_table_whose_columns_its_user_has_changed_is_left_alone(batch, tmp_path, edit):
    batch("ab")
    parquet.write_table(edit(parquet.read_table(output := tmp_path / "out.parquet")), output)
    before = output.read_bytes()
    with pytest.raises(ConfigError, match="has other columns"):
        batch("abc")
    assert output.read_bytes() == before and names_in(tmp_path) == ["in.parquet", "out.parquet"]


@pytest.mark.parametrize("changed", ["ba", "a"])
def test_an_input_that_changes_during_the_last_answer_does_not_mismatch_the_rows(batch, tmp_path, changed):
    def rewrite(prompt):
        if prompt == "b":
            parquet.write_table(pa.table({"prompt": [*changed]}), tmp_path / "in.parquet")

    with pytest.raises(ConfigError, match="changed while it was read"):
        batch("ab", meanwhile=rewrite)
    kept = map(json.loads, (tmp_path / "out.parquet.unfinished.jsonl").read_text().splitlines())
    assert len([*kept]) == 2 and not (tmp_path / "out.parquet").exists()


def test_a_table_is_replaced_whole_and_keeps_its_permissions(batch, tmp_path, monkeypatch):
    def fill_the_disk(file, *_):
        file.write(b"PAR1")
        raise OSError(28, "No space left on device")

    (theirs := tmp_path / "out.parquet.part").write_text("a download")
    batch("a")
    (output := tmp_path / "out.parquet").chmod(0o600)
    before = output.read_bytes()
    with monkeypatch.context() as patch, pytest.raises(ConfigError, match="No space left"):
        patch.setattr("rayspec.batch.table._write_table", fill_the_disk)
        batch("ab")
    assert output.read_bytes() == before
    assert names_in(tmp_path) == ["in.parquet", "out.parquet", "out.parquet.part", "out.parquet.unfinished.jsonl"]
    assert batch("ab") == ["A", "B"]
    assert output.stat().st_mode & 0o777 == 0o600 and theirs.read_text() == "a download"


def test_a_folder_of_parts_is_pointed_to_ray_data(tmp_path):
    (source := tmp_path / "in.parquet").mkdir()
    with pytest.raises(ConfigError, match=r"is a folder. .*rayspec.data.generate"):
        job.BatchJob(str(source), str(tmp_path / "out.parquet"), build_config({}), {}, []).run(None)
