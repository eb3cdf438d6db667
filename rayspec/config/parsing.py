"""Reads settings from a YAML file, and from `key.path=value` overrides."""

import os
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import yaml

from rayspec.config.settings import merge
from rayspec.errors import ConfigError
from rayspec.files.access import not_text_error, open_text


def read_settings(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            text = open_text(file).read()
        documents = [each for each in yaml.load_all(text, _Loader) if each is not None]
    except OSError as error:
        raise ConfigError(f"Cannot read the config file {path}: {error.strerror}. Check the path.") from None
    except UnicodeError:
        raise not_text_error(path) from None
    except RecursionError:
        raise ConfigError(f"{path} is nested too deeply. Write sections with plain values in them.") from None
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or error
        advice = " Indent with spaces, not tabs." if "\\t" in str(problem) else ""
        raise ConfigError(f"{path}{f', line {mark.line + 1}' if mark else ''}: {problem}.{advice}") from None
    if len(documents) != 1 or not all(isinstance(each, dict) for each in documents):
        raise ConfigError(f"{path} must hold one YAML mapping, with sections such as `target:` and `draft:`.")
    try:
        keys = Counter(_key_paths(documents[0]))
    except RecursionError:
        raise ConfigError(f"{path} has an alias of a section inside that section. Remove it.") from None
    for key, count in keys.items():
        if count > 1:
            raise ConfigError(
                f"{path}: the key {key} appears twice, once with a dot and once in its section. Keep one."
            )
    return documents[0]


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse strings like `speculation.length=4` into settings."""
    layers = []
    for assignment in assignments:
        path, equals, text = (part.strip() for part in assignment.partition("="))
        if not (path and equals and text):
            raise ConfigError(f"Cannot read the setting {assignment!r}. Write it like speculation.length=4.")
        try:
            value = yaml.load(text, _Loader)
        except (yaml.YAMLError, RecursionError):
            value = text
        layers.append({path: value})
    return merge(*layers)


def _key_paths(settings: dict[Any, Any], prefix: str = "") -> Iterator[str]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _key_paths(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}{'.model' * (key in ('target', 'draft') and value is not None)}"


class _Loader(yaml.SafeLoader):
    """A YAML loader that refuses a repeated key and reads 010 as ten. PyYAML keeps the last key, and reads eight."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError) as error:  # PyYAML raises these for 2024-13-45
            problem = (
                f"YAML takes {node.value!s:.60} for a {node.tag.rpartition(':')[2]}, and it is none. Put it in quotes"
            )
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from error

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                problem = f"the key {key.value} appears twice; keep one"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def construct_decimal(self, node: yaml.ScalarNode) -> int:
        return int(node.value) if node.value.isdigit() else int(self.construct_yaml_int(node))


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_decimal)
