"""Speculation changes no token and no logprob, by a single bit."""

from collections import Counter
from random import Random

import numpy as np
import pytest
import torch
from scipy import stats
from transformers import AutoModelForCausalLM

from rayspec import SamplingParams
from rayspec.speculation.proposers.passes import MultiStepOutput
from tests.models.test_decoder import WHOLE_GROUPS
from tests.support import gguf_files, tiny
from tests.support.builds import BUILDS, SLOW_BUILDS, built
from tests.support.cases import grid
from tests.support.fake_models import assert_all_free
from tests.support.packing import save_quantized
from tests.support.rig import Rig, answer

SETTINGS = [
    {"temperature": 0},
    {"temperature": 0.9},
    {"temperature": 1.2, "top_k": 20, "top_p": 0.9, "min_p": 0.02},
    {"temperature": 0, "repetition_penalty": 1.3, "prompt_logprobs": 2},
    {"temperature": 0.7, "frequency_penalty": 1, "presence_penalty": 0.5, "logit_bias": {40: 6}, "min_tokens": 9},
]
DRAFTERS = ["good", "target", "junk"]
_random = Random(0)
_stem = [_random.randrange(3, 331) for _ in range(50)]
PROMPTS = [_stem[: _random.randrange(50)] + [_random.randrange(3, 331)] * _random.randint(1, 9) for _ in range(30)]
PARAMS = [SamplingParams(max_tokens=64, seed=n, logprobs=3, **SETTINGS[n % 5]) for n in range(30)]


@pytest.fixture(scope="module")
def plain(models):
    """Each request alone, unchunked, on a cold cache."""
    rig = Rig(models.target, prefix_cache=False, max_running=1)
    return [answer(output) for output in rig.generate(PROMPTS, PARAMS)]


@pytest.fixture(params=DRAFTERS)
def drafter(request, models):
    return getattr(models, request.param)


@pytest.mark.parametrize(
    ("drafter", "length", "at_once"),
    grid(DRAFTERS, [1, 4, 8], [1, 8], quick=[("good", 4, 1), ("good", 8, 8), ("target", 8, 8), ("junk", 1, 8)]),
    indirect=["drafter"],
)
def test_any_drafter_length_and_batch(models, plain, drafter, length, at_once):
    outputs = Rig(models.target, drafter, length, int8=length == 4, max_running=at_once).generate(PROMPTS, PARAMS)
    assert [answer(output) for output in outputs] == plain
    assert sum(output.stats.drafted_tokens for output in outputs) > 500


@pytest.mark.parametrize(
    ("policy", "overlap"),
    grid(
        ["auto", "constant", "heuristic", "svip"],
        ["auto", "none", "batches", "ahead"],
        quick=[("auto", "auto"), ("constant", "ahead"), ("svip", "batches")],
    ),
)
def test_any_policy_and_overlap(models, plain, policy, overlap):
    speculation = {"policy": policy, "overlap": overlap, "lookups": ("ngram",) * (policy == "auto"), "token_budget": 9}
    for limits in {"max_running": 2}, {"blocks": 14, "prompt_chunk": 24}:
        rig = Rig(models.target, models.good, None, speculation=speculation, **limits)
        assert [answer(output) for output in rig.generate(PROMPTS, PARAMS)] == plain
        assert rig.scheduler.totals.drafts > 0


@pytest.mark.parametrize("drafter", [pytest.param("good", marks=pytest.mark.slow), "target"], indirect=True)
def test_a_draft_made_ahead_is_the_draft_that_would_have_been_made(models, drafter):
    serial, ahead = (
        Rig(models.target, drafter, 3, speculation={"overlap": overlap}, max_running=1).generate(PROMPTS, PARAMS)
        for overlap in ("none", "ahead")
    )
    assert [each.stats.accepted_tokens for each in ahead] == [each.stats.accepted_tokens for each in serial]
    hits, rounds = (sum(getattr(each.stats, key) for each in ahead) for key in ("ahead_hits", "ahead_rounds"))
    assert hits == rounds > 100 if drafter == models.target else 0 < hits < rounds


@pytest.mark.parametrize(
    ("drafter", "policy", "overlap"),
    grid(
        DRAFTERS,
        ["auto", "constant", "heuristic", "svip"],
        ["none", "batches"],
        quick=[("good", "constant", "none"), ("good", "auto", "batches")],
    ),
    indirect=["drafter"],
)
def test_any_tree(models, plain, drafter, policy, overlap):
    speculation = {"policy": policy, "overlap": overlap, "tree": True, "entropy_threshold": 9}
    for length, limits in (31, {"max_running": 4}), (9, {"blocks": 14, "prompt_chunk": 24}):
        rig = Rig(models.target, drafter, length, speculation=speculation, **limits)
        assert [answer(output) for output in rig.generate(PROMPTS, PARAMS)] == plain
        assert rig.scheduler.totals.drafted_tokens > 0


def test_a_tree_has_more_accepted_than_a_chain_of_its_size(models):
    chains, trees = (
        Rig(models.target, models.good, 12, speculation={"tree": tree}).generate(PROMPTS, PARAMS)
        for tree in (False, True)
    )
    assert sum(each.stats.rounds for each in trees) < 0.95 * sum(each.stats.rounds for each in chains)


