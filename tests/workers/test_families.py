"""Every family and weight format gives the bits of plain decoding under speculation, batching, chunking and caching."""

from random import Random

import pytest

from rayspec import Engine, SamplingParams
from rayspec.frontend.outputs import join
from tests.models.test_decoder import WHOLE_GROUPS
from tests.support import tiny
from tests.support.families import NEWER, SHAPES
from tests.support.packing import SCALED, save_mxfp4, save_scaled
from tests.support.rig import Rig, answer

_random = Random(0)
_stem = [_random.randrange(3, 331) for _ in range(200)]
PROMPTS = [_stem[:length] + [number + 3] * 5 for number, length in enumerate((200, 0, 70, 200, 75, 1, 130, 66))]
PARAMS = [SamplingParams(max_tokens=30, seed=n, logprobs=2, temperature=n % 2, ignore_eos=True) for n in range(8)]
_QUICK = ("granite4", "gemma4_edge", "gemma4_moe", "qwen3_5", "mxfp4", "fp8_block")


def checkpoint(name, folder):
    if name in SCALED:
        return save_scaled(tiny.model(**WHOLE_GROUPS), folder, name)[0]
    if name == "mxfp4":
        return save_mxfp4(tiny.model(**SHAPES["gpt_oss"] | WHOLE_GROUPS), folder)[0]
    return tiny.save(tiny.model(**SHAPES[name]), folder)


def plain_decoding(model, params=PARAMS, **options):
    return [*map(answer, Rig(model, prefix_cache=False, max_running=1, **options).generate(PROMPTS, params))]


def with_predictions(rig, plain):
    """Run with predictions that are right but for every seventh token, as no drafter here has recurrent layers."""
    requests = [
        rig.encoder.make_request(prompt, params, prompt) for prompt, params in zip(PROMPTS, PARAMS, strict=True)
    ]
    for request, (tokens, *_) in zip(requests, plain, strict=True):
        request.sampling.prediction = [5 if index % 7 == 6 else token for index, token in enumerate(tokens)]
    return [join(pieces) for pieces in rig.run(requests)]


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in _QUICK else pytest.mark.slow) for name in (*NEWER, *SCALED, "mxfp4")],
)
def test_drafts_batches_chunks_and_the_prefix_cache_change_no_bit(tmp_path, models, name):
    plain = plain_decoding(model := checkpoint(name, tmp_path))
    recurrent = name.startswith("qwen3_5")
    draft = models.junk if recurrent else model
    for options in {"prompt_chunk": 23, "max_running": 3}, {"speculation": {"tree": not recurrent}, "blocks": 30}:
        rig = Rig(model, draft, int8=True, **options)
        outputs = rig.generate(PROMPTS, PARAMS) + with_predictions(rig, plain)
        assert [*map(answer, outputs)] == plain * 2
        drafted, accepted, cached = (
            sum(getattr(each.stats, f"{kind}_tokens") for each in outputs) for kind in ("drafted", "accepted", "cached")
        )
        assert 50 < accepted < drafted and cached >= 64


@pytest.mark.parametrize(
    ("name", "kv_cache_dtype"),
    [
        ("qwen3_5", "int8"),
        pytest.param("gemma4_edge", "auto", marks=pytest.mark.slow),
        pytest.param("gemma4_edge", "int8", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"replicas": 1, "prefill_replicas": 1}, id="transfer"),
        pytest.param(
            {"scheduler": {"max_running": 3}, "routing": {"head_start": 4}}, id="swap", marks=pytest.mark.slow
        ),
    ],
)
def test_pages_move_with_a_requests_kv(cluster, tmp_path, name, kv_cache_dtype, settings):
    # For a swap, requests that start together must outgrow the cache. Later ones may come too late to pause any.
    params = [each.model_copy(update={"max_tokens": 30 if "replicas" in settings else 150}) for each in PARAMS]
    model = checkpoint(name, tmp_path)
    plain = plain_decoding(model, params, kv_cache_dtype=kv_cache_dtype)
    target = {"model": model, "kv_cache_dtype": kv_cache_dtype, "kv_cache_tokens": 400, "threads": 1}
    with Engine(target, "suffix", progress=False, **settings) as engine:
        outputs = engine.generate(PROMPTS, params) + engine.generate(PROMPTS, params)
    assert [*map(answer, outputs)] == plain * 2
    assert sum(each.stats.accepted_tokens for each in outputs) > 50
    assert "prefill_replicas" in settings or sum(each.stats.preemptions for each in outputs)
