"""Runs the application for the life of this program."""

import contextlib
import logging
import signal
import sys
import threading
import time
from typing import Any

import ray
from ray.exceptions import RayError

from rayspec.actors.client.launch import Launch
from rayspec.cluster.imports import import_quickly
from rayspec.cluster.ray_internals import silence_task_errors
from rayspec.config.settings import Config
from rayspec.errors import ResourceError
from rayspec.serve.options import DRAIN_SECONDS, ServerOptions
from rayspec.serve.placeholder import Placeholder

logger = logging.getLogger("rayspec")

_NAME = "rayspec"
_QUIET = {"log_level": "WARNING", "enable_access_log": False}


def run_server(
    config: Config, address: str | None, host: str, port: int, options: ServerOptions, placeholder: Placeholder
) -> None:
    """Serve until SIGTERM, and then until the running requests have finished. Ctrl-C does not wait for them."""
    if not options.api_key and host not in ("127.0.0.1", "localhost", "::1"):
        logger.warning("Anyone who can reach %s can use this server. Set --api-key or RAYSPEC_API_KEY.", host)
    with contextlib.ExitStack() as undo:
        launch = Launch(config, address, True, undo)
        _require_no_serve()
        import_quickly("rayspec.serve.deployment")  # while the workers start
        try:
            handle = _start(launch, host, port, options, placeholder, undo)
            terminated = threading.Event()
            signal.signal(signal.SIGTERM, lambda *_: terminated.set())
            print(f"Serving on http://{f'[{host}]' if ':' in host else host}:{port}/v1", file=sys.stderr, flush=True)
            terminated.wait()
            logger.info("Stopping, once the running requests have finished.")
            _drain(handle)
        except BaseException:
            launch.stop()  # This comes first, or Serve's shutdown would wait for the requests or the loading.
            raise


def _start(
    launch: Launch, host: str, port: int, options: ServerOptions, placeholder: Placeholder, undo: contextlib.ExitStack
) -> Any:
    """Load the engine and start Serve, side by side if they can share the port. Returns the application's handle."""
    from ray import serve
    from ray.serve.exceptions import RayServeException

    from rayspec.serve.deployment import bind

    # Only processes of one user can share a port, and another cluster's may be anyone's.
    if not (launch.embedded and placeholder.keep_connections()):
        launch.finish()
        placeholder.close()
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    undo.callback(serve.shutdown)
    undo.callback(silence_task_errors)
    try:
        serve.start(proxy_location="HeadOnly", http_options={"host": host, "port": port}, logging_config=_QUIET)
        target = serve.RunTarget(bind(launch.begin_loading(), options), _NAME, logging_config=_QUIET)
        (handle,) = serve.run_many(
            [target], wait_for_ingress_deployment_creation=False, wait_for_applications_running=False
        )
        deadline = launch.finish().timeouts.job + time.monotonic()
        while (application := serve.status().applications[_NAME]).status != "RUNNING":
            if application.status == "DEPLOY_FAILED" or time.monotonic() > deadline:
                causes = [application.message, *(each.message for each in application.deployments.values())]
                raise RuntimeError("\n".join(["No answer within timeouts.job.", *filter(None, causes)]))
            time.sleep(0.05)
    except (RayServeException, RuntimeError, TimeoutError) as error:
        cause = str(error).strip().splitlines()[-1]
        raise ResourceError(f"Ray Serve did not start on {host}:{port}: {cause}") from error
    placeholder.close()
    return handle


def _drain(handle: Any) -> None:
    """Wait for the running requests, which `serve.shutdown` would cut."""
    try:
        handle.drain.remote().result(timeout_s=DRAIN_SECONDS)
    except (TimeoutError, RayError) as error:
        logger.warning("Stopping before every request has finished: %r", error, exc_info=True)


def _require_no_serve() -> None:
    """Refuse a cluster on which Serve runs. It has one address for the whole cluster, which cannot change."""
    if any(actor["namespace"] == "serve" for actor in ray.util.list_named_actors(all_namespaces=True)):
        raise ResourceError(
            "Ray Serve already runs on this cluster, with a host and port of its own. "
            "Add the application with `serve run rayspec.serve:build_app`, or run `serve shutdown` first."
        )