def test_a_trees_nodes_follow_grammars_and_bad_words_by_their_own_paths(models):
    logits_processors = [
        {"structured_outputs": {"regex": "([a-m]{2}[n-z]{1,3} ){9}"}},
        {"bad_words": ["ab", "e t", "an"]},
    ]
    params = [
        SamplingParams(max_tokens=40, seed=n, logprobs=2, frequency_penalty=0.5, **logits_processors[n % 2])
        for n in range(8)
    ]
    outputs = Rig(models.target, models.good, 20, speculation={"tree": True}).generate(PROMPTS[:8], params)
    assert [*map(answer, outputs)] == [*map(answer, Rig(models.target).generate(PROMPTS[:8], params))]
    assert sum(each.stats.accepted_tokens for each in outputs[::2]) > 40


def test_bfloat16_activations_are_as_exact_and_have_tokens_of_their_own(models):
    def answers(draft=None, activations="bfloat16", **options):
        rig = Rig(models.target, draft, 12, dtype="bfloat16", activations=activations, **options)
        return [answer(output) for output in rig.generate(PROMPTS, PARAMS)]

    alone = answers(prefix_cache=False, max_running=1)
    assert answers(models.good, int8=True, prompt_chunk=7) == alone
    assert answers(models.good, speculation={"tree": True}, blocks=14) == alone
    assert answers(activations="float32") != alone


def test_an_int8_cache_is_as_exact_and_has_tokens_of_its_own(models, plain):
    def outputs(draft=None, **options):
        return Rig(models.target, draft, 12, kv_cache_dtype="int8", **options).generate(PROMPTS[:15], PARAMS[:15])

    alone = [*map(answer, outputs(prefix_cache=False, max_running=1))]
    assert [*map(answer, outputs(models.good, prompt_chunk=7))] == alone
    preempted = outputs(models.good, speculation={"tree": True}, blocks=14)
    assert [*map(answer, preempted)] == alone
    assert sum(output.stats.preemptions for output in preempted) > 0
    assert alone != plain[:15]


@pytest.mark.parametrize("kind", ["gguf", "int4", "gptq"])
def test_int8_activations_are_as_exact_and_have_tokens_of_their_own(models, tmp_path, kind):
    quantize = "none"
    if kind == "gguf":
        target = drafter = gguf_files.wide_llama(tmp_path / "model.gguf", gguf_files.like_q4_k_m)
    elif kind == "gptq":
        target, drafter = save_quantized(tiny.model(**WHOLE_GROUPS), tmp_path, "gptq", reordered=True)
    else:
        target = models.target
        drafter = models.good
        quantize = "int4"

    def outputs(draft=None, activations="int8", **options):
        return Rig(target, draft, 12, activations=activations, quantize=quantize, **options).generate(
            PROMPTS[:15], PARAMS[:15]
        )

    alone = [*map(answer, outputs(prefix_cache=False, max_running=1))]
    for drafted in outputs(drafter, prompt_chunk=7), outputs(drafter, speculation={"tree": True}, blocks=14):
        assert [*map(answer, drafted)] == alone
        assert sum(output.stats.accepted_tokens for output in drafted) > 50
    assert [*map(answer, outputs(activations="float32"))] != alone


@pytest.mark.slow
@pytest.mark.parametrize("build", [name for name in BUILDS | SLOW_BUILDS if name not in ("native", "portable")])
def test_int8_activations_give_the_same_answers_on_every_instruction_set(tmp_path, monkeypatch, build):
    """The portable build is left out. It has no fused multiply-adds, so it has a fingerprint of its own."""

    def answers(name, draft=False, **options):
        model = gguf_files.wide_llama(tmp_path / f"{name}.gguf", gguf_files.like_q4_k_m)
        monkeypatch.setattr("tests.support.rig.best_kernels", lambda plan, _: built(name, activations="int8"))
        rig = Rig(model, model if draft else None, 8, **options)
        return [answer(output) for output in rig.generate(PROMPTS[:4], PARAMS[:4])]

    assert answers(build, draft=True, speculation={"tree": True}, prompt_chunk=20) == answers("native")


def test_a_gguf_targets_own_mtp_head_drafts_for_it():
    model = gguf_files.recorded("qwen3_5")
    drafted = Rig(model, "mtp", 3, activations="int8").generate(PROMPTS[:5], PARAMS[:5])
    assert [*map(answer, drafted)] == [*map(answer, Rig(model, activations="int8").generate(PROMPTS[:5], PARAMS[:5]))]
    assert sum(output.stats.drafted_tokens for output in drafted) > 0


def test_lookup_needs_no_model(models):
    params = SamplingParams(temperature=0, max_tokens=80, allowed_token_ids=[50, 51, 52], logprobs=1)
    outputs = Rig(models.target, speculation={"lookups": ("ngram",)}).generate(PROMPTS, params)
    assert [answer(each) for each in outputs] == [answer(each) for each in Rig(models.target).generate(PROMPTS, params)]
    assert sum(each.stats.accepted_tokens for each in outputs) > 300


