"""`rayspec serve`, which checks its flags, opens its port, and then starts the engine."""

import contextlib
from typing import Annotated

import typer

from rayspec.cli import options
from rayspec.errors import ConfigError


def serve(
    host: Annotated[str, typer.Option(help="The address to listen on; 0.0.0.0 for all.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port.")] = 8000,
    api_key: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY", help="Clients must send it. Can be repeated. Default: RAYSPEC_API_KEY."),
    ] = None,
    share_between_callers: Annotated[
        bool,
        typer.Option("--share-between-callers", help="Let all callers share cached prefixes and earlier answers."),
    ] = False,
    served_model_name: options.ServedNames = None,
    max_queued: Annotated[int | None, typer.Option(help="Waiting requests before 429. Default: 256.")] = None,
    reasoning_parser: options.ReasoningParser = None,
    tool_call_parser: options.ToolCallParser = None,
    chat_template: options.ChatTemplate = None,
    allowed_origins: Annotated[
        list[str] | None, typer.Option(metavar="ORIGIN", help="Let this origin's web pages call it. Can be repeated.")
    ] = None,
    log_level: Annotated[
        str | None, typer.Option(metavar="LEVEL", help="debug (with prompts), info (the default), warning or error.")
    ] = None,
    metric_prefix: Annotated[
        str | None, typer.Option(metavar="PREFIX", help="Default: rayspec. Give vllm for its dashboards.")
    ] = None,
    enable_controls: Annotated[
        bool, typer.Option("--enable-controls", help="Add the routes that pause, and that load weights and adapters.")
    ] = False,
    config: options.ConfigFile = None,
    target: options.Target = None,
    draft: options.Draft = None,
    overrides: options.Overrides = None,
    address: options.Address = None,
    trace: options.Trace = None,
) -> None:
    """Serve OpenAI's and Anthropic's APIs."""
    # These imports wait until here, so that the other commands and `--help` start quickly.
    from rayspec.config.settings import build_config
    from rayspec.files.log_output import log_to_stderr
    from rayspec.serve.options import CONTROLS_NEED_KEY, read_options
    from rayspec.serve.standalone.http_server import HttpServer

    settings = options.settings_from(config, target, draft, overrides, trace, chat_template)
    engine_config = build_config(settings)

    flags = {
        "api_key": api_key,
        "share_between_callers": share_between_callers,
        "served_model_name": served_model_name,
        "max_queued": max_queued,
        "reasoning_parser": reasoning_parser,
        "tool_call_parser": tool_call_parser,
        "allowed_origins": allowed_origins,
        "log_level": log_level,
        "metric_prefix": metric_prefix,
        "enable_controls": enable_controls,
    }
    given_flags = {name: value for name, value in flags.items() if value is not None}
    server_options = read_options(given_flags)
    if enable_controls and not server_options.api_key:
        raise ConfigError(CONTROLS_NEED_KEY)
    engine_config.require_no_adapter_named(server_options.served_model_name)

    log_to_stderr(server_options.log_level)
    with contextlib.closing(HttpServer(host, port)) as http_server:
        # This module imports Ray, so the port is opened first.
        from rayspec.serve.standalone.lifecycle import run_server

        run_server(engine_config, address, server_options, http_server)
