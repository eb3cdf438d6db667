"""A replica that cannot run on the engine's kernels is refused, and the start line says how a model runs."""

import dataclasses

import pytest
import ray

from rayspec import Engine, ModelError, ResourceError
from rayspec.actors.replica.model_loader import ModelLoader
from rayspec.actors.replica.worker_group import WorkerGroup
from rayspec.config.settings import build_config
from tests.support import tiny


@pytest.mark.slow
def test_a_replica_without_a_compiler_or_on_torchs_kernels_is_refused(cluster, tmp_path, capsys):
    model = tiny.save(tiny.model(hidden_act="gelu"), tmp_path / "model")
    with Engine(model) as engine:
        assert f"{model} (run through transformers) with drafter ngram, on cpu because" in capsys.readouterr().err
        handle = engine._connection.handle
        fingerprint_parts = ray.get(
            handle.actor.__ray_call__.remote(lambda router: router._state.committed.fingerprint_parts)
        )

        @ray.remote(num_cpus=0, runtime_env={"env_vars": {"CC": "missing", "XDG_CACHE_HOME": str(tmp_path)}})
        class NodeWithoutCompiler:
            async def load(self, kernels):
                target = dataclasses.replace(handle.topology.target, kernels=kernels)
                group = WorkerGroup(build_config(), dataclasses.replace(handle.topology, target=target))
                loader = ModelLoader(group, build_config(), handle.encoder.vocabulary)
                try:
                    await group.start()
                    await loader.estimate_blocks()
                    await loader.warm_up(await loader.load(fingerprint_parts), fingerprint_parts)
                finally:
                    group.stop()

        node = NodeWithoutCompiler.remote()
        with pytest.raises(ResourceError, match=r"'missing' cannot be run.*target.kernels=torch"):
            ray.get(node.load.remote("auto"), timeout=240)
        with pytest.raises(ModelError, match=r"in the target's kernels and device \(torch kernels.*not native kernels"):
            ray.get(node.load.remote("torch"), timeout=240)
