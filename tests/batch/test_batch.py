import json
import signal
import subprocess

import fsspec
import pytest
from openai.types.responses import Response

from rayspec import ConfigError
from rayspec.batch.job import BatchJob
from rayspec.batch.output import OutputFile
from rayspec.config.settings import build_config
from tests.support import tiny
from tests.support.commands import Started
from tests.support.rig import Rig
from tests.support.waiting import eventually

CHAT = [{"role": "user", "content": "naïve 你好"}]
LINES = [
    {
        "custom_id": "a",
        "method": "POST",
        "url": "/v1/chat/completions",
        "body": {"messages": CHAT, "max_tokens": 9, "seed": 1},
    },
    {"custom_id": "b", "method": "POST", "url": "/v1/completions", "body": {"prompt": "the", "n": 2}},
    {"prompt": "the fox", "max_tokens": 9, "category": "animals"},
    {"prompt": "the fox", "max_tokens": 9, "category": "animals"},
    {"id": 7, "messages": CHAT, "max_tokens": 9},
]
CLEAN = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in LINES)


@pytest.fixture
def batch(cluster, models, tmp_path):
    def run(content, output=tmp_path / "out.jsonl", source=tmp_path / "in.jsonl", **defaults):
        with fsspec.open(str(source), "wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
        BatchJob(str(source), str(output), build_config({"target": models.target}), defaults, []).run(None)
        with fsspec.open(str(output)) as file:
            return [json.loads(line) for line in file]

    return run


def answers(results):
    assert len({each["id"] for each in results}) == len(results)
    return {each["custom_id"]: each["response"]["body"].get("choices") for each in results}


def test_lines_are_answered_and_bad_ones_do_not_sink_the_rest(batch, models):
    bad = {
        '{"prompt": ': "not valid JSON",
        '{"custom_id": "a", "prompt": "x"}': "line 1 has the same custom_id",
        '{"url": "/v1/embeddings", "body": {}}': "/v1/completions",
        '{"prompt": "x", "max_token": 3}': "Did you mean max_tokens?",
        '{"prompt": "x", "max_tokens": 999}': "maximum context length",
        '{"prompt": "x", "model": "other"}': "not served here",
        '{"text": "x"}': "nothing to answer",
    }
    results = sorted(batch(CLEAN + "\n".join(bad)), key=lambda each: each["line"])
    good = answers(results[:5])
    assert list(good) == ["a", "b", "request-3", "request-4", 7]
    assert good["a"][0]["message"]["content"] == Rig(models.target).one(CHAT, temperature=1, seed=1, max_tokens=9).text
    assert len(good["b"]) == 2 and good["request-3"] != good["request-4"]
    assert (results[2]["extra"], results[2]["error"], results[2]["response"]["status_code"]) == (
        {"category": "animals"},
        None,
        200,
    )
    for number, (result, message) in enumerate(zip(results[5:], bad.values(), strict=True), 6):
        assert result["error"]["message"].startswith(f"line {number}: ") and message in result["error"]["message"]


@pytest.mark.slow
def test_a_responses_line_gets_the_tokens_of_its_chat(batch):
    body = {"input": CHAT, "max_output_tokens": 9, "seed": 1}
    lines = [LINES[0], {"url": "/v1/responses", "body": body}, {"body": body | {"previous_response_id": "r"}}]
    results = sorted(batch("\n".join(map(json.dumps, lines))), key=lambda each: each["line"])
    chat, response, _ = (each["response"]["body"] for each in results)
    assert Response.model_validate(response).output_text == chat["choices"][0]["message"]["content"]
    assert "stores nothing" in results[2]["error"]["message"]


@pytest.mark.slow
def test_any_way_of_saving_the_file_asks_for_the_same_results(batch, tmp_path):
    clean = batch(CLEAN)
    assert answers(batch(json.dumps(LINES, indent=1).encode("utf-16"), tmp_path / "other.jsonl")) == answers(clean)
    for saved in CLEAN.encode("utf-8-sig"), CLEAN.replace("\n", "\r\n\r\n"), CLEAN.encode("utf-16-be"), CLEAN.rstrip():
        assert [each["response"] for each in batch(saved)] == [each["response"] for each in clean]  # none is run again


@pytest.mark.slow
def test_a_rerun_repairs_a_torn_line_and_answers_a_corrected_one_on_a_store_too(batch):
    source = "memory://batch/in.jsonl"
    output = "memory://batch/out.jsonl"
    first = batch(CLEAN + '{"custom_id": "late"}', output, source)
    store = fsspec.filesystem("memory")
    store.pipe(output, store.cat(output)[:-40])
    second = batch(CLEAN + '{"custom_id": "late", "prompt": "x", "max_tokens": 2}', output, source)
    assert second[:4] == [each for each in first if not each["error"]][:4]
    assert answers(second) == answers(first) | {"late": answers(second)["late"]} and answers(second)["late"]


def test_an_unrelated_file_is_never_touched(batch, tmp_path):
    output = tmp_path / "out.jsonl"
    batch(CLEAN)
    ours = output.read_bytes()
    later = ours.replace(b'"version": 2', b'"version": 99')
    cases = [
        (ours, '{"prompt": "new"}', {}),
        (ours, CLEAN, {"seed": 1}),
        (later, CLEAN, {}),
        (b"my notes", CLEAN, {}),
        (CLEAN.encode(), CLEAN, {}),
    ]
    for content, lines, defaults in cases:
        output.write_bytes(content)
        with pytest.raises(ConfigError, match="choose another name"):
            batch(lines, **defaults)
        assert output.read_bytes() == content
    with pytest.raises(ConfigError, match="is the input"):
        batch(CLEAN, tmp_path / "in.jsonl")
    held = OutputFile(str(output), "elsewhere")
    with pytest.raises(ConfigError, match="Another run"):
        batch(CLEAN)
    held.close()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n", "it is empty"),
        ("prompt,id\nhi,1\n", "line 1: not valid JSON"),
        ('{"prompt": "a", "model": "m"}', "--served-model-name m"),
    ],
)
def test_a_file_with_nothing_to_answer_is_refused_before_loading(batch, tmp_path, content, message):
    with pytest.raises(ConfigError, match=message):
        batch(content)
    assert not (tmp_path / "out.jsonl").exists()


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_undisturbed_results(batch, models, tmp_path):
    lines = "".join(json.dumps({"prompt": f"line {n}", "max_tokens": 40}) + "\n" for n in range(200))
    expected = answers(batch(lines))
    output = tmp_path / "killed.jsonl"
    arguments = tmp_path / "in.jsonl", output, "--target", models.target, "--set", "scheduler.max_running=2"
    with Started("batch", *arguments, stderr=subprocess.DEVNULL) as command:
        eventually(lambda: output.exists() and output.stat().st_size > 5000, 120)
        command.family()
        command.process.send_signal(signal.SIGKILL)
    kept = output.read_bytes()
    assert kept.count(b"\n") < 200
    assert answers(batch(lines, output)) == expected and output.read_bytes().startswith(kept[: kept.rindex(b"\n")])


