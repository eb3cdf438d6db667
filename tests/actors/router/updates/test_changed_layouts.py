"""Weight updates and sleep in each layout and with each kind of drafter, against engines that start afresh."""

import contextlib
import shutil

import psutil
import pytest
import ray
import torch
from safetensors.torch import load_file, save_file

from rayspec import ConfigError, Engine, SamplingParams
from rayspec.actors.router.actor import Router
from rayspec.models.loading.description import describe
from tests.models.test_decoder import edit_tensors
from tests.support import eagle, tiny
from tests.support.adapters import save_adapter
from tests.support.changes import PARAMS, PROMPT, SETTINGS
from tests.support.mtp import WithMtp
from tests.support.rig import SMALL, answer
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("cluster")


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        {"target.tensor_parallel": 2, "draft.placement": "dedicated"},
        {"replicas": 2, "prefill_replicas": 1, "draft.placement": "pool"},
    ],
)
def test_every_layout_gives_the_answers_and_the_fingerprint_of_a_fresh_start(folders, tmp_path, layout):
    lora = {"a": save_adapter(folders[0], tmp_path)}
    params = [PARAMS.model_copy(update={"lora": name, "seed": seed}) for name in (None, "a") for seed in range(3)]
    with Engine(folders[1], folders[1], lora=lora, **SETTINGS, **layout) as fresh:
        expected = [(answer(each), each.fingerprint) for each in fresh.generate([PROMPT] * 6, params)]
    with Engine(folders[0], folders[0], **SETTINGS, **layout) as engine:
        engine.generate([PROMPT] * 6, PARAMS)
        engine.add_lora("a", lora["a"])
        for name in "target", "draft":
            engine.update_weights(folders[1], name)

        def drafted_outputs():
            """Replicas do without a pool's late drafts, so on a busy machine a short answer may have none."""
            outputs = engine.generate([PROMPT] * 6, params)
            assert [(answer(each), each.fingerprint) for each in outputs] == expected
            return outputs if all(each.stats.drafted_tokens for each in outputs) else None

        for _ in range(2):
            outputs = eventually(drafted_outputs)
            assert max(each.stats.acceptance for each in outputs) > 0.7
            engine.sleep()
            engine.wake()
        assert [(each.state, each.restarts) for each in engine.replicas()] == [("up", 0)] * len(engine.replicas())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mtp", "eagle"])
def test_a_draft_head_drafts_after_an_update_as_after_a_fresh_start(tmp_path, kind):
    params = SamplingParams(seed=1, temperature=9, max_tokens=200, ignore_eos=True)
    if kind == "mtp":
        old = WithMtp(tmp_path / "old").folder
        head = "mtp"
        new = shutil.copytree(old, tmp_path / "new")
        new_head = head
        tensors = load_file(new / "model.safetensors")
        changed = {name: each.flip(0) for name, each in tensors.items() if "embed" in name or "mlp.up" in name}
        save_file(tensors | changed, new / "changed")
        (new / "changed").replace(new / "model.safetensors")
    else:
        old, new = (tiny.save(tiny.model(n, **eagle.TARGET), tmp_path / str(n), torch.float32) for n in (0, 1))
        head = tmp_path / "head"
        new_head = tmp_path / "new head"
        changed = new
        eagle.save_head(head, "specforge")
        edit_tensors(shutil.copytree(head, new_head), lambda t: t.update({"fc.weight": t["fc.weight"].flip(0)}))
    with Engine(new, new_head, **SETTINGS) as fresh:
        (expected,) = fresh.generate([PROMPT], params)
    with Engine(old, head, **SETTINGS) as engine:
        engine.generate([PROMPT], params)
        engine.update_weights(changed)
        with pytest.raises(ConfigError, match="part of the target") if kind == "mtp" else contextlib.nullcontext():
            engine.update_weights(new_head, "draft")
        (found,) = engine.generate([PROMPT], params)
    assert (found.token_ids, found.stats.accepted_tokens) == (expected.token_ids, expected.stats.accepted_tokens)
    assert found.stats.accepted_tokens > 5


@pytest.mark.slow
def test_sleep_gives_back_the_memory_of_the_weights_and_updates_take_no_more():
    with Engine(SMALL, SMALL, progress=False) as engine:
        (first,) = engine.generate("Hello", PARAMS)
        rank = psutil.Process(ray.get(engine._connection.ask(Router.workers)[0][0].pid.remote()))
        awake = rank.memory_full_info().uss
        engine.sleep()
        assert awake - rank.memory_full_info().uss > 300e6
        engine.wake()
        for _ in range(4):
            engine.update_weights(describe(SMALL).source.folder)
        assert answer(engine.generate("Hello", PARAMS)[0]) == answer(first)
        assert rank.memory_full_info().uss - awake < 100e6
