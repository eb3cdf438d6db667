"""The routes that pause the engine, and change its weights and its adapters. They have vLLM's and SGLang's names."""

import asyncio
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Literal, TypeVar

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
from rayspec.serve.api_keys import ApiKeys
from rayspec.serve.options import CONTROLS_NEED_KEY
from rayspec.serve.responses import json_response
from rayspec.serve.uploads import Uploads

# There are so many threads that the calls which wait for requests to finish leave a thread free for /resume.
_NUM_THREADS = 64

_Fields = TypeVar("_Fields", bound=Strict)


class UpdateWeightsRequest(Strict):
    model_path: Name
    model: Literal["target", "draft"] = "target"
    weight_version: Annotated[int, Field(ge=0, lt=2**63)] | None = None


class PauseRequest(Strict):
    mode: Literal["wait", "abort", "keep"] = "wait"
    # This is ignored. An update always clears the cache, and without an update the cache cannot change an answer.
    clear_cache: bool = True


class SleepRequest(Strict):
    level: Annotated[int, Field(ge=1, le=2)] = 1  # This is ignored, since both levels free everything.


class UnloadLoraRequest(Strict):
    lora_name: Name


class LoadLoraRequest(UnloadLoraRequest):
    lora_path: Name
    load_inplace: bool = False


class ControlEndpoints:
    """The control routes, which take their fields from the query or from a JSON body.

    They take no place in the queue, because a paused server's queue stays full until /resume is called.
    """

    def __init__(self, controls: Controls, served_names: Collection[str], api_keys: ApiKeys, uploads: Uploads) -> None:
        if not api_keys.are_required:
            raise ConfigError(CONTROLS_NEED_KEY)
        self._controls = controls
        self._served_names = served_names
        self._api_keys = api_keys
        self._uploads = uploads
        self._threads = ThreadPoolExecutor(_NUM_THREADS, "rayspec-control")

    def routes(self) -> list[Route]:
        return [
            self._route("/update_weights_from_disk", UpdateWeightsRequest, self._update_weights),
            self._route("/pause", PauseRequest, self._pause),
            self._route("/resume", Strict, self._resume),
            self._route("/sleep", SleepRequest, self._sleep),
            self._route("/wake_up", Strict, self._wake_up),
            self._route("/v1/load_lora_adapter", LoadLoraRequest, self._load_lora),
            self._route("/v1/unload_lora_adapter", UnloadLoraRequest, self._unload_lora),
        ]

    def _route(self, path: str, fields_class: type[_Fields], action: Callable[[_Fields], Json | None]) -> Route:
        """Make a route that runs `action` on a thread. What `action` returns is added to the response."""

        async def endpoint(request: Request) -> Response:
            self._api_keys.authenticate(request)
            given_fields = await self._read_fields(request)
            try:
                fields = fields_class.model_validate(given_fields)
                outcome = await asyncio.get_running_loop().run_in_executor(self._threads, action, fields)
            except ValidationError as error:
                raise RequestError(explain(error, fields_class)) from None
            except (ConfigError, ModelError) as error:
                raise ApiError(400, str(error)) from None
            return json_response({"success": True, **(outcome or {})})

        return Route(path, endpoint, methods=["POST"])

    async def _read_fields(self, request: Request) -> Json:
        """Merge the query with the body, which takes precedence. A null field counts as absent."""
        fields: Json = dict(request.query_params)
        async with self._uploads.body_of(request) as body:
            if body.strip():
                fields.update(parse_json(body))
        return {key: value for key, value in fields.items() if value is not None}

    def _update_weights(self, fields: UpdateWeightsRequest) -> Json:
        version = self._controls.update_weights(fields.model_path, fields.model, fields.weight_version)
        return {"weights_version": version}

    def _pause(self, fields: PauseRequest) -> None:
        self._controls.pause(fields.mode)

    def _resume(self, _fields: Strict) -> None:
        self._controls.resume()

    def _sleep(self, _fields: SleepRequest) -> None:
        self._controls.set_asleep(True)

    def _wake_up(self, _fields: Strict) -> None:
        self._controls.set_asleep(False)

    def _load_lora(self, fields: LoadLoraRequest) -> None:
        if fields.lora_name in self._served_names:
            raise RequestError("lora_name: the target is served under this name. Choose another.")
        if not fields.load_inplace and fields.lora_name in self._controls.adapters():
            raise RequestError("lora_name: an adapter has this name. To replace it, set load_inplace to true.")
        self._controls.add_adapter(fields.lora_name, fields.lora_path)

    def _unload_lora(self, fields: UnloadLoraRequest) -> None:
        self._controls.remove_adapter(fields.lora_name)
