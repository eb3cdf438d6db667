"""Each sampling option does what it says, with speculation on."""

from collections import Counter

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from rayspec import EngineError
from rayspec.kernels.cpu.native import NativeKernels
from rayspec.protocol import NewRequest, PersistentBatch, Sampling, TableUpdate, Vocabulary
from rayspec.sampling.sampler import Sampler, sampling_metadata_at
from tests.support import tiny
from tests.support.rig import Rig

PROMPT = "ha ha ha ha"


@pytest.fixture
def rig(models):
    return Rig(models.target, models.good, dtype="float32")


@pytest.fixture(scope="module")
def oracle(models):
    return AutoModelForCausalLM.from_pretrained(models.target, dtype=torch.float32).requires_grad_(False)


def test_truncation_keeps_what_transformers_keeps():
    logits = torch.randn(8, 500, generator=torch.Generator().manual_seed(0)) * 2
    expected = logits / 0.8
    for warper in TopKLogitsWarper(60), TopPLogitsWarper(0.85), MinPLogitsWarper(0.03):
        expected = warper(None, expected)
    batch = PersistentBatch(1)
    batch.apply(TableUpdate(added=[NewRequest(0, Sampling(1, 0, 0.8, 60, 0.85, 0.03), 9)]))
    sampling_metadata = torch.from_numpy(sampling_metadata_at(batch, np.zeros(8, int), np.arange(8)))
    Sampler(NativeKernels(1), Vocabulary("", ())).sample(logits, sampling_metadata)
    assert torch.equal(logits.isfinite(), expected.isfinite())


def test_repetition_penalty_matches_transformers(rig, oracle):
    output = rig.one(PROMPT, max_tokens=40, repetition_penalty=1.3)
    prompt = torch.tensor([output.prompt_token_ids])
    expected = oracle.generate(prompt, max_new_tokens=40, do_sample=False, repetition_penalty=1.3)
    assert output.token_ids == expected[0, prompt.shape[1] :].tolist()
    assert output.stats.accepted_tokens > 0


@pytest.mark.parametrize(("frequency", "presence"), [(1.0, 0.0), (0.0, 1.0), (-0.5, 2.0)])
def test_frequency_and_presence_count_the_output_so_far(rig, oracle, frequency, presence):
    output = rig.one(PROMPT, max_tokens=60, ignore_eos=True, frequency_penalty=frequency, presence_penalty=presence)
    rows = oracle(torch.tensor([output.prompt_token_ids + output.token_ids])).logits[0, -61:-1]
    for index, row in enumerate(rows):
        for token, count in Counter(output.token_ids[:index]).items():
            row[token] -= frequency * count + presence
    assert output.token_ids == rows.argmax(1).tolist() != rig.one(PROMPT, max_tokens=60, ignore_eos=True).token_ids
    assert output.stats.accepted_tokens > 0


def test_min_p_of_one_is_greedy(rig):
    assert rig.one(PROMPT, temperature=1, min_p=1, max_tokens=30).token_ids == rig.one(PROMPT, max_tokens=30).token_ids


def test_a_biased_token_never_appears(rig):
    favourite, _ = Counter(rig.one(PROMPT, max_tokens=40).token_ids).most_common(1)[0]
    assert favourite not in rig.one(PROMPT, max_tokens=40, logit_bias={favourite: -100}).token_ids


def test_min_tokens_and_ignore_eos_hold_off_the_end_token(rig):
    eager = {"logit_bias": {tiny.END: 100}, "max_tokens": 12}
    assert rig.one(PROMPT, **eager).token_ids == [tiny.END]
    assert rig.one(PROMPT, min_tokens=7, **eager).token_ids.index(tiny.END) == 7
    ignored = rig.one(PROMPT, ignore_eos=True, **eager)
    assert (ignored.token_ids, ignored.finish_reason) == ([tiny.END] * 12, "length")


def test_forbidding_every_token_fails_that_request(rig):
    with pytest.raises(EngineError, match=r"min_tokens: .* forbids every token"):
        rig.one(PROMPT, min_tokens=2, stop_token_ids=range(331))


def test_prompt_logprobs_are_whole_even_when_the_prompt_is_cached(rig, oracle):
    prompt = list(range(10, 60))
    expected = oracle(torch.tensor([prompt])).logits[0, :-1].log_softmax(1)[range(49), prompt[1:]].tolist()
    for max_tokens in 1, 0:
        output = rig.one(prompt, max_tokens=max_tokens, prompt_logprobs=1)
        assert [each.logprob for each in output.prompt_logprobs] == pytest.approx(expected, abs=1e-3)
        assert len(output.token_ids) == max_tokens
