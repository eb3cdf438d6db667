"""A change that the workers could not load is refused while the engine goes on serving."""

import shutil

import pytest
import ray
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from rayspec import Engine, ModelError, RequestError, ResourceError
from rayspec.actors.router.actor import Router
from rayspec.models.lora.saved_embeddings import require_models_own
from rayspec.planning.kv_sizing import Memory, adapter_room, require_adapter_room
from tests.actors.worker.test_starting_folders import CHANGED, NORM, PARAMS, PROMPT, SETTINGS, answer_of, ask, overwrite
from tests.models.lora.test_adapters import adapted_logits, decoder_of
from tests.models.test_decoder import TOKENS, plan_for
from tests.support import eagle, tiny
from tests.support.adapters import factors_file, peft_logits, save_adapter

GB = 10**9


def test_adapters_get_the_memory_that_a_full_cache_would_leave(models):
    plan = plan_for(models.target, 2)
    blocks = 4 * GB // (plan.cache_bytes(1, 0) + plan.cache_bytes(1, 1))
    ranks = [Memory("the node", 10 * GB)] * 2
    room = adapter_room([(memory, plan, rank) for rank, memory in enumerate(ranks)], blocks, sharing=1)

    require_adapter_room(ranks, room, added=int(2.7 * GB), held=0, sharing=1)
    for added, held in (3 * GB, 0), (GB, 2 * GB):
        with pytest.raises(ResourceError, match=r"the node has .* MB left.*kv_cache_tokens"):
            require_adapter_room(ranks, room, added, held, sharing=1)
    with pytest.raises(ResourceError, match=r"has 1000\.0 MB left"):  # Another program has taken the rest since.
        require_adapter_room([Memory("the node", GB)] * 2, room, added=GB, held=0, sharing=1)


def save_with_embeddings(base, folder, dtype=torch.float32, change=lambda model: None):
    model = AutoModelForCausalLM.from_pretrained(base, dtype=dtype)
    with torch.no_grad():
        change(model)
    config = LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    get_peft_model(model, config).save_pretrained(folder, save_embedding_layers=True)
    return str(folder)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_adapter_that_was_saved_with_untouched_embeddings_gives_pefts_logits(tmp_path, tied, dtype):
    built = tiny.model(tie_word_embeddings=tied).bfloat16()
    base = tiny.save(built, tmp_path / "base", torch.float32)
    adapter = save_with_embeddings(base, tmp_path / "adapter", dtype)
    decoder = decoder_of(base)
    require_models_own(factors_file(adapter, decoder.adapters.shapes), decoder.spec)
    torch.testing.assert_close(adapted_logits(decoder, adapter), peft_logits(base, adapter, TOKENS), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.get_input_embeddings().weight[330, 71].add_(1),
        lambda model: model.get_output_embeddings().weight[0, 0].add_(1),
        lambda model: model.resize_token_embeddings(340, mean_resizing=False),
    ],
)
def test_an_adapter_that_was_saved_with_other_embeddings_is_refused(models, tmp_path, change):
    adapter = save_with_embeddings(models.target, tmp_path, change=change)
    decoder = decoder_of(models.target)
    with pytest.raises(ModelError, match=r"saved with a .* that differs.*merge_and_unload"):
        require_models_own(factors_file(adapter, decoder.adapters.shapes), decoder.spec)


def require_undisturbed(engine, expected):
    assert ask(engine) == expected
    assert [(each.state, each.restarts) for each in engine.replicas()] == [("up", 0)]


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")
def test_adapters_are_checked_against_the_present_weights_and_the_free_memory(models, tmp_path):
    saved_with_version_0 = save_with_embeddings(models.target, tmp_path / "0")
    saved_with_version_1 = save_with_embeddings(models.good, tmp_path / "1")
    with Engine(models.target, lora={"old": saved_with_version_0}, **SETTINGS) as engine:
        with pytest.raises(ModelError, match="differs"):
            engine.add_lora("new", saved_with_version_1)
        engine.update_weights(models.good)
        engine.add_lora("new", saved_with_version_1)

        def leave_little_room(coordinator):
            room = coordinator._loader._adapter_room
            room.update(dict.fromkeys(room, 100_000))

        ray.get(engine._connection.ask(Router.coordinators)[0].__ray_call__.remote(leave_little_room), timeout=60)
        engine.add_lora("small", save_adapter(models.good, tmp_path / "small", r=1))
        with pytest.raises(ResourceError, match=r"The adapter needs.*kv_cache_tokens"):
            engine.add_lora("large", save_adapter(models.good, tmp_path / "large", r=64))
        with pytest.raises(RequestError, match="no adapter named 'large'"):
            engine.generate([PROMPT], PARAMS.model_copy(update={"lora": "large"}))
        require_undisturbed(engine, answer_of(models.good))


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")
@pytest.mark.parametrize("drafter", ["head", "pool"])
def test_an_update_that_needs_an_overwritten_folder_is_refused_and_costs_no_replica(tmp_path, drafter):
    old, new = (tiny.save(tiny.model(seed, **eagle.TARGET), tmp_path / str(seed)) for seed in range(2))
    target = shutil.copytree(old, tmp_path / "target")
    if drafter == "head":
        eagle.save_head(tmp_path / "head", "specforge")
        draft = {"model": tmp_path / "head"}
        draft_update = tmp_path / "head"  # It is whole, but the head borrows the target's embedding.
    else:
        draft = {"model": shutil.copytree(old, tmp_path / "draft"), "placement": "pool"}
        draft_update = NORM
    with Engine(target, draft, **SETTINGS) as engine:
        overwrite(target, new)
        if drafter == "pool":
            overwrite(draft["model"], new)
        with pytest.raises(ModelError, match=CHANGED):
            engine.update_weights(NORM)
        with pytest.raises(ModelError, match=CHANGED):
            engine.update_weights(draft_update, "draft")
        require_undisturbed(engine, answer_of(old))

        engine.sleep()
        for refused in engine.wake, lambda: engine.update_weights(NORM):
            with pytest.raises(ModelError, match=CHANGED):
                refused()
        if drafter == "pool":
            engine.update_weights(draft["model"], "draft")
        assert engine.update_weights(target) == 1
        engine.wake()
        require_undisturbed(engine, answer_of(new))
