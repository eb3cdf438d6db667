"""DFlash and DSpark. A loading mistake would only lower acceptance, so their logits are checked too."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from rayspec import ConfigError, ModelError, SamplingParams
from rayspec.config.settings import build_config
from rayspec.frontend.pairing import read_pair
from rayspec.protocol import PassCost
from rayspec.speculation.control.forecast import Rounds
from rayspec.speculation.control.rates import AcceptanceRates
from tests.support import blocks, tiny
from tests.support.drafts import watch
from tests.support.rig import Rig, answer
from tests.workers.test_exactness import PARAMS, PROMPTS

# So that some draft tokens are accepted. The penalty makes the drafter sample outside a graph.
FEW = {"max_tokens": 20, "allowed_token_ids": [7, 9], "temperature": 20, "repetition_penalty": 1.0001}


@pytest.mark.parametrize("layout", blocks.LAYOUTS)
def test_logits_and_confidences_match_transformers_layers_cold_and_cached(target, tmp_path, layout):
    drafter = blocks.BlockDrafter(tmp_path / "head", layout)
    oracle = AutoModelForCausalLM.from_pretrained(target)
    drafts = watch(rig := Rig(target, drafter.folder, 9, prompt_chunk=16))
    cold, cached = (rig.one(list(range(20, 60)), **FEW) for _ in range(2))
    assert cached.stats.cached_tokens == 32 and cold.stats.accepted_tokens > 3
    assert len(drafts) > 5 and len(drafts[0].tokens) == 5 - drafter.meaning.get("first", 0)
    for draft in drafts:
        logits, confidences = drafter.expected(oracle, draft.history, draft.tokens)
        torch.testing.assert_close(draft.logits, logits, atol=0.05, rtol=0)  # features are stored in bfloat16
        assert confidences is None or (draft.scores - confidences).abs().max() < 0.01


@pytest.mark.parametrize(("layout", "overlap"), [("zlab", "none"), ("deepspec", "batches")])
def test_output_equals_plain_decoding(target, tmp_path, layout, overlap):
    drafter = blocks.BlockDrafter(tmp_path / "head", layout)
    grammar = SamplingParams(seed=1, temperature=20, max_tokens=30, structured_outputs={"regex": "(xy|z){25}"})
    prompts = PROMPTS[:14]
    params = [*PARAMS[:12], SamplingParams(seed=1, **FEW), grammar]
    outputs = Rig(target, drafter.folder, int8=True, blocks=14, speculation={"overlap": overlap}).generate(
        prompts, params
    )
    assert [*map(answer, outputs)] == [*map(answer, Rig(target).generate(prompts, params))]
    assert outputs[-1].stats.accepted_tokens > 0 and outputs[-2].stats.accepted_tokens > 0


def test_a_block_is_forecast_as_one_pass_of_limited_reach():
    costs = PassCost(0.03, 0.001, 0, 0.1), PassCost(0.002, 0.0001, 0, 0.2), AcceptanceRates(), 1, 100
    block = Rounds(*costs, draft_context=0, block_tokens=7)
    stepwise = Rounds(*costs, draft_context=0)
    assert block.drafting(1, 2) == block.drafting(1, 7) < stepwise.drafting(1, 2)
    assert block.tokens(16) == block.tokens(7) == stepwise.tokens(7)


@pytest.mark.parametrize(
    ("changes", "speculation", "error", "message"),
    [
        ({"architectures": ["DFlash2DraftModel"]}, {}, ModelError, "architecture DFlash2DraftModel"),
        ({"markov_head_type": "rnn"}, {}, ModelError, "a rnn Markov head"),
        ({"num_target_layers": 36}, {}, ModelError, "trained for this target"),
        ({"vocab_size": "400"}, {}, ModelError, "field 'vocab_size'"),
        ({"rms_norm_eps": float("nan")}, {}, ModelError, "Out of range float"),
        ({"block_size": 0}, {}, ModelError, "block_size is 0"),
        ({"mask_token_id": -1}, {}, ModelError, "mask_token_id is -1"),
        ({}, {"tree": True}, ConfigError, "chains of up to 5"),
        ({}, {"length": 6}, ConfigError, "chains of up to 5"),
    ],
)
def test_what_cannot_run_is_refused_without_its_weights(target, tmp_path, changes, speculation, error, message):
    drafter = blocks.BlockDrafter(tmp_path / "head", "deepspec")
    tiny.edit_json(tmp_path / "head/config.json", **changes)
    (tmp_path / "head/model.safetensors").unlink()
    with pytest.raises(error, match=message):
        read_pair(
            build_config({"target": {"model": target}, "draft": {"model": drafter.folder}, "speculation": speculation})
        )
