"""A target's own MTP head. A loading mistake would only lower acceptance, so its logits are checked too."""

from pathlib import Path

import pytest
import torch

from rayspec import Engine, ModelError, SamplingParams
from rayspec.config.settings import build_config
from rayspec.frontend.pairing import read_pair
from tests.models.test_decoder import edit_tensors
from tests.speculation.proposers.test_blocks import FEW
from tests.support.drafts import watch
from tests.support.mtp import WithMtp
from tests.support.rig import Rig, answer


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
def test_every_steps_logits_match_transformers_cold_and_cached(tmp_path, name):
    model = WithMtp(tmp_path, name)
    drafts = watch(rig := Rig(model.folder, "mtp", 3, prompt_chunk=16))
    cold, cached = (rig.one(list(range(20, 60)), logprobs=1, **FEW) for _ in range(2))
    assert answer(cold) == answer(cached) == answer(Rig(model.folder).one(list(range(20, 60)), logprobs=1, **FEW))
    assert cached.stats.cached_tokens == 32 and cold.stats.accepted_tokens > 3 and len(drafts) > 5
    for draft in drafts:
        torch.testing.assert_close(draft.logits, model.expected(draft.history, draft.tokens), atol=0.03, rtol=0)


def test_a_target_alone_suggests_its_head_and_one_that_has_lost_it_does_not(tmp_path):
    folder = WithMtp(tmp_path).folder
    assert read_pair(build_config({"target": {"model": folder}})).suggestion == "mtp"
    edit_tensors(Path(folder), lambda tensors: [tensors.pop(name) for name in list(tensors) if "mtp." in name])
    assert read_pair(build_config({"target": {"model": folder}})).suggestion is None
    with pytest.raises(ModelError, match="has no MTP head"):
        read_pair(build_config({"target": {"model": folder}, "draft": {"model": "mtp"}}))


@pytest.mark.slow
def test_an_engine_names_the_head_and_drafts_with_it_on_two_ranks(cluster, tmp_path, capfd):
    target = {"model": WithMtp(tmp_path).folder, "tensor_parallel": 2}
    params = SamplingParams(seed=1, logprobs=1, **FEW)
    with Engine(target) as engine:
        plain = engine.generate([list(range(20, 60))] * 2, params)
    assert "add --draft mtp" in capfd.readouterr().err
    with Engine(target, "mtp", speculation={"policy": "constant"}, progress=False) as engine:
        outputs = [engine.generate([list(range(20, 60))], params)[0] for _ in range(2)]
    assert [*map(answer, outputs)] == [*map(answer, plain)]
    assert outputs[1].stats.accepted_tokens > 3 and outputs[1].stats.cached_tokens == 32
