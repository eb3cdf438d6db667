"""A loading mistake would only lower acceptance, so the head's logits are checked too."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from rayspec import ModelError, SamplingParams
from rayspec.models.description import describe
from rayspec.models.eagle_config import describe_head
from tests.support import eagle, tiny
from tests.support.rig import Rig, answer
from tests.workers.test_exactness import PARAMS, PROMPTS


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return tiny.save(tiny.model(**eagle.TARGET), tmp_path_factory.mktemp("deep"), torch.float32)


@pytest.mark.parametrize("layout", eagle.LAYOUTS)
def test_every_steps_logits_match_a_plain_implementation_cold_and_cached(target, tmp_path, monkeypatch, layout):
    weights, oracle = eagle.save_head(tmp_path / "head", layout), AutoModelForCausalLM.from_pretrained(target)
    rig, seen = Rig(target, str(tmp_path / "head"), 3, prompt_chunk=16), []
    logits, draft = rig.drafter._logits, rig.drafter.draft
    monkeypatch.setattr(rig.drafter, "_logits", lambda hidden: (seen.append(logits(hidden)), seen[-1].clone())[1])
    checked = []

    def checking(job):
        seen.clear()
        reply, (item,) = draft(job), job.items
        expected = eagle.plain_logits(
            oracle, weights, eagle.LAYOUTS[layout][1], item.history, reply.drafts[0].tokens[:-1]
        )
        torch.testing.assert_close(torch.cat(seen), expected, atol=0.03, rtol=0.01)
        checked.append(len(item.segment.tokens))
        return reply

    monkeypatch.setattr(rig.drafter, "draft", checking)
    allowed = weights["t2d"].nonzero().flatten().tolist()[5:7]  # so that some guesses are accepted
    options = {"max_tokens": 16, "repetition_penalty": 1.0001, "allowed_token_ids": allowed, "temperature": 5}
    cold, cached = (rig.one(list(range(20, 60)), **options) for _ in range(2))
    assert (cold.stats.cached_tokens, cached.stats.cached_tokens) == (0, 32) and cold.stats.accepted_tokens > 0
    assert checked[0] == 41 and checked.count(41) == 1


def test_output_equals_plain_decoding(target, tmp_path):
    eagle.save_head(tmp_path / "head", "specforge")
    params = [*PARAMS[:-1], SamplingParams(seed=1, temperature=50, max_tokens=64)]
    outputs = Rig(target, str(tmp_path / "head"), int8=True, blocks=14, speculation={"overlap": "batches"}).generate(
        PROMPTS, params
    )
    assert [answer(each) for each in outputs] == [answer(each) for each in Rig(target).generate(PROMPTS, params)]
    assert outputs[-1].stats.accepted_tokens > 0


def test_a_head_for_another_target_is_refused(models, tmp_path):
    eagle.save_head(tmp_path / "head", "specforge")
    with pytest.raises(ModelError, match="trained for this target"):
        describe_head(str(tmp_path / "head"), describe(models.target).spec)


def test_a_prefix_read_across_the_heads_restart_drafts_as_well_as_any(target, tmp_path):
    weights = eagle.save_head(tmp_path / "head", "specforge")
    allowed = weights["t2d"].nonzero().flatten().tolist()[5:9]
    prompt, options = list(range(20, 120)), {"max_tokens": 60, "allowed_token_ids": allowed, "temperature": 2}

    def drafts_after(restart):
        rig, jobs, drafts = Rig(target, str(tmp_path / "head"), 3, prompt_chunk=40), [], []
        next_jobs, draft = rig.scheduler.next_jobs, rig.drafter.draft

        def restarting():
            if jobs.append(0) or (restart and len(jobs) == 2):  # after the prompt's first chunk
                rig.drafter.features.zero_()
                rig.scheduler.residency.forget_drafts()
            return next_jobs()

        rig.scheduler.next_jobs = restarting
        rig.one(prompt, **options)
        rig.drafter.draft = lambda job: drafts.append(draft(job)) or drafts[-1]
        rig.one(prompt, **options)
        return [reply.drafts for reply in drafts]

    assert drafts_after(restart=True) == drafts_after(restart=False)