@pytest.mark.parametrize("chunk", [pytest.param(1, marks=pytest.mark.slow), 7, 16])
def test_any_chunking_cold_and_cached(models, plain, chunk):
    rig = Rig(models.target, models.good, prompt_chunk=chunk)
    cold = rig.generate(PROMPTS, PARAMS)
    cached = rig.generate(PROMPTS, PARAMS)
    assert [answer(output) for output in cold] == [answer(output) for output in cached] == plain
    assert sum(output.stats.cached_tokens for output in cached) > sum(output.stats.cached_tokens for output in cold)


@pytest.mark.parametrize(
    ("drafter", "prefix_cache"),
    grid(DRAFTERS, [False, True], quick=[("good", True), ("target", False)]),
    indirect=["drafter"],
)
def test_preemption(models, plain, drafter, prefix_cache):
    rig = Rig(models.target, drafter, blocks=14, prompt_chunk=24, prefix_cache=prefix_cache)
    outputs = rig.generate(PROMPTS, PARAMS)
    assert [answer(output) for output in outputs] == plain
    assert sum(output.stats.preemptions for output in outputs) > 0
    assert_all_free(rig.executor, rig.workers)


def test_a_model_that_drafts_for_itself_is_always_accepted(models):
    """A drafter that is off by a position in its noise or its penalties only gets slower, so check here."""
    for output in Rig(models.target, models.target, 5).generate(PROMPTS, PARAMS):
        assert output.stats.accepted_tokens == output.stats.drafted_tokens
        assert output.stats.drafted_tokens or len(output.token_ids) < 3


def test_unseeded_requests_differ_and_replay_from_their_reported_seed(models, plain):
    unseeded = SamplingParams(max_tokens=30, ignore_eos=True)
    rig = Rig(models.target, models.good)
    *seeded, one, other = rig.generate(PROMPTS[:5] + [PROMPTS[0]] * 2, [*PARAMS[:5], unseeded, unseeded])
    assert [answer(output) for output in seeded] == plain[:5]
    assert one.token_ids != other.token_ids and len(set(one.token_ids)) > 10
    assert rig.one(PROMPTS[0], max_tokens=30, ignore_eos=True, temperature=1, seed=one.seed).token_ids == one.token_ids


def test_a_drafted_end_token_ends_nothing(models, plain):
    class AlwaysEnd:
        asynchronous = False
        prefill = keep = lambda *_: None

        def draft(self, burst):
            return MultiStepOutput(*(np.full((1, len(burst.left)), each) for each in (tiny.END, 1.0, 0.0, -1)))

    assert [answer(output) for output in Rig(models.target, AlwaysEnd()).generate(PROMPTS, PARAMS)] == plain


def test_a_drafter_with_a_shorter_context_just_stops_drafting(models):
    prompts = [_stem, _stem * 2]
    params = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)
    expected = Rig(models.target).generate(prompts, params)
    inside, beyond = Rig(models.target, models.good, draft_positions=64).generate(prompts, params)
    assert [answer(inside), answer(beyond)] == [answer(output) for output in expected]
    assert inside.stats.drafted_tokens > 0 == beyond.stats.drafted_tokens


def test_a_prefix_hit_restores_the_drafters_cache_too(models):
    rig = Rig(models.target, models.good)
    first, second = (rig.one(_stem * 6, max_tokens=60, ignore_eos=True) for _ in range(2))
    assert (first.stats.cached_tokens, second.stats.cached_tokens) == (0, 288)
    assert answer(first) == answer(second)
    assert first.stats.accepted_tokens == second.stats.accepted_tokens > 10


@pytest.mark.parametrize("drafter", ["good", "junk"], indirect=True)
def test_samples_follow_the_targets_distribution(models, drafter):
    """The joint law of tokens 2 and 3. Token 1 comes from the prompt pass and proves nothing."""
    oracle = AutoModelForCausalLM.from_pretrained(models.target, dtype=torch.float32)
    prompt = PROMPTS[0]
    seeds = 3000
    paths = {(): 1.0}
    for _ in range(3):
        with torch.no_grad():
            best = oracle(torch.tensor([prompt + list(path) for path in paths])).logits[:, -1].div(1.5).topk(4)
        paths = {
            (*path, token): chance * step
            for (path, chance), tokens, steps in zip(paths.items(), best.indices, best.values.softmax(1), strict=True)
            for token, step in zip(tokens.tolist(), steps.tolist(), strict=True)
        }
    params = [
        SamplingParams(temperature=1.5, top_k=4, max_tokens=4, ignore_eos=True, seed=seed) for seed in range(seeds)
    ]
    outputs = Rig(models.target, drafter).generate([prompt] * seeds, params)
    counts = Counter(tuple(output.token_ids[:3]) for output in outputs)
    assert set(counts) <= set(paths)
    scale = seeds / sum(paths.values())
    assert stats.chisquare([counts[path] for path in paths], [scale * p for p in paths.values()]).pvalue > 0.001
