"""Ray Data against `Engine.generate`."""

import datetime
import hashlib

import pyarrow as pa
import pytest
import ray

import rayspec
from rayspec import ConfigError, RequestError, SamplingParams
from rayspec.frontend.templates import template_dates
from tests.support.adapters import save_adapter
from tests.support.rig import Rig
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("cluster")

PARAMS = SamplingParams(max_tokens=12, temperature=0.8)
CHAT = [{"role": "system", "content": "be brief", "name": "x"}, {"role": "user", "content": "naïve 你好"}]


def rows_of(dataset):
    rows = pa.concat_tables(dataset.iter_batches(batch_format="pyarrow")).to_pylist()
    eventually(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"], 60)  # the engine is gone
    return sorted(rows, key=lambda row: row["id"])


def test_rows_gain_their_answers_whatever_their_blocks_and_a_bad_row_stops_nothing(models):
    prompts = [f"the fox {n} " * (n % 7 + 1) for n in range(150)]
    prompts[3] = None
    prompts[70] = ""
    prompts[149] = "long " * 999
    table = pa.table({"id": range(150), "prompt": prompts, "day": [datetime.date(2026, 1, 2)] * 150})
    rows = rows_of(rayspec.data.generate(ray.data.from_arrow(table).repartition(23), models.target, params=PARAMS))
    assert [{name: row[name] for name in table.column_names} for row in rows] == table.to_pylist()
    errors = {row["id"]: row["error"] for row in rows if row["error"]}
    assert list(errors) == [3, 70, 149] and "maximum context length" in errors[149] and rows[3]["text"] is None
    good = [row for row in rows if not row["error"]]
    expected = Rig(models.target).generate(
        [row["prompt"] for row in good], [PARAMS.model_copy(update={"seed": row["seed"]}) for row in good]
    )
    assert [(r["text"], r["token_ids"], r["finish_reason"]) for r in good] == [
        (e.text, e.token_ids, e.finish_reason) for e in expected
    ]
    assert rows[0]["seed"] == int(hashlib.sha256(str(expected[0].prompt_token_ids).encode()).hexdigest()[:13], 16)


@pytest.mark.slow
def test_one_block_and_many_give_the_same_rows_and_tasks_before_and_after_get_a_cpu(models):
    def run(blocks):
        source = ray.data.range(300, override_num_blocks=blocks).map(lambda row: row | {"q": f"fox {row['id']}"})
        answered = rayspec.data.generate(source, models.target, models.good, params=PARAMS, column="q")
        return rows_of(answered.map(lambda row: {"id": row["id"], "text": row["text"], "seed": row["seed"]}))

    assert run(1) == run(97)


@pytest.mark.slow
def test_conversations_seeds_samples_and_logprobs(models):
    params = SamplingParams(max_tokens=5, n=2, seed=9, logprobs=2)
    table = pa.table({"id": [0, 1], "seed": pa.array([2**64 - 2, None], pa.uint64()), "messages": [CHAT, CHAT[1:]]})
    rows = rows_of(rayspec.data.generate(ray.data.from_arrow(table), models.target, params=params, column="messages"))
    assert [row["seed"] for row in rows] == [-2, -1, 9, 10]
    for row, chat in zip(rows, [CHAT, CHAT, CHAT[1:], CHAT[1:]], strict=True):
        expected = Rig(models.target).one(chat, **params.model_dump() | {"seed": row["seed"], "n": 1})
        found = [
            (e["token_id"], e["logprob"], {t["token_id"]: t["logprob"] for t in e["top"]}) for e in row["logprobs"]
        ]
        assert found == [(each.token_id, each.logprob, each.top) for each in expected.logprobs]


@pytest.mark.slow
def test_an_error_in_mid_answer_ends_only_its_row_and_an_adapter_applies(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_adapter(models.target, "adapter", size=0.5)
    params = SamplingParams(max_tokens=3, temperature=0, lora="a")
    dataset = ray.data.from_items([{"id": n, "prompt": [n + 3] * 9} for n in range(20)])
    rows = rows_of(rayspec.data.generate(dataset, models.target, params=params, lora={"a": "adapter"}))
    assert [row["token_ids"] for row in rows] != [
        Rig(models.target).one(row["prompt"], max_tokens=3).token_ids for row in rows
    ]
    trap = SamplingParams(max_tokens=2, allowed_token_ids=[67, 68], bad_words=["aa", "ab"], seed=1)
    errors = [row["error"] for row in rows_of(rayspec.data.generate(dataset, models.target, params=trap))]
    assert None in errors and any(each and "forbids every token" in each for each in errors)


def test_mistakes_show_before_anything_runs(models):
    dataset = ray.data.from_items([{"prompt": "a", "text": "b"}])
    with pytest.raises(ConfigError, match=r"has a column 'text'.*rename_columns"):
        rayspec.data.generate(dataset, models.target)
    with pytest.raises(ConfigError, match=r"no column 'question'. Set `column` to one of \['prompt', 'text'\]"):
        rayspec.data.generate(dataset, models.target, column="question")
    with pytest.raises(ConfigError, match=r"Give a ray.data.Dataset"):
        rayspec.data.generate(["a"], models.target)
    with pytest.raises(RequestError, match="no adapter is named 'a'"):
        rayspec.data.generate(dataset, models.target, params=SamplingParams(lora="a"))


@pytest.mark.slow
@pytest.mark.parametrize("prompts", [[[5, 6, 7], [8, 9]], [[5, 6], [8, 9]], [CHAT, CHAT[1:]]])
def test_prompts_and_missing_seeds_that_have_been_through_numpy(models, prompts):
    table = pa.table({"id": [0, 1], "prompt": prompts, "seed": [3, None]})
    dataset = ray.data.from_arrow(table).map_batches(lambda batch: batch)
    answered = rayspec.data.generate(dataset, models.target, params=PARAMS.model_copy(update={"seed": 4}))
    rows = rows_of(answered.drop_columns(["prompt"]))
    expected = [Rig(models.target).one(p, **PARAMS.model_dump() | {"seed": 3 + n}) for n, p in enumerate(prompts)]
    assert [row["token_ids"] for row in rows] == [each.token_ids for each in expected]


@pytest.mark.slow
def test_a_job_that_answers_no_row_fails(models):
    dataset = ray.data.from_items([{"prompt": "long " * 999}] * 3)
    with pytest.raises(Exception, match=r"No row of the dataset was answered.*maximum context length"):
        rayspec.data.generate(dataset, models.target).take_all()
    eventually(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"], 60)


@pytest.mark.slow
def test_a_job_keeps_the_date_on_which_it_was_made(models, monkeypatch, tmp_path):
    template = tmp_path / "dated.jinja"
    template.write_text("{{ strftime_now('%Y-%m-%d') }} {{ messages[0].content }}")
    monkeypatch.setattr(template_dates, "today", lambda: datetime.date(2001, 2, 3))
    dataset = ray.data.from_items([{"id": 0, "prompt": CHAT[:1]}])
    target = {"model": models.target, "chat_template": str(template)}
    (row,) = rows_of(rayspec.data.generate(dataset, target, params=SamplingParams(max_tokens=0, prompt_logprobs=0)))
    prompt = Rig(models.target).encoder.tokenizer.decode([each["token_id"] for each in row["prompt_logprobs"]])
    assert prompt.endswith("-02-03 be brief")
