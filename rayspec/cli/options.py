"""The options of every command that runs models."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from rayspec.errors import ConfigError
from rayspec.speculation.proposers import LOOKUPS

ConfigFile = Annotated[Path | None, typer.Option("--config", metavar="FILE", help="A YAML file of settings.")]
Target = Annotated[str | None, typer.Option(metavar="MODEL", help="The target: a hub name or a folder.")]
Draft = Annotated[
    str | None, typer.Option(metavar="MODEL", help=f"The drafter: a hub name, a folder, {', '.join(LOOKUPS)} or none.")
]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a setting. Can be repeated.")
]
Address = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="A Ray cluster. Default: RAY_ADDRESS, or else an embedded Ray.")
]
Trace = Annotated[Path | None, typer.Option(metavar="FILE", help="Write a Perfetto timeline of the steps here.")]
ServedNames = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="Another name that requests may give the model. Can be repeated."),
]
ReasoningParser = Annotated[
    str | None, typer.Option(metavar="auto|NAME", help="Return every chat's reasoning apart from its content.")
]
ToolCallParser = Annotated[
    str | None, typer.Option(metavar="auto|NAME", help="The format of tool calls. Default: the chat template's.")
]
ChatTemplate = Annotated[Path | None, typer.Option(metavar="FILE", help="A chat template, in place of the model's.")]


def layered(file: Path | None, target: str | None, draft: str | None, overrides: list[str] | None) -> dict[str, Any]:
    """Merge the file, then --target and --draft, then --set. They are unchecked, since a variant may add to them."""
    from rayspec.config.parsing import parse_overrides, read_settings
    from rayspec.config.settings import merge, model_settings

    return merge(read_settings(file) if file else {}, model_settings(target, draft), parse_overrides(overrides or []))


def settings_from(
    file: Path | None,
    target: str | None,
    draft: str | None,
    overrides: list[str] | None,
    trace: Path | None = None,
    chat_template: Path | None = None,
) -> dict[str, Any]:
    """Merge the settings as `layered` does, and check them."""
    from rayspec.config.settings import build_config, merge

    files = {"trace": trace, "target.chat_template": chat_template}
    settings = merge(layered(file, target, draft, overrides), {key: path for key, path in files.items() if path})
    build_config(settings)
    return settings


def counts(flag: str, text: str) -> list[int]:
    if not re.fullmatch(r"[1-9]\d*(, *[1-9]\d*)*", text):
        raise ConfigError(f"Cannot read {flag} {text}. Give positive numbers, like 4 or 1,4,16.")
    return list(dict.fromkeys(map(int, text.split(","))))
