"""`rayspec train`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from rayspec.cli import options
from rayspec.errors import ConfigError


class Fit(StrEnum):
    joint = "joint"
    dspark = "dspark"
    length = "length"
    probe = "probe"


def train(
    prompts: Annotated[
        list[Path], typer.Argument(metavar="PROMPTS...", help='JSON Lines with "prompt" or "messages".')
    ],
    output: Annotated[Path, typer.Option(help="A folder for the heads. An unfinished run in it is resumed.")],
    fit: Annotated[
        Fit,
        typer.Option(
            help="An EAGLE-3 head and its length head; a DSpark drafter; a length head for --draft; or a probe."
        ),
    ] = Fit.joint,
    limit: Annotated[int | None, typer.Option(min=1, help="Use this many prompts of each file.")] = None,
    max_tokens: Annotated[int, typer.Option(min=2, help="The most tokens in an answer.")] = 512,
    temperature: Annotated[float, typer.Option(min=0, help="Of the answers. Use that of your traffic.")] = 0.0,
    seed: Annotated[int, typer.Option(min=0, help="Of the answers and of the training.")] = 0,
    epochs: Annotated[int | None, typer.Option(min=1, help="For a drafter. Default: 4.")] = None,
    draft_vocab: Annotated[int | None, typer.Option(min=2, help="For a drafter. Default: 32000.")] = None,
    devices: Annotated[int | None, typer.Option(min=1, help="For a drafter: GPUs, or CPU workers. Default: 1.")] = None,
    config: options.ConfigFile = None,
    target: options.Target = None,
    draft: options.Draft = None,
    overrides: options.Overrides = None,
    address: options.Address = None,
) -> None:
    """Train a drafter and length predictors on a target's own answers."""
    from rayspec.config.settings import build_config
    from rayspec.tools.workload import read_labelled

    if fit not in (Fit.joint, Fit.dspark) and (epochs or draft_vocab or devices):
        raise ConfigError("--epochs, --draft-vocab and --devices are for --fit joint and dspark. Remove them.")
    settings = options.settings_from(config, target, draft, overrides)
    checked = build_config(settings)
    if checked.reward.on:
        raise ConfigError("Heads are trained on the target's own answers. Remove the reward settings.")
    labelled = [each for path in prompts for each in read_labelled(path, limit)]

    from rayspec.tools.training.recipe import Recipe
    from rayspec.tools.training.run import train

    answers = checked.target_model, fit.value, max_tokens, temperature, seed
    recipe = Recipe(output.resolve(), *answers, epochs or 4, draft_vocab or 32000, devices or 1)
    train(recipe, labelled, settings, address)
