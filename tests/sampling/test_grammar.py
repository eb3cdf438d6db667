import re

import pytest

from rayspec import RequestError, SamplingParams
from rayspec.sampling import sampler as sampling
from rayspec.sampling.grammar import Grammar
from tests.support import tiny
from tests.support.rig import Rig, answer

PATTERN = r"(fox|[0-9]{2,5}|你好)( (fox|dog|[a-f]{3})){4,9}\."
STRUCTURES = [{"regex": PATTERN}, {"json_object": True}, {"grammar": 'root ::= "(" root ")" | [a-z]+'}, None]
PARAMS = [
    SamplingParams(seed=n // 8, max_tokens=80, logprobs=1, structured_outputs=STRUCTURES[n % 4]) for n in range(24)
]


@pytest.mark.parametrize("drafter", ["good", "target", "junk"])
def test_a_grammar_is_exact_under_speculation_and_preemption(models, drafter):
    prompts = ["the fox"] * 24  # equal prompts and seeds share a matcher
    plain = Rig(models.target, max_running=1).generate(prompts, PARAMS)
    outputs = Rig(models.target, getattr(models, drafter), blocks=16).generate(prompts, PARAMS)
    assert [answer(output) for output in outputs] == [answer(output) for output in plain]
    assert all(re.fullmatch(PATTERN, output.text) and output.finish_reason == "stop" for output in outputs[::4])
    assert sum(output.stats.preemptions for output in outputs) > 0
    if drafter == "target":
        assert all(output.stats.accepted_tokens == output.stats.drafted_tokens for output in outputs)


@pytest.mark.parametrize(
    "options",
    [
        {"speculation": {"overlap": "none"}, "blocks": 16},
        {"speculation": {"overlap": "batches"}},
        {"speculation": {"overlap": "ahead"}},
        {"reward": {"model": "target", "threshold": 0.2, "longest_step": 6}},
    ],
    ids=["none", "batches", "ahead", "reward"],
)
def test_masks_that_overrun_a_steps_budget_are_deferred_and_no_answer_changes(models, monkeypatch, options):
    scored = {"logprobs": None} if "reward" in options else {"prompt_logprobs": 0}
    params = [each.model_copy(update={"max_tokens": 20} | scored) for each in PARAMS[:12]]
    prompts = ["the fox " * n for n in range(1, 13)]
    expected = Rig(models.target, models.good, **options).generate(prompts, params)

    rig = Rig(models.target, models.good, **options)
    masks = []
    most = []
    forbidden = Grammar.forbidden
    verify = rig.target.run
    monkeypatch.setattr(sampling, "_MASK_SECONDS", 0)
    monkeypatch.setattr(Grammar, "forbidden", lambda *arguments: masks.append(0) or forbidden(*arguments))
    rig.target.run = lambda *work: (masks.clear(), verify(*work), most.append(len(masks)))[1]
    assert [*map(answer, rig.generate(prompts, params))] == [*map(answer, expected)] and max(most) == 1


def test_allowed_tokens_and_bad_words(models):
    rig = Rig(models.target, models.good)
    a, b = rig.encoder.tokenizer.convert_tokens_to_ids(["X", "Y"])
    options = {"allowed_token_ids": [a, b], "temperature": 9, "max_tokens": 60}
    free = rig.one("the", **options)
    limited = rig.one("the", bad_words=["XX", "YYY"], **options)
    assert set(free.text) == set(limited.text) == {"X", "Y"} and tiny.END not in free.token_ids
    assert "XX" in free.text and not re.search("XX|YYY", limited.text)


@pytest.mark.parametrize("structure", [{}, {"regex": "a", "choice": ["a"]}, {"jsno": {}}, {"json": "{"}, {"json": "3"}])
def test_a_wrong_structure_is_refused(models, structure):
    with pytest.raises(RequestError, match=r"structured_outputs|schema"):
        Rig(models.target).one("a", structured_outputs=structure)
