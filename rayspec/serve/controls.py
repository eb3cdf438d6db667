"""The routes that pause the engine, and change its weights and its adapters. They have vLLM's and SGLang's names."""

import asyncio
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from rayspec.actors.client.controls import Controls
from rayspec.api.bodies import Json, parse_json
from rayspec.api.errors import ApiError
from rayspec.config.settings import Name
from rayspec.config.validation import Strict, explain
from rayspec.errors import ConfigError, ModelError, RequestError
from rayspec.serve.gate import Gate
from rayspec.serve.options import CONTROLS_NEED_KEY
from rayspec.serve.responses import json_response

_THREADS = 64  # so many that calls which wait for requests to finish leave a thread for /resume


class Update(Strict):
    model_path: Name
    model: Literal["target", "draft"] = "target"
    weight_version: Annotated[int, Field(ge=0, lt=2**63)] | None = None


class Pause(Strict):
    mode: Literal["wait", "abort", "keep"] = "wait"
    clear_cache: bool = True  # ignored: an update always clears the cache, and without one it cannot change an answer


class Sleep(Strict):
    level: Annotated[int, Field(ge=1, le=2)] = 1  # ignored: both levels free everything


class Unload(Strict):
    lora_name: Name


class Load(Unload):
    lora_path: Name
    load_inplace: bool = False


def control_routes(controls: Controls, served_names: Collection[str], gate: Gate) -> list[Route]:
    """Build the routes, which take their fields from the query or from a JSON body.

    They take no place in the queue, because a paused server's queue stays full until one of them resumes it.
    """
    if not gate.has_key:
        raise ConfigError(CONTROLS_NEED_KEY)
    threads = ThreadPoolExecutor(_THREADS, "rayspec-control")

    def route(path: str, fields: type[Strict], act: Callable[[Any], Json | None]) -> Route:
        async def endpoint(request: Request) -> Response:
            gate.authenticate(request)
            async with gate.uploads.body_of(request) as data:
                body = parse_json(data) if data.strip() else {}
            given = {key: value for key, value in (dict(request.query_params) | body).items() if value is not None}
            try:
                answer = await asyncio.get_running_loop().run_in_executor(threads, act, fields.model_validate(given))
            except ValidationError as error:
                raise RequestError(explain(error, fields)) from None
            except (ConfigError, ModelError) as error:
                raise ApiError(400, str(error)) from None
            return json_response({"success": True} | (answer or {}))

        return Route(path, endpoint, methods=["POST"])

    def update(asked: Update) -> Json:
        return {"weights_version": controls.update_weights(asked.model_path, asked.model, asked.weight_version)}

    def load(asked: Load) -> None:
        if asked.lora_name in served_names:
            raise RequestError("lora_name: the target is served under this name. Choose another.")
        if not asked.load_inplace and asked.lora_name in controls.adapters():
            raise RequestError("lora_name: an adapter has this name. To replace it, set load_inplace to true.")
        controls.add_adapter(asked.lora_name, asked.lora_path)

    return [
        route("/update_weights_from_disk", Update, update),
        route("/pause", Pause, lambda asked: controls.pause(asked.mode)),
        route("/resume", Strict, lambda _: controls.resume()),
        route("/sleep", Sleep, lambda _: controls.set_asleep(True)),
        route("/wake_up", Strict, lambda _: controls.set_asleep(False)),
        route("/v1/load_lora_adapter", Load, load),
        route("/v1/unload_lora_adapter", Unload, lambda asked: controls.remove_adapter(asked.lora_name)),
    ]
