"""Answers the prompts with the engine, and stores the hidden states that training reads."""

import contextlib
import datetime
import logging
from typing import Any

from rayspec.actors.client.connection import Connection
from rayspec.actors.router.actor import Router
from rayspec.actors.worker.actor import WorkerActor
from rayspec.cluster.calls import remote, result
from rayspec.config.sampling_params import SamplingParams
from rayspec.config.settings import Config
from rayspec.errors import RequestError
from rayspec.files.progress import progress_bar
from rayspec.frontend.outputs import Output
from rayspec.protocol import EngineRequest
from rayspec.tools.training.examples import Example, write_shard
from rayspec.tools.training.provenance import connect_to_target, record_fingerprint, require_same_states
from rayspec.tools.training.recipe import Recipe
from rayspec.tools.workload import Labelled

logger = logging.getLogger("rayspec")

_SHARD = 256  # A shard has this many prompts.
_SHARD_BYTES = 2 << 30
_CONTEXT = 2048  # Longer examples cost far more to train on, and teach no more.


def collect(
    recipe: Recipe,
    prompts: list[Labelled],
    config: Config,
    address: str | None,
    aux_layers: tuple[int, ...],
    width: int,
) -> None:
    """Answer the prompts and store their states, a shard at a time. Shards that an earlier run finished are kept."""
    size = max(8, min(_SHARD, _SHARD_BYTES // (8 * width * 2 * recipe.max_tokens)))
    paths = {first: recipe.states / f"{first:08}.safetensors" for first in range(0, len(prompts), size)}
    missing = {
        first: range(first, min(first + size, len(prompts))) for first, path in paths.items() if not path.exists()
    }
    reads_head = recipe.fit == "length"
    with contextlib.ExitStack() as undo:
        # The engine starts even if no shard is missing, because only it can show whose states the shards hold.
        connection = connect_to_target(recipe, config, address, undo)
        require_same_states(recipe, lambda example: read_states(connection, example, (), draft=reads_head))
        record_fingerprint(recipe, connection.handle.fingerprint)
        if not missing:
            return
        date = recipe.first_date()
        done = len(prompts) - sum(map(len, missing.values()))
        bar = undo.enter_context(progress_bar("Answering", len(prompts), done, "prompt"))
        for first, indices in missing.items():
            requests = {
                index: each
                for index in indices
                if (each := _request(connection, recipe, prompts, index, str(first), date))
            }
            outputs = connection.answers(list(requests.values()))
            examples = [
                _example(index, prompts[index].source, output) for index, output in zip(requests, outputs, strict=True)
            ]
            states = []
            for example in examples:
                states.append(read_states(connection, example, aux_layers, draft=reads_head))
                bar.update()
            write_shard(paths[first], examples, states)


def _request(
    connection: Connection, recipe: Recipe, prompts: list[Labelled], index: int, salt: str, date: datetime.date
) -> EngineRequest | None:
    """Make a prompt's request, or return None if the prompt is unusable.

    Reading the states overwrites the cache, so each shard needs a salt of its own.
    """
    params = SamplingParams(
        max_tokens=recipe.max_tokens, temperature=recipe.temperature, seed=recipe.seed + index, cache_salt=salt
    )
    try:
        request = connection.encoder.request_for(prompts[index].messages, params, today=date)
        if len(request.prompt) > _CONTEXT:
            raise RequestError(f"It has more than {_CONTEXT} tokens.")
        return request
    except RequestError as error:
        logger.warning("Leaving out %s: %s", prompts[index].place, error)
        return None


def _example(index: int, source: str, output: Output) -> Example:
    prompt = output.prompt_token_ids
    return Example(index, source, prompt + output.token_ids, len(prompt), output.finish_reason == "length")


def read_states(connection: Connection, example: Example, aux_layers: tuple[int, ...], draft: bool) -> dict[str, Any]:
    ranks, _ = connection.ask(Router.workers)
    calls = []
    for rank in ranks:
        calls.append(remote(rank, WorkerActor.hidden_states, example.tokens, example.prompt_length, aux_layers, draft))
    return result(calls, connection.handle.timeouts.job, "reading hidden states")[0]
