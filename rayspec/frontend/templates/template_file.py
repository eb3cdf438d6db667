"""Reads a chat template that a user gives in place of the model's."""

import json
import re
from typing import Any

from rayspec.errors import ConfigError, RequestError
from rayspec.files.access import not_text_error, open_text
from rayspec.frontend.templates.chat_template import ChatTemplate


def use_template(tokenizer: Any, path: str) -> None:
    """Give the tokenizer the template in a Jinja file, or in a JSON file such as tokenizer_config.json."""
    text = _read_text(path)
    tokenizer.chat_template = _template_in(text, path)

    try:
        ChatTemplate(tokenizer).prompt([{"role": "user", "content": "Hello"}], options={})
    except RequestError as error:
        cause = error.__cause__ or "it does not show the message"
        raise ConfigError(f"{path} cannot render a chat of one message ({cause!s:.300}). Correct it.") from None


def _read_text(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return open_text(file).read()
    except OSError as error:
        raise ConfigError(f"Cannot read the chat template {path!s:.200}: {error.strerror}. Give a file.") from None
    except UnicodeError:
        raise not_text_error(path) from None


def _template_in(text: str, path: str) -> Any:
    """Return the Jinja source in a file's text. If the file has several templates, return their sources by name."""
    if text.lstrip().startswith("```"):
        raise ConfigError(f"{path} starts with a Markdown fence, which would go into every prompt. Remove the fences.")

    try:
        template = json.loads(text)
    except (ValueError, RecursionError) as error:
        # Broken JSON is still valid Jinja, and would render with the JSON around the prompt.
        if re.search(r"""["']chat_template["']\s*:""", text):
            raise ConfigError(f"{path} is not valid JSON ({error}). Correct it, or give the Jinja alone.") from None
        template = text

    if isinstance(template, dict):
        template = template.get("chat_template")
    if isinstance(template, list) and all(isinstance(entry, dict) for entry in template):
        template = {entry.get("name"): entry.get("template") for entry in template}
    if not template:
        raise ConfigError(f"{path} holds no chat template. Give Jinja, or JSON with the key chat_template.")
    return template
