"""An engine whose starting folders are overwritten, as a trainer does, never loads weights of two versions."""

import functools
import shutil
from random import Random

import pytest
import torch

from rayspec import Engine, EngineError, SamplingParams
from rayspec.actors.router.actor import Router
from rayspec.cluster.ray_internals import internal_kv
from rayspec.tools.soak.faults import Fault, inject
from tests.actors.router.test_recovery import whole
from tests.support import eagle, tiny
from tests.support.changes import in_the_next_load
from tests.support.rig import Rig, answer
from tests.support.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]

PROMPT = list(range(3, 60))
PARAMS = SamplingParams(seed=1, temperature=0.7, max_tokens=30, ignore_eos=True, logprobs=0)
SETTINGS = {"speculation": {"policy": "constant"}, "progress": False}
CHANGED = "not those that the engine started with"
NORM = {"model.norm.weight": torch.full((72,), 0.5)}


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """The folders of two versions of a model, which no test changes."""
    return [tiny.save(tiny.model(seed, **eagle.TARGET), tmp_path_factory.mktemp("version")) for seed in range(2)]


def overwrite(folder, source):
    shutil.copyfile(f"{source}/model.safetensors", f"{folder}/model.safetensors")


def ask(engine):
    return answer(engine.generate([PROMPT], PARAMS)[0])


def answer_of(folder):
    return answer(Rig(folder).generate([PROMPT], PARAMS)[0])


def stored_digests():
    return set(internal_kv._internal_kv_list("", namespace="rayspec-weights"))


def await_refusal(engine, reason):
    eventually(lambda: reason in (engine.replicas()[0].error or ""), 180)


def test_a_replica_that_is_rebuilt_after_an_update_takes_no_tensor_from_the_overwritten_folder(versions, tmp_path):
    folder = shutil.copytree(versions[0], tmp_path / "target")
    keys_before = stored_digests()
    with Engine(folder, **SETTINGS) as engine:
        engine.update_weights(NORM)
        expected = ask(engine)
        inject(engine, Fault("router", "killed"), Random(0))
        overwrite(folder, versions[1])
        assert ask(engine) == expected
        inject(engine, Fault("rank", "killed"), Random(0))
        await_refusal(engine, "differs from the engine's earlier replicas in the target's weights")
        overwrite(folder, versions[0])
        eventually(lambda: whole(engine), 180)
        assert ask(engine) == expected

        overwrite(folder, versions[1])
        engine.update_weights(folder)
        assert ask(engine) == answer_of(versions[1])
        assert stored_digests() > keys_before
    assert stored_digests() == keys_before


def test_a_drafters_update_does_not_read_the_targets_folder(versions, tmp_path):
    folder = shutil.copytree(versions[0], tmp_path / "target")
    with Engine(folder, versions[1], **SETTINGS) as engine:
        overwrite(folder, versions[1])
        engine.update_weights(versions[0], "draft")
        assert ask(engine) == answer_of(versions[0])
        assert engine.replicas()[0].restarts == 0


def test_a_rebuilt_head_borrows_nothing_from_the_overwritten_folder(versions, tmp_path):
    folder = shutil.copytree(versions[0], tmp_path / "target")
    eagle.save_head(tmp_path / "head", "specforge")
    with Engine(folder, {"model": tmp_path / "head", "placement": "dedicated"}, **SETTINGS) as engine:
        overwrite(folder, versions[1])
        inject(engine, Fault("drafter", "killed"), Random(0))
        await_refusal(engine, CHANGED)
        assert ask(engine) == answer_of(versions[0])
        overwrite(folder, versions[0])
        eventually(lambda: whole(engine), 180)


def test_a_folder_that_is_overwritten_during_an_update_is_refused(versions, tmp_path):
    folder = shutil.copytree(versions[0], tmp_path / "target")
    with Engine(folder, **SETTINGS) as engine:
        write = functools.partial(shutil.copyfile, f"{versions[1]}/model.safetensors", folder / "model.safetensors")
        in_the_next_load(engine._connection.ask(Router.workers)[0][0], write)
        with pytest.raises(EngineError, match=CHANGED):
            engine.update_weights(NORM)
        assert engine.replicas()[0].state != "up"  # Version 0 is gone too, so the rollback is refused as well.
        assert engine.update_weights(folder) == 1
        assert ask(engine) == answer_of(versions[1])
