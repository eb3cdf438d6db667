"""The Serve deployment, and the builder that `serve run` and `serve deploy` call."""

import asyncio
import contextlib
import gc
import uuid
from collections.abc import Mapping
from typing import Any

from ray import serve

from rayspec.actors.client.connection import Connection
from rayspec.actors.client.launch import Loading, attach
from rayspec.cluster.logs import LogBuffer, forward
from rayspec.config.parsing import parse_overrides, read_settings
from rayspec.config.settings import build_config, merge
from rayspec.errors import ConfigError
from rayspec.files.log_output import log_to_stderr
from rayspec.sampling.token_table import load_token_table
from rayspec.serve.engine_keeper import OwnEngine, open_own_engine, release_own_engines
from rayspec.serve.gate import Gate, digest
from rayspec.serve.options import DRAIN_SECONDS, ServerOptions, read_options
from rayspec.serve.routes import build_routes

# Overload is answered by our own gate, with OpenAI's body. Serve's default of 5 would cap the batch.
_SERVE_REQUEST_LIMIT = 100_000
_ATTACH_SECONDS = 3600


class _Server:
    """The deployment. `source` is the application's own engine, a running engine's name, or an engine that loads."""

    async def __init__(  # type: ignore[misc]
        self, source: OwnEngine | str | Loading, options: ServerOptions, keys: list[bytes]
    ) -> None:
        with contextlib.ExitStack() as undo:
            log_to_stderr(options.log_level)
            self._log = undo.enter_context(contextlib.ExitStack())
            if isinstance(source, OwnEngine):
                handle = await asyncio.to_thread(open_own_engine, source, undo)
            elif isinstance(source, str):
                await asyncio.to_thread(release_own_engines)
                handle = await asyncio.to_thread(attach, source, None, _ATTACH_SECONDS, undo)
            else:
                self._log.callback(forward(LogBuffer.of_actor(options.log_level), source.actor).close)
                load_token_table(source.vocabulary)  # while the weights load
                handle = await asyncio.to_thread(source.handle)
            connection = Connection(handle)
            undo.callback(connection.close)
            self._gate = Gate(keys, handle.capacity + options.max_queued)
            self._routes = build_routes(connection, options, self._gate)
            self._undo = undo.pop_all()
        gc.freeze()  # or a large body would make each full collection walk all that was imported

    def __serve_build_asgi_app__(self) -> Any:
        return self._routes

    async def drain(self) -> None:
        """Refuse new requests, and return once the running ones have been sent. The caller limits the wait."""
        self._gate.closed = True
        while self._gate.busy:
            await asyncio.sleep(0.1)
        await asyncio.sleep(1)  # for the last bytes to pass the proxy
        await asyncio.to_thread(self._log.close)

    def __del__(self) -> None:
        if hasattr(self, "_undo"):
            self._undo.close()


def build_app(args: Mapping[str, Any]) -> Any:
    """Build the Serve application. `args` holds its options and the engine's settings, nested or as `key.path`."""
    own = {key: value for key, value in args.items() if key in ServerOptions.model_fields}
    dotted = [f"{key}={value}" for key, value in args.items() if "." in key]
    nested = {key: value for key, value in args.items() if key not in own and "." not in key}
    options = read_options(own)
    if options.engine:
        if nested or dotted or options.config:
            raise ConfigError(f"The engine {options.engine!r} has its settings already. Give either it or settings.")
        return bind(options.engine, options)
    settings = merge(read_settings(options.config) if options.config else {}, nested, parse_overrides(dotted))
    config = build_config(settings, also=ServerOptions.model_fields)
    config.require_no_adapter_named(options.served_model_name)
    return bind(OwnEngine(config, build_id=uuid.uuid4().hex), options)


def bind(source: OwnEngine | str | Loading, options: ServerOptions) -> Any:
    deployment = serve.deployment(
        serve.ingress()(_Server),
        name="rayspec",
        max_ongoing_requests=_SERVE_REQUEST_LIMIT,
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
        ray_actor_options={"num_cpus": 0},
        logging_config={"enable_access_log": False},
    )
    keys = [digest(key) for key in options.api_key or ()]
    return deployment.bind(source, options.model_copy(update={"api_key": None}), keys)
