"""Bodies that ordinary clients send, answered by the real scheduler and workers in this process."""

import json
import uuid
from pathlib import Path
from typing import Literal

import pydantic
import pytest

from rayspec import EngineError, RequestError
from rayspec.api.errors import ApiError
from tests.support import tiny
from tests.support.rig import SMALL, Rig

CHAT = "/v1/chat/completions"
COMPLETE = "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def rig(models):
    return Rig(models.target, models.good)


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    """A model with a SentencePiece tokenizer that adds BOS."""
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "chat_template": tiny.CHAT_TEMPLATE}
    return Rig(tiny.save_with_sentencepiece(tmp_path_factory.mktemp("pieces"), **settings))


def choice(rig, **body):
    return rig.respond(CHAT if "messages" in body else COMPLETE, {"seed": 1, "return_token_ids": True} | body)[
        "choices"
    ][0]


def test_a_special_token_as_a_stop_string(rig):
    found = choice(rig, prompt="Hi", stop=["<|im_start|>"], logit_bias={"1": 100}, max_tokens=4)
    assert (found["token_ids"], found["text"], found["finish_reason"]) == ([1], "", "stop")


def test_offsets_index_the_returned_text(pieces):
    hello, world = pieces.encoder.encode_text("Hello world", add_special_tokens=False)
    options = {"echo": True, "logprobs": 0, "max_tokens": 2, "allowed_token_ids": [world]}
    for prompt, text, offsets in [
        ("Hello world", "Hello world world world", [0, 0, 5, 11, 17]),
        ([1, hello, world], "<s> Hello world world world", [0, 3, 9, 15, 21]),
        ([hello], "Hello world world", [0, 5, 11]),
    ]:
        found = choice(pieces, prompt=prompt, **options)
        assert (found["text"], found["logprobs"]["text_offset"]) == (text, offsets)
    assert choice(pieces, prompt="Hello", **options | {"echo": False, "stop": "d w"})["logprobs"]["text_offset"] == [
        0,
        5,
    ]


@pytest.mark.parametrize("seed", range(4))
def test_each_whole_token_stands_at_its_offset_amid_special_tokens_and_broken_characters(rig, seed):
    found = choice(
        rig, prompt="naïve 你<|im_end|>", echo=True, logprobs=0, max_tokens=60, seed=seed, logit_bias={"1": 6}
    )
    pairs = list(zip(found["logprobs"]["tokens"], found["logprobs"]["text_offset"], strict=True))
    whole = [(token, offset) for token, offset in pairs if not token.startswith(("bytes:", "<|"))]
    assert len(whole) > 9 and all(found["text"].startswith(token, offset) for token, offset in whole)


def test_a_chats_answer_is_decoded_by_itself(pieces):
    options = {"max_tokens": 2, "allowed_token_ids": pieces.encoder.encode_text("world", add_special_tokens=False)}
    assert choice(pieces, messages=HELLO, **options)["message"]["content"] == "world world"
    assert pieces.one(HELLO, **options).text == "world world"
    continued = [*HELLO, {"role": "assistant", "content": "Hello"}]
    assert (
        choice(pieces, messages=continued, continue_final_message=True, **options)["message"]["content"]
        == " world world"
    )


@pytest.mark.parametrize("empty", [[], None, [""], [{"type": "text", "text": ""}]])
def test_a_tools_empty_result(rig, empty):
    call = {"role": "assistant", "content": [], "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}

    def prompt(result):
        return choice(rig, messages=[*HELLO, call, {"role": "tool", "content": result}], max_tokens=1)[
            "prompt_token_ids"
        ]

    assert prompt(empty) == prompt("")


def test_a_complete_structure_outranks_min_tokens(rig):
    found = choice(rig, prompt="Hi", min_tokens=10, structured_outputs={"choice": ["yes", "no"]})
    assert found["text"] in ("yes", "no") and found["finish_reason"] == "stop"
    assert len(choice(rig, prompt="Hi", min_tokens=10, guided_regex="X+", logit_bias={"2": 100})["text"]) == 10


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"allowed_token_ids": [2], "min_tokens": 3}, "min_tokens"),
        ({"allowed_token_ids": [58], "bad_words": ["X"]}, "bad_words"),
        ({"allowed_token_ids": [58], "bad_words": ["XX"]}, "bad_words"),
        ({"allowed_token_ids": [58, 2], "bad_words": ["XX"], "min_tokens": 5}, "min_tokens"),
        ({"allowed_token_ids": [58], "guided_regex": "XY"}, "structured_outputs"),
        ({"min_tokens": 10**30}, "min_tokens"),
        ({"verbosity": "terse"}, "verbosity"),
        ({"echo": True}, "echo"),
    ],
)
def test_a_requests_own_fault_is_a_400_with_its_cause(rig, body, cause):
    with pytest.raises(RequestError) as refusal:
        choice(rig, messages=HELLO, **body)
    assert (ApiError.of(refusal.value).status, ApiError.of(refusal.value).param) == (400, cause)


def test_logits_that_are_not_finite_are_the_servers_fault(tmp_path):
    broken = tiny.model()
    broken.lm_head.weight.data.fill_(float("nan"))
    with pytest.raises(EngineError, match="not finite") as failure:
        choice(Rig(tiny.save(broken, tmp_path)), prompt="Hi", allowed_token_ids=[58])
    assert ApiError.of(failure.value).status == 503


def test_options_with_their_neutral_values(rig):
    greedy = choice(rig, messages=HELLO, max_tokens=9, temperature=0)["token_ids"]
    neutral = {"echo": False, "add_special_tokens": False, "verbosity": "medium"}
    assert choice(rig, messages=HELLO, max_tokens=9, top_p=0, **neutral)["token_ids"] == greedy
    assert choice(rig, prompt="Hi", logprobs=False)["logprobs"] is None


def test_a_chat_can_ask_for_the_tokenizers_special_tokens(pieces):
    without, with_them = (choice(pieces, messages=HELLO, max_tokens=1, add_special_tokens=add) for add in (False, True))
    assert with_them["prompt_token_ids"] == [1, *without["prompt_token_ids"]]


def test_the_schemas_that_pydantic_writes():
    class Record(pydantic.BaseModel):
        key: pydantic.UUID4
        tags: set[Literal["a", "b"]] = pydantic.Field(max_length=1)
        format: Path | None
        data: bytes = pydantic.Field(max_length=3)
        counts: dict[Literal["a"], bool] = pydantic.Field(max_length=0)

    rig = Rig(SMALL)
    schema = Record.model_json_schema()
    quote = str(rig.encoder.encode_text('"')[0])
    options = {"messages": HELLO, "max_tokens": 120, "logit_bias": {quote: 9}}
    record = Record.model_validate_json(choice(rig, guided_json=schema, **options)["message"]["content"])
    assert isinstance(record.key, uuid.UUID)
    tools = [{"function": {"name": "f", "parameters": schema}}]
    (call,) = choice(rig, tools=tools, tool_choice=tools[0], **options)["message"]["tool_calls"]
    assert set(json.loads(call["function"]["arguments"])) == set(Record.model_fields)
