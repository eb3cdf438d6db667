"""Reads settings from a YAML file, and from `key.path=value` overrides."""

import os
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import yaml

from rayspec.config.settings import MODEL_SECTIONS, merge
from rayspec.errors import ConfigError
from rayspec.files.access import not_text_error, open_text

_Path = str | os.PathLike[str]


def read_settings(path: _Path) -> dict[str, Any]:
    """Read a config file as one layer of settings. `build_config` checks the keys and their values."""
    documents = _parse_documents(_read_text(path), path)
    if len(documents) != 1 or not isinstance(documents[0], dict):
        raise ConfigError(f"{path} must hold one YAML mapping, with sections such as `target:` and `draft:`.")

    settings = documents[0]
    _require_distinct_keys(settings, path)
    return settings


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse strings like `speculation.length=4` into settings."""
    layers = []
    for assignment in assignments:
        key, _, text = assignment.partition("=")
        key = key.strip()
        text = text.strip()
        if not key or not text:
            raise ConfigError(f"Cannot read the setting {assignment!r}. Write it like speculation.length=4.")

        try:
            value = yaml.load(text, _Loader)
        except (yaml.YAMLError, RecursionError):
            value = text  # A value that is not YAML is a plain string.
        layers.append({key: value})
    return merge(*layers)


def _read_text(path: _Path) -> str:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return open_text(file).read()
    except OSError as error:
        raise ConfigError(f"Cannot read the config file {path}: {error.strerror}. Check the path.") from None
    except UnicodeError:
        raise not_text_error(path) from None


def _parse_documents(text: str, path: _Path) -> list[Any]:
    """Return the YAML documents that are not empty."""
    try:
        return [document for document in yaml.load_all(text, _Loader) if document is not None]
    except RecursionError:
        raise ConfigError(f"{path} is nested too deeply. Write sections with plain values in them.") from None
    except yaml.YAMLError as error:
        raise ConfigError(_explain_yaml_error(error, path)) from None


def _explain_yaml_error(error: yaml.YAMLError, path: _Path) -> str:
    place = str(path)
    problem = str(error)
    if isinstance(error, yaml.MarkedYAMLError):
        problem = error.problem or problem
        if error.problem_mark:
            place += f", line {error.problem_mark.line + 1}"

    message = f"{place}: {problem}."
    if "\\t" in problem:
        message += " Indent with spaces, not tabs."
    return message


def _require_distinct_keys(settings: dict[Any, Any], path: _Path) -> None:
    """Refuse a key that is given both with a dot and in its section. The loader refuses any other repeated key."""
    try:
        key_counts = Counter(_key_paths(settings))
    except RecursionError:
        raise ConfigError(f"{path} has an alias of a section inside that section. Remove it.") from None

    for key, count in key_counts.items():
        if count > 1:
            raise ConfigError(
                f"{path}: the key {key} appears twice, once with a dot and once in its section. Keep one."
            )


def _key_paths(settings: dict[Any, Any], prefix: str = "") -> Iterator[str]:
    """Yield the dotted path of each value. `target: NAME` is short for `target.model: NAME`."""
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _key_paths(value, f"{prefix}{key}.")
        elif key in MODEL_SECTIONS and value is not None:
            yield f"{prefix}{key}.model"
        else:
            yield f"{prefix}{key}"


class _Loader(yaml.SafeLoader):
    """A YAML loader that refuses a repeated key and reads 010 as ten. PyYAML keeps the last key, and reads eight."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError) as error:  # PyYAML raises these for a value like 2024-13-45.
            type_name = node.tag.rpartition(":")[2]
            problem = f"YAML takes {node.value!s:.60} for a {type_name}, and it is none. Put it in quotes"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from error

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen_keys = set()
        for key_node, _ in node.value:
            key = str(key_node.value)
            if key in seen_keys:
                problem = f"the key {key} appears twice; keep one"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key_node.start_mark)
            seen_keys.add(key)
        return super().construct_mapping(node, deep)

    def construct_decimal(self, node: yaml.ScalarNode) -> int:
        if node.value.isdigit():
            return int(node.value)
        return int(self.construct_yaml_int(node))


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_decimal)
