"""Parquet columns whose types differ from JSON's, as pandas and Ray Data write them."""

import json
import os
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet
from ray.data.block import BlockAccessor

from rayspec import ConfigError

CHAT = [{"role": "system", "content": "be brief", "name": "x"}, {"role": "user", "content": "Hello"}]


def object_of(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


# One struct cannot hold these: it has one order for its fields, and takes a null for an absent field.
SCHEMAS = [object_of(a={"const": None}, b={"const": 1}), object_of(b={"const": 1}, a={"const": None})]


def response_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}


def tools(schema):
    return [{"type": "function", "function": {"name": "f", "parameters": schema}}]


LINES_WITH_A_SCHEMA = {
    "guided_json": lambda schema: {"prompt": "a", "guided_json": schema},
    "structured_outputs": lambda schema: {"prompt": "a", "structured_outputs": {"json": schema}},
    "response_format": lambda schema: {"prompt": "a", "response_format": response_format(schema)},
    "tools": lambda schema: {"messages": CHAT, "tools": tools(schema)},
    "body": lambda schema: {"body": {"input": "a", "text": {"format": {"type": "json_schema", "schema": schema}}}},
}


@pytest.fixture
def source(tmp_path):
    return tmp_path / "in.parquet"


def answers(results):
    assert [result["error"] for result in results] == [None] * len(results)
    return [result["response"]["body"]["choices"] for result in results]


@pytest.mark.parametrize("column", LINES_WITH_A_SCHEMA)
def test_schemas_in_structs_are_refused(run_batch, source, column):
    pd.DataFrame(map(LINES_WITH_A_SCHEMA[column], SCHEMAS)).to_parquet(source)
    with pytest.raises(ConfigError, match=rf"row 1: .*Store the column '{column}' as JSON text"):
        run_batch(source)


def test_a_tool_calls_arguments_in_a_struct_are_refused(run_batch, source):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"b": None, "a": 1}}}]}
    pd.DataFrame({"messages": [[*CHAT, call]]}).to_parquet(source)
    with pytest.raises(ConfigError, match="Store each call's arguments as JSON text"):
        run_batch(source)


@pytest.mark.parametrize("column", ["guided_json", "structured_outputs", "response_format"])
def test_schemas_as_json_text_are_obeyed(run_batch, results, source, column):
    frame = pd.DataFrame(map(LINES_WITH_A_SCHEMA[column], SCHEMAS))
    frame[column] = frame[column].map(json.dumps, na_action="ignore")
    frame.assign(max_tokens=60).to_parquet(source)
    run_batch(source)
    texts = [choices[0]["text"] for choices in answers(results())]
    assert [list(json.loads(text).items()) for text in texts] == [[("a", None), ("b", 1)], [("b", 1), ("a", None)]]


def test_json_text_gets_the_answers_of_json_lines(run_batch, results, source, tmp_path):
    lines = [{"body": {"prompt": "a", "guided_json": SCHEMAS[0]}}, {"messages": CHAT}, {"prompt": "a", "body": "{}"}]
    run_batch(lines, tmp_path / "expected.jsonl")
    rows = [{"body": json.dumps(lines[0]["body"])}, {"messages": json.dumps(CHAT)}, lines[2]]
    pd.DataFrame(rows).to_parquet(source)
    run_batch(source)
    assert answers(results()) == answers(results("expected.jsonl"))


def write_as_ray_data(table, path):
    """Write a table as Ray Data does after `map_batches(lambda batch: batch)`."""
    batch = BlockAccessor.for_block(table).to_batch_format("numpy")
    parquet.write_table(BlockAccessor.batch_to_block(batch), path)


@pytest.mark.parametrize("prompts", [[[5, 6, 7], [8, 9]], [[5, 6], [8, 9]], [CHAT, CHAT[1:]]])
def test_prompts_that_ray_data_wrote_are_answered(run_batch, results, source, tmp_path, prompts):
    run_batch([{"prompt": prompt} for prompt in prompts], tmp_path / "expected.jsonl")
    write_as_ray_data(pa.table({"prompt": prompts}), source)
    run_batch(source)
    assert answers(results()) == answers(results("expected.jsonl"))
    run_batch(source, tmp_path / "out.parquet")
    assert parquet.read_table(tmp_path / "out.parquet", columns=["error"])["error"].to_pylist() == [None, None]


def test_a_matrix_of_token_ids_is_not_flattened(run_batch, results, source):
    parquet.write_table(BlockAccessor.batch_to_block({"prompt": np.arange(5, 11).reshape(1, 2, 3)}), source)
    run_batch(source)
    assert [len(choices) for choices in answers(results())] == [2]


def test_a_pickle_never_runs_code(run_batch, source, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    def write(name, **other_columns):
        metadata = {"ARROW:extension:name": "ray.data.arrow_pickled_object", "ARROW:extension:metadata": ""}
        field = pa.field(name, pa.large_binary(), metadata=metadata)
        pickles = pa.array([pickle.dumps(MakesAFolder())], pa.large_binary())
        parquet.write_table(pa.table(other_columns).append_column(field, pickles), source)

    write("prompt", id=[1])
    with pytest.raises(ConfigError, match=r"column 'prompt'.*mkdir"):
        run_batch(source)
    write("notes", prompt=["a"])
    assert run_batch(source) == "1 answered, 0 failed, 0 done before"
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("nest", [lambda array: array, lambda array: pa.StructArray.from_arrays([array], ["kind"])])
def test_chunks_with_categories_of_their_own_make_a_readable_output(run_batch, source, tmp_path, nest):
    chunks = []
    for letter in "ab":
        categories = pa.array(pd.Categorical([f"{letter}{number}" for number in range(100)]))
        chunks.append(pa.table({"prompt": ["a"] + [""] * 99, "category": nest(categories)}))
    with parquet.ParquetWriter(source, chunks[0].schema) as writer:
        for chunk in chunks:
            writer.write_table(chunk)
    run_batch(source, tmp_path / "out.parquet")
    assert parquet.read_table(tmp_path / "out.parquet")["input"].to_pylist() == pa.concat_tables(chunks).to_pylist()


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"prompt": ["a"], "until": pa.array([2932897], pa.date32())}, r"column 'until'.*out of range.*string"),
        ({"prompt": [b"the fox", b"a dog"]}, r"column 'prompt' holds bytes.*string"),
    ],
)
def test_a_column_that_cannot_be_used_is_named_before_any_work(run_batch, source, tmp_path, columns, message):
    parquet.write_table(pa.table(columns), source)
    with pytest.raises(ConfigError, match=message):
        run_batch(source)
    assert not (tmp_path / "out.jsonl").exists()
