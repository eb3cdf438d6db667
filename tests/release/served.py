"""What a real server shows over HTTP, as lines of text: its routes, the keys of their answers, and its metrics."""

import json

from prometheus_client.parser import text_string_to_metric_families

from tests.release.checkpoints import adapter_for, checkpoint
from tests.release.stored import key_paths
from tests.support.server import serving

_MESSAGES = [{"role": "user", "content": "hello"}]
_SHORT = {"max_tokens": 8, "temperature": 0}
_LOGPROBS = {"logprobs": True, "top_logprobs": 1, "return_token_ids": True}


def served_surface(folder):
    target = checkpoint("llama", folder / "target")
    adapter = adapter_for(target, folder / "adapter")
    flags = ["--target", target, "--draft", target, "--served-model-name", "tiny", "--enable-controls"]
    flags += ["--set", "target.activations=float32", "--set", "speculation.policy=constant"]
    lines = set()
    with serving(*flags) as server:
        for path, body in _generating_calls().items():
            lines.update(_answer_lines(server, path, body))
            lines.update(_stream_lines(server, path, body))
        lines.update(_metric_lines(server))
        for path, body in _other_calls(target, adapter).items():
            lines.update(_answer_lines(server, path, body))
        for path in "/-/healthz", "/-/routes", "/trace?seconds=0.1":
            status, _, _ = server.request(path)
            lines.add(f"{path} answers {status}")
    return lines


def _generating_calls():
    return {
        "/v1/chat/completions": {"messages": _MESSAGES, **_SHORT, **_LOGPROBS},
        "/v1/completions": {"prompt": "the", **_SHORT},
        "/v1/responses": {"input": "hello", "max_output_tokens": 8, "temperature": 0},
        "/v1/messages": {"messages": _MESSAGES, **_SHORT},
    }


def _other_calls(target, adapter):
    """The bodies of the other routes, in an order in which each call succeeds. A body of None means GET."""
    return {
        "/v1/messages/count_tokens": {"messages": _MESSAGES},
        "/tokenize": {"prompt": "the"},
        "/detokenize": {"tokens": [40]},
        "/v1/models": None,
        "/v1/models/tiny": None,
        "/health": None,
        "/v1/load_lora_adapter": {"lora_name": "sql", "lora_path": adapter, "load_inplace": True},
        "/v1/unload_lora_adapter": {"lora_name": "sql"},
        "/pause": {"mode": "keep", "clear_cache": True},
        "/update_weights_from_disk": {"model_path": target, "model": "target", "weight_version": 3},
        "/resume": {},
        "/sleep": {"level": 1},
        "/wake_up": {},
    }


def _answer_lines(server, path, body):
    status, _, text = server.request(path, body)
    yield f"{path} answers {status}"
    for key in key_paths(json.loads(text)):
        yield f"{path} gives {key}"


def _stream_lines(server, path, body):
    _, _, text = server.request(path, body | {"stream": True})
    for line in text.splitlines():
        if line.startswith("event: "):
            yield f"{path} streams the {line}"
        elif line.startswith("data: {"):
            for key in key_paths(json.loads(line.removeprefix("data: "))):
                if not key.startswith("response."):  # Some events repeat the whole response.
                    yield f"{path} streams {key}"


def _metric_lines(server):
    _, _, text = server.request("/metrics")
    for family in text_string_to_metric_families(text):
        if family.name.endswith("_created"):  # prometheus_client adds these by itself.
            continue
        yield f"metric {family.name} is a {family.type}"
        for sample in family.samples:
            for label in sample.labels.keys() - {"le"}:
                yield f"metric {family.name} has the label {label}"
