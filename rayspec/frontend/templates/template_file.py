"""Reads a chat template that a user gives in place of the model's."""

import json
import re
from typing import Any

from rayspec.errors import ConfigError, RequestError
from rayspec.files.access import open_text
from rayspec.frontend.templates.chat_template import ChatTemplate


def use_template(tokenizer: Any, path: str) -> None:
    """Give the tokenizer the template in a Jinja file, or in a JSON file such as tokenizer_config.json."""
    try:
        with open(path, "rb") as file:
            template = open_text(file, path).read()
    except OSError as error:
        raise ConfigError(f"Cannot read the chat template {path!s:.200}: {error.strerror}. Give a file.") from None
    except UnicodeError:
        raise ConfigError(f"{path} is neither UTF-8 nor UTF-16. Save it as UTF-8.") from None
    if template.lstrip().startswith("```"):
        raise ConfigError(f"{path} starts with a Markdown fence, which would go into every prompt. Remove the fences.")
    try:
        template = json.loads(template)
    except (ValueError, RecursionError) as error:
        if re.search(r"""["']chat_template["']\s*:""", template):  # as Jinja, it would render, with the JSON around it
            raise ConfigError(f"{path} is not valid JSON ({error}). Correct it, or give the Jinja alone.") from None
    if isinstance(template, dict):
        template = template.get("chat_template")
    if isinstance(template, list) and all(isinstance(each, dict) for each in template):
        template = {each.get("name"): each.get("template") for each in template}
    if not template:
        raise ConfigError(f"{path} holds no chat template. Give Jinja, or JSON with the key chat_template.")
    tokenizer.chat_template = template
    try:
        ChatTemplate(tokenizer).prompt([{"role": "user", "content": "Hello"}], {})
    except RequestError as error:
        cause = error.__cause__ or "it does not show the message"
        raise ConfigError(f"{path} cannot render a chat of one message ({cause!s:.300}). Correct it.") from None
