"""Processed logprobs against transformers' logits processors."""

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.generation import logits_process

from rayspec import RequestError, SamplingParams
from tests.support import tiny
from tests.support.rig import Rig, answer
from tests.workers.test_gpu_rounds import on_mock_gpu

PROMPT = list(range(3, 20))
CASES = [
    ({"temperature": 0.6}, [logits_process.TemperatureLogitsWarper(0.6)]),
    ({"temperature": 0}, []),
    ({"temperature": 2, "top_k": 3}, [logits_process.TemperatureLogitsWarper(2.0), logits_process.TopKLogitsWarper(3)]),
    (
        {"top_p": 0.8, "repetition_penalty": 1.5},
        [logits_process.RepetitionPenaltyLogitsProcessor(1.5), logits_process.TopPLogitsWarper(0.8)],
    ),
    (
        {"min_p": 0.2, "min_tokens": 20},
        [logits_process.SuppressTokensLogitsProcessor([tiny.END]), logits_process.MinPLogitsWarper(0.2)],
    ),
]
PARAMS = [SamplingParams(seed=1, max_tokens=20, logprobs=5, logprobs_mode="processed", **own) for own, _ in CASES]


def test_they_are_those_of_the_distribution_that_was_sampled_from(tmp_path):
    folder = tiny.save(tiny.model(), tmp_path, torch.float32)
    model, rig = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False), Rig(folder)
    for output, params, (_, processors) in zip(rig.generate([PROMPT] * len(CASES), PARAMS), PARAMS, CASES, strict=True):
        tokens = torch.tensor([PROMPT + output.token_ids])
        for position, found in enumerate(output.logprobs, len(PROMPT)):
            scores = model(before := tokens[:, :position]).logits[:, -1]
            theirs = logits_process.LogitsProcessorList(processors)(before, scores)[0].log_softmax(0)
            best = theirs.topk(min(5, int(theirs.isfinite().sum())))
            assert found.logprob == pytest.approx(float(theirs[found.token_id]), abs=1e-3)
            assert found.top == pytest.approx(
                dict(zip(best.indices.tolist(), best.values.tolist(), strict=True)), abs=1e-3
            )
        assert output.token_ids == rig.one(PROMPT, **params.model_dump() | {"logprobs_mode": "raw"}).token_ids


def test_they_are_the_same_with_drafts_beside_raw_ones_and_on_a_gpu(models):
    mixed = [*PARAMS, PARAMS[2].model_copy(update={"logprobs_mode": "raw"})][::-1]
    alone = [answer(Rig(models.target).generate([PROMPT], each)[0]) for each in mixed]
    for rig in Rig(models.target, models.good), on_mock_gpu(models.target, models.good):
        assert [*map(answer, rig.generate([PROMPT] * len(mixed), mixed))] == alone
    assert max(rig.waits) == 1


def test_the_mode_is_refused_without_logprobs():
    with pytest.raises(RequestError, match="Set logprobs, to 0 or more"):
        SamplingParams(logprobs_mode="processed")
