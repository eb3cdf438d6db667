"""The Ray Serve deployment, and the builder that `serve run` and `serve deploy` call."""

import asyncio
import contextlib
import gc
import uuid
from collections.abc import Mapping
from typing import Any

from ray import serve
from starlette.types import ASGIApp

from rayspec.actors.client.connection import Connection
from rayspec.actors.client.engine_handle import EngineHandle
from rayspec.actors.client.launch import attach
from rayspec.config.parsing import parse_overrides, read_settings
from rayspec.config.settings import build_config, merge
from rayspec.errors import ConfigError
from rayspec.files.log_output import log_to_stderr
from rayspec.serve.api_keys import ApiKeys, hash_api_key
from rayspec.serve.app import build_asgi_app
from rayspec.serve.engine_keeper import OwnEngine, open_own_engine, release_own_engines
from rayspec.serve.gate import Gate
from rayspec.serve.options import DRAIN_SECONDS, ServerOptions, read_options

# `Gate` answers an overload, with OpenAI's body. Ray Serve's own default limit of 5 requests would cap the batch.
_MAX_ONGOING_REQUESTS = 100_000
_ATTACH_SECONDS = 3600


def build_app(args: Mapping[str, Any]) -> Any:
    """Build the Serve application. `args` holds its options and the engine's settings, nested or as `key.path`."""
    given_options = {}
    nested_settings = {}
    overrides = []
    for key, value in args.items():
        if key in ServerOptions.model_fields:
            given_options[key] = value
        elif "." in key:
            overrides.append(f"{key}={value}")
        else:
            nested_settings[key] = value
    options = read_options(given_options)

    if options.engine:
        if nested_settings or overrides or options.config:
            raise ConfigError(f"The engine {options.engine!r} has its settings already. Give either it or settings.")
        return _bind(options.engine, options)

    file_settings = {}
    if options.config:
        file_settings = read_settings(options.config)
    settings = merge(file_settings, nested_settings, parse_overrides(overrides))
    config = build_config(settings, also=ServerOptions.model_fields)
    config.require_no_adapter_named(options.served_model_name)
    return _bind(OwnEngine(config, build_id=uuid.uuid4().hex), options)


def _bind(engine: OwnEngine | str, options: ServerOptions) -> Any:
    deployment = serve.deployment(
        serve.ingress()(_HttpReplica),
        name="rayspec",
        max_ongoing_requests=_MAX_ONGOING_REQUESTS,
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
        ray_actor_options={"num_cpus": 0},
        logging_config={"enable_access_log": False},
    )

    # Ray records a deployment's arguments, so only the hashes of the API keys are among them.
    key_hashes = [hash_api_key(key) for key in options.api_key or ()]
    options_without_keys = options.model_copy(update={"api_key": None})
    return deployment.bind(engine, options_without_keys, key_hashes)


class _HttpReplica:
    """The Ray Serve replica that handles HTTP. `engine` is the application's own engine, or a running engine's name."""

    _undo: contextlib.ExitStack | None = None  # Ray Serve calls `__del__` even if the constructor has failed.

    async def __init__(  # type: ignore[misc]
        self, engine: OwnEngine | str, options: ServerOptions, key_hashes: list[bytes]
    ) -> None:
        log_to_stderr(options.log_level)
        with contextlib.ExitStack() as undo:
            handle = await asyncio.to_thread(_open_engine, engine, undo)
            connection = Connection(handle)
            undo.callback(connection.close)

            gate = Gate(handle.capacity + options.max_queued)
            self._app = build_asgi_app(connection, options, ApiKeys(key_hashes), gate)
            self._undo = undo.pop_all()
        gc.freeze()  # Otherwise a large body would make each full collection walk all that has been imported.

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._app

    def __del__(self) -> None:
        if self._undo:
            self._undo.close()


def _open_engine(engine: OwnEngine | str, undo: contextlib.ExitStack) -> EngineHandle:
    if isinstance(engine, OwnEngine):
        return open_own_engine(engine, undo)
    release_own_engines()
    return attach(engine, address=None, seconds=_ATTACH_SECONDS, undo=undo)
