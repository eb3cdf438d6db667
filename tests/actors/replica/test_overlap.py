"""Overlap on real actors."""

import json

import pytest

from rayspec import ConfigError, Engine, SamplingParams
from tests.support.rig import SMALL, Rig, answer

PROMPTS = ["1, 2, 3,", "def fib(n):", "Once upon a time", "The capital of"]
PARAMS = SamplingParams(temperature=0.7, seed=1, max_tokens=24, ignore_eos=True, logprobs=1)


@pytest.mark.parametrize(("overlap", "prompts"), [("none", PROMPTS), ("batches", PROMPTS), ("ahead", PROMPTS[:1])])
@pytest.mark.slow
def test_the_trace_shows_whether_drafting_and_verifying_ran_at_the_same_time(cluster, tmp_path, overlap, prompts):
    speculation = {"policy": "constant", "length": 3, "overlap": overlap}
    path = tmp_path / "trace.json"
    target = {"model": SMALL, "kv_cache_tokens": 1024}
    draft = {"model": SMALL, "placement": "dedicated"}
    with Engine(target, draft, speculation=speculation, trace=path, progress=False) as engine:
        outputs = engine.generate(prompts, PARAMS)
    assert [answer(each) for each in outputs] == [answer(each) for each in Rig(SMALL).generate(prompts, PARAMS)]
    assert (outputs[0].stats.ahead_hits > 0) == (overlap == "ahead")

    events = json.loads(path.read_text())["traceEvents"]
    drafts, checks = (
        [(e["ts"], e["ts"] + e["dur"]) for e in events if e["name"].startswith(n)] for n in ("draft", "verify")
    )
    shared = sum(max(0, min(a[1], b[1]) - max(a[0], b[0])) for a in drafts for b in checks)
    assert drafts and checks and any(each["name"] == "idle" for each in events)
    assert (shared > 0) == (overlap != "none")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"draft": {"placement": "colocated"}, "speculation": {"overlap": "ahead"}}, "a device of its own"),
        ({"draft": "ngram", "speculation": {"policy": "svip"}}, "entropy"),
        ({"speculation": {"entropy_threshold": 2}}, "policy=svip"),
        ({"trace": "README.md"}, "Choose another name"),
    ],
)
def test_what_cannot_be_honoured_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        Engine(**settings)
