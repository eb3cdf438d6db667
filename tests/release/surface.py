"""The public API, flags, settings and request fields, as lines of text. A later release may only add lines."""

import dataclasses
import inspect
import typing

import typer
from pydantic import BaseModel

import rayspec
import rayspec.data
from rayspec.actors.replica.sequences import DraftActor, TargetActor
from rayspec.api.anthropic.requests import CountRequest, MessagesRequest
from rayspec.api.bodies import HARMLESS
from rayspec.api.openai import requests
from rayspec.api.openai.responses_request import ResponsesRequest
from rayspec.cli.main import app
from rayspec.config.settings import Config
from rayspec.serve import build_app
from rayspec.serve.deployment import ServerOptions

_BODIES = {
    "chat": requests.ChatRequest,
    "completion": requests.CompletionRequest,
    "tokenize": requests.TokenizeRequest,
    "detokenize": requests.DetokenizeRequest,
    "responses": ResponsesRequest,
    "messages": MessagesRequest,
    "count_tokens": CountRequest,
}
_UNPINNED_DEFAULTS = {"setting target.activations"}  # The default may follow the CPU. The fingerprint covers it.


def surface():
    lines = [line for name in rayspec.__all__ for line in _exported(name, getattr(rayspec, name))]
    lines += [f"rayspec.{name}" for name in ("__version__", "data") if hasattr(rayspec, name)]
    lines += _signature("data.generate", rayspec.data.generate)
    lines += _signature("serve.build_app", build_app)
    lines += _signature("ModelActors.draft.propose", DraftActor.propose)
    lines += _signature("ModelActors.target.verify", TargetActor.verify)
    lines += [*_fields("setting ", Config), *_fields("build_app ", ServerOptions), *_commands()]
    for name, body in _BODIES.items():
        lines += _fields(f"{name} body ", body)
        lines += [f"{name} body {key}" for key in body.passed_on | HARMLESS]
    return set(lines)


def _exported(name, kind):
    if issubclass(kind, Exception):
        yield from (f"{name} is a {base.__name__}" for base in kind.__mro__[1:-1])
        return
    if issubclass(kind, BaseModel):
        yield from _fields(f"{name}.", kind)
        return
    yield from _signature(name, kind)
    if dataclasses.is_dataclass(kind):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(kind))
    for member, value in vars(kind).items():
        if member in ("__enter__", "__exit__") or not member.startswith("_"):
            yield f"{name}.{member}"
            if callable(value) or isinstance(value, classmethod):
                yield from _signature(f"{name}.{member}", getattr(kind, member))


def _signature(name, function):
    """The list of required parameters is a line too, so that a new one must have a default."""
    parameters = list(inspect.signature(function).parameters.values())
    required = [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    form = "async " if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function) else ""
    yield f"{form}{name}() requires {', '.join(required) or 'nothing'}"
    for index, each in enumerate(parameters):
        place = f"argument {index}" if each.kind == each.POSITIONAL_OR_KEYWORD else each.kind.description
        yield f"{name}() {place} {each.name}" + ("" if each.default is each.empty else f" = {each.default!r}")


def _fields(prefix, model):
    for name, field in model.model_fields.items():
        key = prefix + (field.alias or name)
        kinds = list(_parts(field.annotation))
        sections = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)]
        plain = not (sections or field.is_required())
        yield key
        if plain and key not in _UNPINNED_DEFAULTS:
            yield f"{key} = {field.get_default(call_default_factory=True)!r}"
        for section in sections:
            yield from _fields(f"{key}.", section)
        for kind in kinds:
            if typing.get_origin(kind) is typing.Literal:
                yield from (f"{key} can be {value!r}" for value in typing.get_args(kind) if isinstance(value, str))


def _parts(annotation):
    yield annotation
    for argument in typing.get_args(annotation):
        yield from _parts(argument)


def _commands():
    root = typer.main.get_command(app)
    for name, command in {"rayspec": root, **{f"rayspec {k}": v for k, v in root.commands.items()}}.items():
        yield f"{name} requires {', '.join(each.opts[0] for each in command.params if each.required) or 'nothing'}"
        for each in command.params:
            yield from (f"{name} {flag} = {each.default}" for flag in each.opts)