@pytest.mark.slow
def test_results_follow_their_lines_when_one_is_inserted(batch):
    lines = ['{"prompt": "a", "max_tokens": 2}', '{"prompt": "b", "temperature": -1}', '{"prompt": "c", "id": "x"}']
    batch("\n".join(lines))
    lines.insert(0, '{"prompt": "new", "max_tokens": 2}')
    results = sorted(batch("\n".join(lines)), key=lambda each: each["line"])
    assert [(e["line"], e["custom_id"]) for e in results] == [
        (1, "request-1"),
        (2, "request-2"),
        (3, "request-3"),
        (4, "x"),
    ]
    assert results[2]["error"]["message"].startswith("line 3: temperature")


@pytest.mark.slow
def test_the_shapes_of_data_sets_and_their_stray_columns(batch, tmp_path, caplog):
    same = {"max_tokens": 5, "seed": 1}
    lines = [
        {"id": 1, "messages": CHAT, "score": float("nan"), "system": "Be brief.", "prediction": 0.5, **same},
        {"custom_id": "no url", "body": {"messages": CHAT, **same}},
        {"id": "both", "prompt": "a copy", "messages": CHAT, "max_new_tokens": 3, **same},
        {"id": "chat as prompt", "prompt": CHAT, "prediction": "Hello", **same},
        {"id": 1, "prompt": "again"},
    ]
    *chats, repeated = sorted(batch("\n".join(map(json.dumps, lines))), key=lambda each: each["line"])
    assert len({each["response"]["body"]["choices"][0]["message"]["content"] for each in chats}) == 1
    assert chats[0]["extra"]["score"] is None and "NaN" not in (tmp_path / "out.jsonl").read_text()
    assert chats[0]["extra"]["prediction"] == 0.5 and "prediction" not in chats[3]["extra"]
    assert chats[2]["extra"]["prompt"] == "a copy" and repeated["error"]["code"] == "duplicate_custom_id"
    assert "line 1: system is no option" in caplog.text and "line 3: max_new_tokens is no option" in caplog.text


def test_a_run_with_other_weights_is_refused_and_changes_nothing(cluster, tmp_path):
    source = tmp_path / "in.jsonl"
    output = tmp_path / "out.jsonl"

    def run(seed, content):
        source.write_text(content)
        config = build_config({"target": tiny.save(tiny.model(seed), tmp_path / "model")})
        BatchJob(str(source), str(output), config, {"max_tokens": 2}, []).run(None)

    run(0, '{"prompt": "a"}\n')
    before = output.read_bytes()
    with pytest.raises(ConfigError, match="holds answers with the fingerprint fp_"):
        run(1, '{"prompt": "b"}\n{"prompt": "a"}\n')
    assert output.read_bytes() == before
