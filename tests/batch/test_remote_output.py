"""Two runs that are given one output in an object store."""

import uuid

import fsspec
import pytest

from rayspec import ConfigError
from rayspec.batch import lease
from rayspec.batch.output import OutputFile

STORE = fsspec.filesystem("memory")


@pytest.fixture
def folder(monkeypatch):
    monkeypatch.setattr(lease, "_RENEW_SECONDS", 0.01)
    path = f"memory://{uuid.uuid4().hex}"
    yield path
    STORE.rm(path, recursive=True)


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_a_second_run_is_refused_until_the_first_has_ended(run_batch, engine, folder, tmp_path, name):
    output = f"{folder}/{name}"
    lines = [{"prompt": "a"}]

    def start_a_second_run(prompt):
        with pytest.raises(ConfigError, match="Another run is writing"):
            run_batch(tmp_path / "in.jsonl", output)

    engine.before_each = start_a_second_run
    assert run_batch(lines, output) == "1 answered, 0 failed, 0 done before"
    assert [path.rpartition("/")[2] for path in STORE.ls(folder, detail=False)] == [name]
    assert run_batch(lines, output) == "0 answered, 0 failed, 1 done before"


def test_a_run_that_has_stalled_loses_the_output_and_uploads_nothing_more(folder, monkeypatch):
    output = f"{folder}/out.jsonl"
    monkeypatch.setattr(lease, "_RENEW_SECONDS", 3600)
    stalled = OutputFile(output, "in.jsonl")
    stalled.append(b"first\n")

    monkeypatch.setattr(lease, "_EXPIRY_SECONDS", 0)
    second = OutputFile(output, "in.jsonl")
    second.append(b"second\n")
    with pytest.raises(ConfigError, match="Another run has taken over"):
        stalled.close()
    second.close()
    assert STORE.cat(output) == b"second\n"


def test_an_output_that_is_refused_is_not_left_locked(run_batch, folder):
    output = f"{folder}/out.jsonl"
    STORE.pipe(output, b"my notes")
    with pytest.raises(ConfigError, match="is not the output"):
        run_batch([{"prompt": "a"}], output)
    assert len(STORE.ls(folder)) == 1
