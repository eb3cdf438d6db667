import gc
import weakref

import pytest
import torch
from transformers import AutoModelForCausalLM

from rayspec import ConfigError, ModelError, SamplingParams
from rayspec.kernels.cpu.native import NativeKernels
from rayspec.models.loading.build import load_decoder
from rayspec.models.loading.description import describe
from rayspec.models.specs.sharding import shards
from tests.models.test_decoder import expected, logits, plan_for
from tests.support import tiny
from tests.support.rig import SMALL, Rig, answer, encoder

GPT2 = "openai-community/gpt2"
EXACT_GELU = {"hidden_activation": "gelu"}  # which no family has
PROMPTS = ["The capital of France is", "def fib(n):\n    if n < 2:", "Once upon a time, naïve 你好 said"]
PARAMS = [SamplingParams(temperature=t, seed=1, max_tokens=30, logprobs=1) for t in (0, 0.8, 0.5)]


@pytest.fixture(scope="module")
def plain():
    return Rig(GPT2, max_running=1).generate(PROMPTS, PARAMS)


@pytest.mark.slow
def test_gpt2_matches_transformers_and_is_exact_under_speculation(plain):
    prompt = torch.tensor([plain[0].prompt_token_ids])
    oracle = AutoModelForCausalLM.from_pretrained(GPT2).generate(prompt, do_sample=False, max_new_tokens=30)
    assert plain[0].token_ids == oracle[0, prompt.shape[1] :].tolist()
    outputs = Rig(GPT2, GPT2, int8=True, prompt_chunk=5).generate(PROMPTS, PARAMS)
    assert [answer(each) for each in outputs] == [answer(each) for each in plain]
    assert outputs[0].stats.acceptance > 0.3


def test_a_drafter_with_another_tokenizer_is_exact_and_useful(plain):
    assert encoder(GPT2).encode(PROMPTS[0]) != encoder(SMALL).encode(PROMPTS[0])
    outputs = Rig(GPT2, SMALL, 2, int8=True).generate(PROMPTS, PARAMS)
    assert [answer(each) for each in outputs] == [answer(each) for each in plain]
    assert sum(each.stats.accepted_tokens for each in outputs) > 0.25 * sum(
        each.stats.drafted_tokens for each in outputs
    )


@pytest.mark.parametrize(
    ("family", "shape"),
    [
        ("gemma2", EXACT_GELU | {"attn_logit_softcapping": None, "sliding_window": 8, "query_pre_attn_scalar": 7}),
        ("granite", {"logits_scaling": 2.0, "attention_multiplier": 0.1, "hidden_act": "gelu"}),
        ("llama", {"hidden_act": "gelu"}),
    ],
)
def test_windows_scales_and_caps_are_honoured(tmp_path, family, shape):
    model = tiny.save(tiny.model(family=family, **shape), tmp_path, torch.float32)
    torch.testing.assert_close(logits(model), expected(model), atol=1e-3, rtol=0)
    with pytest.raises(ConfigError, match="tensor_parallel=1"):
        shards(describe(model).spec, 2, 331)


@pytest.mark.parametrize(
    ("family", "shape", "message"),
    [
        ("gemma2", EXACT_GELU, "soft cap"),
        (
            "gpt_oss",
            {"hidden_act": "gelu", "intermediate_size": 32, "num_local_experts": 2, "num_experts_per_tok": 1},
            "sinks",
        ),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "conv layers"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, family, shape, message):
    with pytest.raises(ModelError, match=message):
        logits(tiny.save(tiny.model(family=family, **shape), tmp_path, torch.float32))


def test_a_model_that_is_let_go_is_freed(tmp_path):
    plan = plan_for(tiny.save(tiny.model(hidden_act="gelu"), tmp_path, torch.float32))
    decoder = weakref.ref(load_decoder(plan, NativeKernels(2), 8))
    gc.collect()
    assert plan.spec.fallback and decoder() is None
