"""`rayspec soak`."""

from typing import Annotated

import typer

from rayspec.cli import options


def soak(
    minutes: Annotated[float, typer.Option(min=0.01, help="How long to run.")] = 20,
    faults: Annotated[int, typer.Option(min=1, help="How many to inject.")] = 30,
    clients: Annotated[int, typer.Option(min=1, help="Requests at once.")] = 16,
    seed: Annotated[int, typer.Option(help="Of the requests and the faults.")] = 0,
    config: options.ConfigFile = None,
    target: options.Target = None,
    draft: options.Draft = None,
    overrides: options.Overrides = None,
) -> None:
    """Break an engine and change its weights under traffic, on an embedded Ray, and check every answer."""
    settings = options.settings_from(config, target, draft, overrides)

    from rayspec.tools.soak.run import soak

    soak(settings, minutes, faults, clients, seed)
