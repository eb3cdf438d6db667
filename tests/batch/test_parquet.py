"""Parquet files in and out, against the same requests as JSON Lines."""

import datetime
import decimal
import json

import fsspec
import pyarrow as pa
import pytest
from pyarrow import parquet

from rayspec import ConfigError
from rayspec.batch.job import BatchJob
from rayspec.config.settings import build_config
from rayspec.files.parquet import read_rows
from tests.batch.test_batch import CHAT

RECORDS = [
    {"prompt": "the fox", "max_tokens": 9, "text": "a column of its own"},
    {"id": 7, "messages": [{"role": "system", "content": "be brief", "name": "x"}, *CHAT], "max_tokens": 9},
    {"prompt": "x", "max_tokens": 999},
    {"prompt": "the fox", "max_tokens": 9, "text": "a column of its own"},
]


def table_of(records):
    return pa.table(
        {name: [each.get(name) for each in records] for name in ("id", "prompt", "messages", "max_tokens", "text")}
    )


@pytest.fixture
def batch(cluster, models, capsys):
    def run(source, output, **defaults):
        BatchJob(str(source), str(output), build_config({"target": models.target}), defaults, []).run(None)
        return capsys.readouterr().err.splitlines()[-1].partition(": ")[2]

    return run


def read(path):
    with fsspec.open(str(path)) as file:
        return parquet.read_table(file).to_pylist()


def test_a_table_gets_the_answers_of_its_json_lines_in_order_and_is_resumed(batch, tmp_path, models):
    source = tmp_path / "in.parquet"
    output = tmp_path / "out.parquet"
    lines = tmp_path / "lines.parquet.unfinished.jsonl"
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))
    batch(tmp_path / "in.jsonl", lines)
    expected = sorted(map(json.loads, lines.read_text().splitlines()), key=lambda each: each["line"])

    parquet.write_table(table_of(RECORDS[:3]), source, row_group_size=2)
    assert batch(source, output) == "2 answered, 1 failed, 0 done before"
    parquet.write_table(table_of(RECORDS), source, compression="zstd")
    assert batch(source, output) == "1 answered, 1 failed, 2 done before"
    rows = read(output)
    choices = [each["response"]["body"].get("choices") for each in expected]
    assert [json.loads(row["result"])["response"]["body"].get("choices") for row in rows] == choices
    assert [row["text"] for row in rows] == [
        choices[0][0]["text"],
        choices[1][0]["message"]["content"],
        None,
        choices[3][0]["text"],
    ]
    assert [row["custom_id"] for row in rows] == ["request-1", "7", "request-3", "request-4"]
    assert rows[2]["error"].startswith("line 3: This model's maximum") and rows[0]["finish_reason"] == "length"
    assert [row["input"] for row in rows] == table_of(RECORDS).to_pylist()

    with lines.open("ab") as file:  # as a kill leaves it
        file.write(b'{"id": "batch_req_')
    assert batch(tmp_path / "in.jsonl", tmp_path / "lines.parquet") == "0 answered, 1 failed, 3 done before"
    assert [(json.loads(e["input"]), e["text"]) for e in read(tmp_path / "lines.parquet")] == [
        (r, e["text"]) for r, e in zip(RECORDS, rows, strict=True)
    ]

    before = output.read_bytes()
    with pytest.raises(ConfigError, match=r"out.parquet holds answers from another model, reward or sampling flags"):
        batch(source, output, temperature=0)
    assert output.read_bytes() == before
    assert sorted(each.name for each in tmp_path.iterdir()) == [
        "in.jsonl",
        "in.parquet",
        "lines.parquet",
        "out.parquet",
    ]


@pytest.mark.slow
def test_many_row_groups_in_a_remote_store(batch):
    with fsspec.open(source := "memory://many/in.parquet", "wb") as file:
        parquet.write_table(pa.table({"prompt": [f"fox {n}" for n in range(2500)], "id": range(2500)}), file, 700)
    for summary in "2500 answered, 0 failed, 0 done before", "0 answered, 0 failed, 2500 done before":
        assert batch(source, "memory://many/out.parquet", max_tokens=1) == summary
        assert [(e["custom_id"], e["input"]["id"]) for e in read("memory://many/out.parquet")] == [
            (str(n), n) for n in range(2500)
        ]
    assert len(fsspec.filesystem("memory").ls("many")) == 2


def test_another_programs_table_and_the_input_are_never_replaced(batch, tmp_path):
    for name in "in", "theirs":
        parquet.write_table(table_of(RECORDS), tmp_path / f"{name}.parquet")
    parquet.write_table(table_of([]), tmp_path / "empty.parquet")
    before = {each: each.read_bytes() for each in tmp_path.iterdir()}
    for name, message in ("in", "is the input"), ("theirs", "is not the output of"), ("empty", "is not the output of"):
        with pytest.raises(ConfigError, match=message):
            batch(tmp_path / "in.parquet", tmp_path / f"{name}.parquet")
    assert {each: each.read_bytes() for each in tmp_path.iterdir()} == before


def rows_in(path):
    with path.open("rb") as file:
        return [each.value for each in read_rows(file, "f")]


def test_every_type_of_column_becomes_json(tmp_path):
    columns = {
        "prompt": pa.array(["é"], pa.large_string()).dictionary_encode(),
        "when": [datetime.datetime(2026, 1, 2, 3)],
        "price": [decimal.Decimal("1.50")],
        "image": [b"\xff\0"],
        "logit_bias": pa.array([[(5, -1.5)]], pa.map_(pa.int32(), pa.float32())),
        "absent": pa.array([None], pa.int8()),
    }
    parquet.write_table(pa.table(columns), path := tmp_path / "f")
    assert rows_in(path) == [
        {
            "prompt": "é",
            "when": "2026-01-02 03:00:00",
            "price": "1.50",
            "image": {"base64": "/wA="},
            "logit_bias": {"5": -1.5},
        }
    ]


def test_a_damaged_or_ambiguous_table_is_named(tmp_path):
    parquet.write_table(pa.table([["a"], ["b"]], names=["prompt", "prompt"]), path := tmp_path / "f")
    with pytest.raises(ConfigError, match="two columns named 'prompt'"):
        rows_in(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ConfigError, match="Cannot read f as Parquet"):
        rows_in(path)
