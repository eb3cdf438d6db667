"""Answers the prompts of a Ray Data dataset."""

import math
import os
from typing import TYPE_CHECKING, Any

from rayspec.cluster.devices import await_topology
from rayspec.config.sampling_params import SamplingParams
from rayspec.config.settings import Model, build_config, model_settings
from rayspec.errors import ConfigError, RequestError

if TYPE_CHECKING:
    from ray.data import Dataset

__all__ = ["generate"]

# The stage works on several blocks at once, so that the last answers of one block do not leave the engine half empty.
_BLOCKS_IN_FLIGHT = 8
_MAX_RESTARTS = 3


def generate(
    dataset: "Dataset",
    target: Model | None = None,
    draft: Model | None = None,
    params: SamplingParams | None = None,
    column: str = "prompt",
    **settings: Any,
) -> "Dataset":
    """Return a dataset in which each row has gained `text`, `token_ids`, `finish_reason`, `seed` and `error`.

    `column` holds texts, token ids or conversations. The other arguments are those of `Engine`. Like any dataset, the
    result is lazy: the engine starts when the result is consumed, and stops after the last row.
    """
    try:
        import ray.data
    except ImportError as error:
        raise ConfigError(f"Ray Data is missing ({error}). Install 'rayspec[data]'.") from error
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    from rayspec.data.columns import require_columns
    from rayspec.data.stage import GenerateJob, GenerateStage
    from rayspec.frontend.pairing import read_pair
    from rayspec.frontend.templates import template_dates

    config = build_config(settings, model_settings(target, draft))
    params = params or SamplingParams()
    if not isinstance(dataset, ray.data.Dataset):
        raise ConfigError(f"Give a ray.data.Dataset, as ray.data.from_items makes (got a {type(dataset).__name__}).")
    if not isinstance(params, SamplingParams):
        raise RequestError("Give one SamplingParams for all the rows. A `seed` column gives each its own seed.")
    if params.lora is not None and params.lora not in config.lora:
        raise RequestError(f"lora: no adapter is named {params.lora!r:.200}. Add lora={{NAME: FOLDER}} to this call.")

    schema = dataset.schema(fetch_if_missing=False)
    if schema:
        require_columns(schema.names, column, params)

    # The devices are chosen here, since the dataset's own tasks will take CPUs before the engine starts.
    topology, topology_reason = await_topology(config, read_pair(config).models, embedded=False)

    num_rows = None
    if isinstance(dataset, ray.data.dataset.MaterializedDataset):
        num_rows = dataset.count()

    job = GenerateJob(
        config=config,
        topology=topology.leaving_a_cpu(),
        topology_reason=topology_reason,
        params=params,
        prompt_column=column,
        working_directory=os.getcwd(),
        date=template_dates.today(),
        num_rows=num_rows,
    )
    max_running_requests = config.scheduler.max_running * config.most_decoders
    one_actor = ray.data.ActorPoolStrategy(
        size=1,
        max_tasks_in_flight_per_actor=_BLOCKS_IN_FLIGHT,
        max_concurrent_calls_per_actor=_BLOCKS_IN_FLIGHT,
    )
    on_driver_node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return dataset.map_batches(
        GenerateStage,
        fn_constructor_args=(job,),
        batch_size=math.ceil(max_running_requests / params.n),  # The samples of one batch fill the engine.
        batch_format="pyarrow",
        compute=one_actor,
        num_cpus=0,
        scheduling_strategy=on_driver_node,
        max_restarts=_MAX_RESTARTS,
        max_task_retries=_MAX_RESTARTS,
    )
