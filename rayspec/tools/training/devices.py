"""Trains a drafter in this process, or on several devices with Ray Train."""

import contextlib
import shutil
import uuid

import ray
import torch

from rayspec.cluster.devices import usable_nodes
from rayspec.cluster.session import Cluster
from rayspec.errors import ConfigError, EngineError, ResourceError
from rayspec.models.distributed.collectives import Ranks
from rayspec.models.specs.model_spec import ModelSpec
from rayspec.planning.nodes import device_for
from rayspec.tools.training.dspark import train_dspark
from rayspec.tools.training.joint import train_jointly
from rayspec.tools.training.recipe import Recipe

_COLLECTIVE_SECONDS = 1800
_TRAINERS = {"joint": train_jointly, "dspark": train_dspark}


def train_on_devices(recipe: Recipe, target: ModelSpec, cluster: Cluster, device: str) -> None:
    """Train in this process if it can, and otherwise through Ray Train.

    A Ray job's driver is on the head and has no GPU, so even one GPU of a cluster is reached through Ray Train.
    """
    nodes = usable_nodes(cluster.embedded)
    kind = device_for(device, nodes)
    on_gpus = kind == "cuda"
    if recipe.devices == 1 and (cluster.embedded or not on_gpus):
        _TRAINERS[recipe.fit](recipe, target, torch.device(kind), Ranks())
        return

    free = sum(round(node.gpus if on_gpus else node.cpus) for node in nodes)
    if free < recipe.devices:
        unit = "GPUs" if on_gpus else "CPUs"
        raise ResourceError(f"--devices is {recipe.devices}, and the cluster has {free} {unit} free. Lower it.")
    try:
        from ray.train import BackendConfig, RunConfig, ScalingConfig
        from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
    except ImportError as error:
        raise ConfigError(f"This needs Ray Train ({error}). Run `pip install 'ray[train]'`.") from None

    cores = 1
    if not on_gpus:
        largest_node = round(max(node.cpus for node in nodes))
        cores = max(1, min(free // recipe.devices, largest_node))
    scratch = recipe.output / f"ray-train-{uuid.uuid4().hex[:8]}"

    def work() -> None:
        # The ranks meet through a file: Ray Train's own torch back end listens on every interface.
        ranks = Ranks(ray.train.get_context().get_world_rank(), recipe.devices)
        torch.set_num_threads(cores)
        ranks.join(f"file://{scratch}/ranks", kind, _COLLECTIVE_SECONDS)
        _TRAINERS[recipe.fit](recipe, target, torch.device(kind), ranks)

    scaling = ScalingConfig(num_workers=recipe.devices, use_gpu=on_gpus, resources_per_worker={"CPU": cores})
    with contextlib.ExitStack() as undo:
        undo.callback(shutil.rmtree, scratch, ignore_errors=True)
        trainer = DataParallelTrainer(
            work,
            backend_config=BackendConfig(),
            scaling_config=scaling,
            run_config=RunConfig(storage_path=str(scratch)),
        )
        try:
            trainer.fit()
        except ray.train.TrainingFailedError as error:
            raise EngineError(
                f"Training failed: {str(error).strip().splitlines()[-1]} Run the command again to go on."
            ) from error
