"""Answers the prompts of a Ray Data dataset."""

import os
from typing import TYPE_CHECKING, Any

from rayspec.cluster.devices import await_topology
from rayspec.config.sampling_params import SamplingParams
from rayspec.config.settings import Model, build_config, model_settings
from rayspec.errors import ConfigError, RequestError

if TYPE_CHECKING:
    from ray.data import Dataset

__all__ = ["generate"]

_BLOCKS_AT_ONCE = 8  # so that the last answers of one block do not leave the engine half empty
_RESTARTS = 3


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
    result is lazy: the engine starts when that is consumed, and stops when it is done.
    """
    try:
        import ray.data
    except ImportError as error:
        raise ConfigError(f"Ray Data is missing ({error}). Install 'rayspec[data]'.") from error
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    from rayspec.data.stage import Job, Stage, require_columns
    from rayspec.frontend.pairing import read_pair
    from rayspec.frontend.templates import template_dates

    config, params = build_config(settings, model_settings(target, draft)), params or SamplingParams()
    if not isinstance(dataset, ray.data.Dataset):
        raise ConfigError(f"Give a ray.data.Dataset, as ray.data.from_items makes (got a {type(dataset).__name__}).")
    if not isinstance(params, SamplingParams):
        raise RequestError("Give one SamplingParams for all the rows. A `seed` column gives each its own seed.")
    if params.lora is not None and params.lora not in config.lora:
        raise RequestError(f"lora: no adapter is named {params.lora!r:.200}. Add lora={{NAME: FOLDER}} to this call.")
    if schema := dataset.schema(fetch_if_missing=False):
        require_columns(schema.names, column, params)
    # The devices are chosen now, since the dataset's own tasks will take CPUs before the engine starts.
    topology, reason = await_topology(config, read_pair(config).models, embedded=False)
    capacity = config.scheduler.max_running * config.most_decoders
    job = Job(
        config=config,
        planned=(topology.leaving_a_cpu(), reason),
        params=params,
        column=column,
        folder=os.getcwd(),
        date=template_dates.today(),
        rows=dataset.count() if isinstance(dataset, ray.data.dataset.MaterializedDataset) else None,
    )
    return dataset.map_batches(
        Stage,
        fn_constructor_args=(job,),
        batch_size=-(-capacity // params.n),
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(
            size=1, max_tasks_in_flight_per_actor=_BLOCKS_AT_ONCE, max_concurrent_calls_per_actor=_BLOCKS_AT_ONCE
        ),
        num_cpus=0,
        scheduling_strategy=NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False),
        max_restarts=_RESTARTS,
        max_task_retries=_RESTARTS,
    )
