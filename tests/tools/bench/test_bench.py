import asyncio
import json
import operator

import pytest
from aiohttp import test_utils, web

from rayspec import ConfigError, SamplingParams
from rayspec.tools.bench import runner
from rayspec.tools.bench.assisted import TransformersSubject
from rayspec.tools.bench.subjects import ServerSubject
from rayspec.tools.simulation.profile import read_profile
from rayspec.tools.variants import parse_variants
from rayspec.tools.workload import read_prompts
from tests.support.commands import invoke, run
from tests.support.rig import Rig


@pytest.fixture
def prompts(tmp_path):
    lines = [{"category": category, "prompt": f"{category} {number}"} for category in "ab" for number in range(3)]
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return tmp_path / "prompts.jsonl"


def test_a_limit_spreads_over_categories(prompts):
    assert [chat[0]["content"] for chat in read_prompts(prompts, 3)] == ["a 0", "b 0", "a 1"]


def test_a_line_without_a_prompt_is_named(prompts):
    prompts.write_text('{"prompt": "a"}\n{"question": "b"}\n')
    with pytest.raises(ConfigError, match="line 2: no prompt"):
        read_prompts(prompts, None)


def test_variants_that_differ_only_in_speculation_share_an_engine():
    short, long, other = parse_variants(["a: speculation.length=1", "b", "c: draft.model=none"], {})
    assert short.host == long.host != other.host
    with pytest.raises(ConfigError, match="needs a name"):
        parse_variants(["draft.model=none"], {})


@pytest.mark.parametrize(
    ("variant", "base"),
    [("a: lora.sql=folder", {}), ("a", {"lora.sql": "folder"}), ("a: transformers", {"lora.b": "c"})],
)
def test_adapters_are_refused_since_no_request_would_use_them(variant, base):
    with pytest.raises(ConfigError, match="Remove the lora settings"):
        parse_variants([variant], base)


def test_a_variant_that_moves_the_drafter_inherits_only_the_settings_that_still_apply():
    draft = {"model": "a/b", "revision": "v1", "placement": "pool", "replicas": 2, "accelerator_type": "L4"}
    base = {"draft": draft, "replicas": 2, "speculation": {"overlap": "batches", "tree": True}}
    moves = "draft=none", "draft.model=ngram", "draft.placement=colocated", "draft.placement=dedicated", ""
    configs = [each.config for each in parse_variants([f"v{n}: {move}" for n, move in enumerate(moves)], base)]
    assert [(c.draft.replicas, c.draft.accelerator_type, c.speculation.overlap, c.draft.revision) for c in configs] == [
        (None, None, "auto", None),
        (None, None, "auto", None),
        (None, None, "auto", "v1"),
        (None, "L4", "batches", "v1"),
        (2, "L4", "batches", "v1"),
    ]
    with pytest.raises(ConfigError, match="replicas is the size of a pool"):
        parse_variants(["a: draft.placement=dedicated draft.replicas=2"], base)


@pytest.mark.slow
def test_bench_prints_a_table_and_writes_json(models, prompts, tmp_path):
    output = tmp_path / "results.json"
    pair = (
        "--target",
        models.target,
        "--draft",
        models.good,
        "--set",
        "speculation.policy=constant",
        "--profile",
        tmp_path / "profile.json",
    )
    result = invoke(
        "bench", prompts, *pair, "--concurrency", "1,3", "--max-tokens", 24, "--ignore-eos", "--output", output
    )
    assert "first token ms" in result.stdout and "tokens a round" in result.stdout, result.stderr
    rows = json.loads(output.read_text())["results"]
    assert [(row["variant"], row["concurrency"]) for row in rows] == [
        (variant, concurrency) for concurrency in (1, 3) for variant in ("plain", "speculative")
    ]
    assert all(row["generated_tokens"] == 6 * 24 and row["same_text"] == 1 for row in rows)
    assert rows[0]["tokens_per_round"] == 1 < rows[1]["tokens_per_round"]
    guesses = read_profile(tmp_path / "profile.json").guesses
    assert rows[1]["acceptance"] < sum(map(operator.mul, guesses.shares, guesses.acceptance)) < 1


@pytest.mark.slow
@pytest.mark.parametrize("reuses", [False, True])
def test_a_repeat_finds_its_prompt_cached_only_if_the_plan_reuses_prefixes(models, reuses):
    variants = parse_variants(["a"], {"target": {"model": models.target}, "draft": "none"})
    chat = [{"role": "user", "content": "hello there " * 10}]
    params = SamplingParams(max_tokens=2)
    (measured,) = runner.run(runner.Plan(variants, [chat], [1], params, 2, False, None, reuses_prefixes=reuses))
    assert (measured.answers[1].stats.cached_tokens > 0) == reuses


def test_a_server_gets_no_empty_cache_salt_which_vllm_would_refuse():
    body = ServerSubject("http://127.0.0.1:1")._body
    assert not {"cache_salt", "cache_prompt"} & body([], SamplingParams()).keys()
    assert body([], SamplingParams(cache_salt="a")).items() >= {"cache_salt": "a", "cache_prompt": False}.items()


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
def test_a_servers_first_token_may_be_reasoning(field):
    async def list_models(request):
        return web.json_response({"data": [{"id": "model"}]})

    async def complete(request):
        chunks = [
            {"choices": [{"delta": {field: "Hm."}}]},
            {"choices": [{"delta": {"content": "Yes."}}], "usage": {"prompt_tokens": 1, "completion_tokens": 2}},
        ]
        return web.Response(text="".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks))

    async def ask():
        app = web.Application()
        app.add_routes([web.get("/v1/models", list_models), web.post("/v1/chat/completions", complete)])
        async with test_utils.TestServer(app, host="127.0.0.1") as server:
            return await ServerSubject(f"http://127.0.0.1:{server.port}").answer([], SamplingParams())

    answer = asyncio.run(ask())
    assert answer.text == "Hm.Yes."
    assert answer.stats.first_token_seconds < answer.stats.total_seconds


def test_bench_overwrites_no_other_file(prompts):
    assert "is not a rayspec-bench file" in run("bench", prompts, "--output", prompts).stderr


def test_transformers_is_a_baseline_with_and_without_its_assistant(models):
    base = {"target": {"model": models.target, "dtype": "float32"}, "draft": models.good}
    plain, assisted = parse_variants(["a: transformers draft.model=none", "b: transformers speculation.length=3"], base)
    chat = [{"role": "user", "content": "hello"}]
    params = SamplingParams(temperature=0, max_tokens=30)
    one, other = (asyncio.run(TransformersSubject(each.config).answer(chat, params)) for each in (plain, assisted))
    assert one.text == other.text == Rig(models.target, dtype="float32").generate([chat], params)[0].text
    assert one.stats.tokens_per_round == 1 < other.stats.tokens_per_round
    with pytest.raises(ConfigError, match="cannot honour replicas"):
        parse_variants(["a: transformers replicas=2"], base)
