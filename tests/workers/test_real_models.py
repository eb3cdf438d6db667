"""SmolLM2-360M as the target, with the 135M model, itself and random weights as drafters."""

import os

import pytest
import torch
from transformers import AutoModelForCausalLM

from rayspec import SamplingParams
from tests.support import tiny
from tests.support.rig import MEDIUM, SMALL, Rig, answer, encoder

COUNT = "1, 2, 3, 4, 5,"


@pytest.fixture(scope="module")
def junk(tmp_path_factory):
    random = tiny.model(vocab_size=49152, num_hidden_layers=1)
    return tiny.save(random, tmp_path_factory.mktemp("junk"), with_tokenizer=encoder(SMALL).tokenizer)


@pytest.fixture(params=["good", "self", "junk"])
def rig(request, junk):
    drafter = {"good": SMALL, "self": MEDIUM, "junk": junk}[request.param]
    return Rig(MEDIUM, drafter, 8 if request.param == "self" else 4, int8=request.param == "good")


@pytest.fixture(scope="module")
def mixed():
    prompts = [[{"role": "user", "content": "Why is the sky blue?"}], "def fib(n):", "Il était une fois", COUNT]
    params = [SamplingParams(temperature=t, seed=7, max_tokens=24, logprobs=5) for t in (0, 0.9, 0.7, 0)]
    return prompts, params, Rig(MEDIUM, max_running=1).generate(prompts, params)


@pytest.fixture(scope="module")
def counting():
    return Rig(MEDIUM).one(COUNT, max_tokens=14, logprobs=1)


def test_tokens_and_logprobs_equal_plain_decoding(rig, mixed):
    prompts, params, expected = mixed
    assert [answer(output) for output in rig.generate(prompts, params)] == [answer(output) for output in expected]


def test_the_int8_drafter_is_mostly_accepted(mixed):
    outputs = Rig(MEDIUM, SMALL, 2, int8=True).generate(*mixed[:2])
    assert sum(each.stats.accepted_tokens for each in outputs) > 0.5 * sum(
        each.stats.drafted_tokens for each in outputs
    )


def test_a_stop_token_inside_a_run_ends_the_output_there(rig, counting):
    params = [SamplingParams(temperature=0, stop_token_ids=[token]) for token in counting.token_ids[:12]]
    for output, each in zip(rig.generate([COUNT] * 12, params), params, strict=True):
        assert output.token_ids == counting.token_ids[: counting.token_ids.index(each.stop_token_ids[0]) + 1]
        assert output.finish_reason == "stop"


def test_a_short_chat_answer_ends_naturally(rig):
    question = [{"role": "user", "content": "What is the capital of France? Answer in one word."}]
    output = rig.one(question, max_tokens=40)
    assert answer(output) == answer(Rig(MEDIUM).one(question, max_tokens=40))
    assert (output.finish_reason, output.token_ids[-1]) == ("stop", 2) and "im_end" not in output.text


def test_a_stop_string_inside_a_run_cuts_text_ids_and_logprobs_alike(rig, counting):
    (pieces,) = rig.stream([COUNT], SamplingParams(temperature=0, stop=", 8", logprobs=1))
    assert "".join(piece.text for piece in pieces) == counting.text[: counting.text.index(", 8")]
    decode = rig.encoder.tokenizer.decode
    kept = next(count for count in range(14) if ", 8" in decode(counting.token_ids[:count]))
    assert [token for piece in pieces for token in piece.token_ids] == counting.token_ids[:kept]
    assert [each for piece in pieces for each in piece.logprobs] == counting.logprobs[:kept]
    assert (pieces[-1].finish_reason, pieces[-1].stats.generated_tokens) == ("stop", kept)


def test_logprobs_of_accepted_corrected_and_bonus_tokens_match_transformers():
    output = Rig(SMALL, MEDIUM, 3, int8=True, dtype="float32").one("def fib(n):", max_tokens=32, logprobs=5)
    oracle = AutoModelForCausalLM.from_pretrained(SMALL, dtype=torch.float32).requires_grad_(False)
    rows = oracle(torch.tensor([output.prompt_token_ids + output.token_ids])).logits[0].log_softmax(1)
    for row, ours in zip(rows[len(output.prompt_token_ids) - 1 : -1], output.logprobs, strict=True):
        assert ours.top[ours.token_id] == ours.logprob == pytest.approx(float(row.max()), abs=1e-3)
        assert list(ours.top.values()) == pytest.approx(row.topk(5).values.tolist(), abs=1e-3)
    assert 0 < output.stats.accepted_tokens < output.stats.drafted_tokens


@pytest.mark.slow
@pytest.mark.parametrize("model", ["ibm-granite/granite-4.0-350m", *os.environ.get("RAYSPEC_TEST_MODELS", "").split()])
def test_other_families_match_transformers_and_are_exact_on_their_real_weights(model):
    prompts = [[{"role": "user", "content": "Why is the sky blue?"}], "def fib(n):", COUNT]
    params = [SamplingParams(temperature=t, seed=7, max_tokens=16, logprobs=5) for t in (0, 0.9, 0)]
    plain = (rig := Rig(model, max_running=1)).generate(prompts, params)
    outputs = Rig(model, SMALL, 3, int8=True, prompt_chunk=29).generate(prompts, params)
    assert [*map(answer, outputs)] == [*map(answer, plain)] and not rig.target.model.spec.fallback
    assert sum(each.stats.accepted_tokens for each in outputs) > 10
    oracle = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).requires_grad_(False)
    for output in plain:
        rows = oracle(torch.tensor([output.prompt_token_ids + output.token_ids])).logits[0].log_softmax(1)
        for row, ours in zip(rows[len(output.prompt_token_ids) - 1 : -1], output.logprobs, strict=True):
            assert list(ours.top.values()) == pytest.approx(row[list(ours.top)].tolist(), abs=0.03)  # KV is float16
