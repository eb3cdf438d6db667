"""What a batch reports, what it tries again, and what it keeps from its first run."""

import copy
import datetime
import json

import pytest

from rayspec import ConfigError, EngineError, RequestError
from rayspec.frontend.templates import template_dates

FOX = {"prompt": "the fox"}
DOG = {"prompt": "a dog"}
FIRST_DAY = datetime.date(2001, 2, 3)


def seeds_of(results):
    return [result["response"]["body"]["choices"][0]["seed"] for result in results]


def chat(text, **fields):
    return {"messages": [{"role": "user", "content": text}], **fields}


def test_a_line_that_was_too_long_is_answered_by_an_engine_with_more_room(run_batch, engine, results):
    lines = [FOX, {"prompt": "long " * 20}]
    engine.set_encoder(max_model_len=16)
    for _ in range(2):
        summary = run_batch(lines)
    assert summary == "0 answered, 1 failed, 1 done before"

    engine.set_encoder(max_model_len=256)
    assert run_batch(lines) == "1 answered, 0 failed, 1 done before"
    assert [result["error"] for result in results()] == [None, None]


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_a_finished_batch_is_not_passed_off_as_the_work_of_other_weights(run_batch, engine, tmp_path, name):
    output = tmp_path / name
    run_batch([FOX], output)
    before = output.read_bytes()
    engine.handle.fingerprint = "fp_2"
    with pytest.raises(ConfigError, match="holds answers with the fingerprint fp_1"):
        run_batch([FOX], output)
    assert output.read_bytes() == before


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_a_fault_of_the_engine_fails_the_run_and_the_next_run_answers_the_line(run_batch, engine, tmp_path, name):
    def lose_the_fox(prompt):
        if "fox" in prompt:
            raise EngineError("The request was lost.")

    engine.before_each = lose_the_fox
    with pytest.raises(EngineError, match=r"engine failed on 1 of the lines.*line 1: The request was lost"):
        run_batch([FOX, DOG], tmp_path / name)
    engine.before_each = lambda prompt: None
    assert run_batch([FOX, DOG], tmp_path / name) == "1 answered, 0 failed, 1 done before"


def test_a_run_in_which_every_line_fails_is_an_error_and_can_be_corrected(run_batch):
    with pytest.raises(RequestError, match=r"No line was answered.*line 1: nothing to answer"):
        run_batch([{"question": "the fox"}, {"question": "a dog"}])
    assert run_batch([FOX, DOG]) == "2 answered, 0 failed, 0 done before"


def test_equal_lines_keep_the_seeds_that_the_release_gave_them(run_batch, results):
    line = {"prompt": "the fox", "category": "animals"}
    run_batch([line, line])
    assert seeds_of(results()) == [3207385114506564, 3901374450573713]


def test_a_field_that_is_nan_is_missing(run_batch, results):
    missing = float("nan")
    run_batch([FOX | {"seed": missing, "messages": missing, "model": missing}, {"body": FOX | {"seed": missing}}])
    assert [result["error"] for result in results()] == [None, None]


@pytest.fixture
def prompts(engine, monkeypatch):
    """Give the engine a template that prints the date, and return its prompts. A day passes with each answer."""
    tokenizer = copy.deepcopy(engine.handle.encoder.tokenizer)
    tokenizer.chat_template = "{{ strftime_now('%Y-%m-%d') }} {{ messages[0].content }}"
    engine.set_encoder(tokenizer=tokenizer)
    seen = []
    engine.before_each = seen.append
    monkeypatch.setattr(template_dates, "today", lambda: FIRST_DAY + datetime.timedelta(days=len(seen)))
    return seen


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_a_batch_keeps_the_date_of_its_first_run(run_batch, prompts, tmp_path, name):
    lines = [chat("a"), chat("b"), chat("c"), chat("d", template_date="1999-12-31")]
    run_batch(lines[:2], tmp_path / name)
    run_batch(lines, tmp_path / name)
    assert prompts == ["2001-02-03 a", "2001-02-03 b", "2001-02-03 c", "1999-12-31 d"]


@pytest.mark.parametrize(("line", "key"), [(chat("a"), "created"), ({"body": {"input": "a"}}, "created_at")])
def test_an_output_without_a_date_goes_on_with_the_day_of_its_answers(run_batch, prompts, results, tmp_path, line, key):
    run_batch([line])
    (result,) = results()
    del result["rayspec"]["date"]
    assert key in result["response"]["body"]
    result["response"]["body"][key] = int(datetime.datetime(1995, 6, 7, 12).timestamp())
    (tmp_path / "out.jsonl").write_text(json.dumps(result) + "\n")
    run_batch([line, chat("b")])
    assert prompts[1:] == ["1995-06-07 b"]
