"""Processed logprobs and ranks, against transformers."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.generation import logits_process

from rayspec import Engine, RequestError, SamplingParams
from rayspec.kernels.cpu.native import NativeKernels
from rayspec.sampling.logprobs import PendingLogprobs
from tests.support import tiny
from tests.support.rig import Rig, answer
from tests.workers.test_gpu_rounds import on_cpu, on_mock_gpu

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
    model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    rig = Rig(folder)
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
    alone = [answer(on_cpu(models.target).generate([PROMPT], each)[0]) for each in mixed]
    for rig in on_cpu(models.target, models.good), on_mock_gpu(models.target, models.good):
        assert [*map(answer, rig.generate([PROMPT] * len(mixed), mixed))] == alone
    assert max(rig.waits) == 1


def test_the_mode_is_refused_without_logprobs():
    with pytest.raises(RequestError, match="Set logprobs, to 0 or more"):
        SamplingParams(logprobs_mode="processed")


def test_every_token_has_the_rank_that_transformers_logits_give_it(tmp_path):
    folder = tiny.save(tiny.model(), tmp_path, torch.float32)
    rig = Rig(folder)
    output = rig.one(PROMPT, temperature=5, max_tokens=12, ignore_eos=True, logprobs=1, prompt_logprobs=1)
    tokens = torch.tensor(PROMPT + output.token_ids)
    model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    logits = model(tokens[None, :-1]).logits[0, :, : rig.encoder.vocab_size]
    order = logits.argsort(dim=1, descending=True)
    expected = [row.tolist().index(token) + 1 for row, token in zip(order, tokens[1:].tolist(), strict=True)]
    assert max(expected) > 100
    assert [each.rank for each in output.prompt_logprobs + output.logprobs] == expected

    response = rig.respond("/v1/completions", {"prompt": PROMPT, "max_tokens": 1, "prompt_logprobs": 1})
    rows = response["choices"][0]["prompt_logprobs"][1:]
    for position, (row, token) in enumerate(zip(rows, PROMPT[1:], strict=True)):
        ranks = {shown: entry["rank"] for shown, entry in row.items()}
        assert ranks == {token: expected[position], int(order[position, 0]): 1}


def test_equal_logits_are_ranked_as_in_vllm():
    """A token outside the top is ranked behind all its equals. A token in the top has its place there."""
    kernels = NativeKernels(1)
    logits = torch.tensor([[9.0, 5.0, 5.0, 5.0, 1.0]] * 4)
    logprobs = PendingLogprobs(kernels, logits, torch.tensor([1, 1, 2, 3]), np.array([1, 4, 4, 4]))
    kernels.stream.wait()
    outside, *inside = logprobs.read()
    assert outside.rank == 4
    assert sorted(each.rank for each in inside) == [2, 3, 4]


@pytest.mark.slow
def test_ranks_are_the_same_under_tensor_parallelism(models):
    params = SamplingParams(seed=1, temperature=5, max_tokens=12, logprobs=0, prompt_logprobs=0)
    (expected,) = Rig(models.target).generate([PROMPT], params)
    with Engine({"model": models.target, "tensor_parallel": 2}, models.good, progress=False) as engine:
        (output,) = engine.generate([PROMPT], params)
    assert [each.rank for each in output.prompt_logprobs] == [each.rank for each in expected.prompt_logprobs]
    assert [each.rank for each in output.logprobs] == [each.rank for each in expected.logprobs]
