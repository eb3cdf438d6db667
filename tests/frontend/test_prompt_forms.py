"""The forms in which a program can give its prompts."""

import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from rayspec import RequestError, SamplingParams
from rayspec.frontend.prompts import split_conversations, split_prompts
from tests.support.chats import encoder_with

IDS = [[5, 6, 7], [8, 9, 10]]
CHAT = [
    {"role": "system", "content": [{"type": "text", "text": "Be brief."}]},
    {"role": "user", "content": [{"type": "text", "text": "Hello"}]},
]


def through_pandas(values):
    """Return the values as a data frame that was read from Parquet holds them, with an array for each list."""
    return pa.array(values).to_pandas()


@pytest.mark.parametrize("convert", [list, tuple, np.array, torch.tensor, pd.Series, pa.array, through_pandas])
def test_token_ids_are_one_prompt_and_rows_of_them_are_many(convert):
    assert split_prompts(convert(IDS[0])) == [IDS[0]]
    assert split_prompts(convert(IDS)) == IDS
    assert split_prompts(convert(ids) for ids in IDS) == IDS


def test_texts_and_conversations_in_arrays():
    assert split_prompts("one") == ["one"]
    assert split_prompts(np.array(["one", "two"])) == ["one", "two"]
    column = through_pandas([CHAT, CHAT[1:]])
    assert split_conversations(column) == [CHAT, CHAT[1:]]
    (conversation,) = split_conversations(column[0])
    encoder = encoder_with("plain")
    assert encoder.encode(conversation) == encoder.encode(CHAT)


def test_a_table_is_not_taken_for_the_names_of_its_columns():
    with pytest.raises(RequestError, match="Give one of its columns"):
        split_prompts(pd.DataFrame({"prompt": ["one", "two"]}))


@pytest.mark.parametrize("given", [b"the fox", [b"the fox"]])
def test_bytes_are_not_taken_for_token_ids(given):
    (prompt,) = split_prompts(given)
    with pytest.raises(RequestError, match="holds bytes"):
        encoder_with("plain").encode(prompt)


def test_a_conversation_is_rendered_on_the_given_day():
    encoder = encoder_with("smollm3")
    request = encoder.request_for(CHAT, SamplingParams(), today=datetime.date(2001, 2, 3))
    assert encoder.tokenizer.decode(request.prompt).startswith("03 February 2001")
    assert request.template_date == "2001-02-03"
