"""Weights and adapters that cannot be written give the system's own cause, and leave no file."""

import functools
from types import SimpleNamespace

import pytest

from rayspec import ResourceError
from rayspec.actors.client.controls import Controls
from rayspec.cluster.weight_store import WeightStore
from rayspec.config.settings import TimeoutsConfig
from rayspec.kernels.cpu.native import NativeKernels
from rayspec.models.loading.build import load_decoder, manifest_of
from tests.models.test_decoder import plan_for
from tests.support import tiny
from tests.support.adapters import save_adapter
from tests.support.disks import files_limited_to


@pytest.mark.parametrize("source", ["tensors", "folder", "adapter"])
def test_a_store_without_room_names_the_cause_once(models, tmp_path, monkeypatch, source):
    plan = plan_for(models.target)
    store = WeightStore(tmp_path / "store", 60)
    store.create()
    manifest = manifest_of(plan.spec, load_decoder(plan, NativeKernels(1), 1).adapters)
    topology = SimpleNamespace(target=plan, draft=None)
    handle = SimpleNamespace(
        actor=None,
        topology=topology,
        store=store,
        manifests={"target": manifest},
        model="tiny",
        timeouts=TimeoutsConfig(),
    )
    controls = Controls(handle)
    monkeypatch.setattr(controls, "_call", lambda *arguments: None)
    if source == "adapter":
        change = functools.partial(controls.add_adapter, "a", save_adapter(models.target, tmp_path / "adapter"))
    else:
        weights = tiny.model(1).state_dict() if source == "tensors" else models.good
        change = functools.partial(controls.update_weights, weights, "target", None)

    with pytest.raises(ResourceError, match=f"weights in {store.folder}") as raised, files_limited_to(20_000):
        change()
    assert str(raised.value).count("File too large") == 1
    assert [each.name for each in store.folder.iterdir()] == ["nodes"]
