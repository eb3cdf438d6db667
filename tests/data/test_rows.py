"""Which values fail only their row, and which fail the job."""

import numpy as np
import pyarrow as pa
import pytest
from ray.data.block import BlockAccessor

from rayspec import ConfigError, RequestError
from rayspec.data.rows import FailureCounter, RowReader
from tests.support.chats import encoder_with

CHAT = [{"role": "system", "content": "be brief", "name": "x"}, {"role": "user", "content": "Hello"}]


@pytest.fixture
def reader():
    return RowReader("prompt", encoder_with("plain"))


@pytest.mark.parametrize("prompts", [[[5, 6, 7], [8, 9]], [[5, 6], [8, 9]], [CHAT, CHAT[1:]], ["a", None]])
def test_rows_that_have_been_through_numpy_are_unchanged(reader, prompts):
    table = pa.table({"prompt": prompts, "seed": [3, None]})
    batch = BlockAccessor.for_block(table).to_batch_format("numpy")
    assert np.isnan(batch["seed"][1])
    rows = BlockAccessor.batch_to_block(batch)
    assert reader.prompts(rows) == prompts
    assert reader.seeds(rows) == [3, None]


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        ([None, b"the fox"], "holds bytes"),
        ([1, 2], "must be a string"),
        ([[{"from": "human", "value": "Hello"}]], "list of messages like"),
    ],
)
def test_a_column_of_the_wrong_kind_fails_the_job(reader, prompts, message):
    with pytest.raises(ConfigError, match=f"column 'prompt'.*{message}"):
        reader.prompts(pa.table({"prompt": prompts}))


def test_a_seed_column_of_texts_fails_the_job(reader):
    with pytest.raises(ConfigError, match="column 'seed'"):
        reader.seeds(pa.table({"seed": ["Write a poem."]}))


def test_missing_prompts_and_a_late_stray_value_fail_only_their_rows(reader):
    for prompts in [None], ["a"], [7]:
        assert reader.prompts(pa.table({"prompt": prompts})) == prompts


def test_a_job_fails_with_its_last_row_if_none_was_answered(caplog):
    error = RequestError("The prompt is empty.")
    failures = FailureCounter(num_job_rows=3)
    failures.add([error, error], num_rows=2)
    with pytest.raises(RequestError, match=r"No row of the dataset was answered. The prompt is empty"):
        failures.add([error], num_rows=1)
    assert caplog.text.count("The prompt is empty") == 1
