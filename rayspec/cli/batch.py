"""`rayspec batch`."""

from typing import Annotated

import typer

from rayspec.cli import options


def batch(
    source: Annotated[str, typer.Argument(metavar="IN", help="A path or URI: JSON Lines or Parquet.")],
    destination: Annotated[
        str, typer.Argument(metavar="OUT", help="A path or URI: JSON Lines, or a .parquet table. A rerun resumes it.")
    ],
    max_tokens: Annotated[int | None, typer.Option(help="For lines without one. Default for plain lines: 256.")] = None,
    temperature: Annotated[float | None, typer.Option(help="For lines without one.")] = None,
    seed: Annotated[int | None, typer.Option(help="For lines without one. Default: a hash of the line.")] = None,
    served_model_name: options.ServedNames = None,
    reasoning_parser: options.ReasoningParser = None,
    tool_call_parser: options.ToolCallParser = None,
    chat_template: options.ChatTemplate = None,
    config: options.ConfigFile = None,
    target: options.Target = None,
    draft: options.Draft = None,
    overrides: options.Overrides = None,
    address: options.Address = None,
    trace: options.Trace = None,
) -> None:
    """Answer a file of requests."""
    from rayspec.config.sampling_params import SamplingParams
    from rayspec.config.settings import build_config
    from rayspec.frontend.parser_names import Parsers

    given = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    defaults = {key: value for key, value in given.items() if value is not None}
    SamplingParams(**defaults)
    settings = build_config(options.settings_from(config, target, draft, overrides, trace, chat_template))
    parsers = Parsers(reasoning_parser, tool_call_parser or "auto")

    from rayspec.batch.job import BatchJob

    BatchJob(source, destination, settings, defaults, served_model_name or [], parsers).run(address)
