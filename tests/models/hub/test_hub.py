"""What is fetched from the hub, and when, against a stand-in for it."""

import errno
import hashlib
import http.server
import json
import os
import shutil
import threading
import time
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants, hf_api
from huggingface_hub.utils import enable_progress_bars

from rayspec import ModelError
from rayspec.actors.client.start_messages import showing_progress
from rayspec.models.hub import calls as hub_calls
from rayspec.models.hub.locate import locate_adapter
from rayspec.models.hub.preflight import files_of
from rayspec.models.loading.description import describe
from tests.models.test_decoder import logits
from tests.support import gguf_files, tiny
from tests.support.families import SHAPES
from tests.support.packing import save_mixed

NAME = "owner/model"
OLD = "a" * 40
NEW = "b" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """It has two commits, which differ in their end token."""
    folders = {
        commit: Path(tiny.save(tiny.model(eos_token_id=end), tmp_path / commit)) for commit, end in ((OLD, 5), (NEW, 6))
    }

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            if headers := server.rate_limit(self):
                return self.reply(429, b"", headers)
            kind, revision, *parts = self.path.partition("?")[0].partition(f"{NAME}/")[2].split("/")
            name = "/".join(parts)
            commit = server.refs.get(revision, revision)
            if commit not in folders:
                return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
            paths = [each for each in folders[commit].rglob("*") if each.is_file()]
            files = {str(each.relative_to(folders[commit])): each.read_bytes() for each in paths}
            ids = {each: hashlib.sha1(data).hexdigest() for each, data in files.items()}
            if kind == "tree":
                listing = [{"type": "file", "path": each, "size": len(files[each]), "oid": ids[each]} for each in files]
                return self.reply(200, json.dumps(listing).encode(), {})
            if name not in files:
                return self.reply(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
            if self.command == "GET" and (part := self.headers.get("range")):
                first, last = map(int, part.removeprefix("bytes=").split("-"))
                return self.reply(206 if server.ranges else 416, files[name][first : last + 1], {})
            return self.reply(200, files[name], {"X-Repo-Commit": commit, "ETag": ids[name]})

        do_HEAD = do_GET

        def reply(self, status, body, headers):
            self.send_response(status)
            for header in (headers | {"Content-Length": len(body)}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked = []
        server.refs = {"main": OLD, "v1": OLD}
        server.folders = folders
        server.ranges = True
        server.rate_limit = lambda request: None
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def fill_cache_partly():
    for name in "config.json", "tokenizer.json", "model.safetensors":
        huggingface_hub.hf_hub_download(NAME, name)


def test_what_a_cached_commit_lacks_is_fetched_once_from_that_commit(hub):
    fill_cache_partly()
    hub.refs["main"] = NEW
    found = describe(NAME)
    assert (found.spec.revision, found.end_tokens, found.source.load_tokenizer().chat_template) == (
        OLD,
        (5,),
        tiny.CHAT_TEMPLATE,
    )
    hub.asked.clear()
    assert describe(NAME) == found and hub.asked == []


def test_offline_it_runs_with_a_warning_that_names_what_is_missing(hub, monkeypatch, caplog):
    fill_cache_partly()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert describe(NAME).spec.revision == OLD and "generation_config.json and chat_template.jinja" in caplog.text


def test_a_revision_pins_the_model(hub):
    hub.refs["main"] = NEW
    specs = [describe(NAME, revision=revision).spec for revision in (None, "v1", OLD)]
    assert [each.revision for each in specs] == [NEW, OLD, OLD]
    assert files_of(specs[1])[0].parent.name == OLD
    with pytest.raises(ModelError, match="no such revision"):
        describe(NAME, revision="v9")


_FP8 = ("fp8", (1, 0))
_INT8 = ("int8", (1, 0))
_INT4 = ("int4", (1, 8))


def publish(hub, folder, shape, formats):
    hub.folders[OLD] = Path(save_mixed(tiny.model(**SHAPES[shape]), folder, formats))
    return describe(NAME)


@pytest.mark.parametrize(
    ("shape", "formats", "message"),
    [
        ("qwen3_moe", {"experts.1.down_proj": _INT8}, "different ways"),
        ("mistral", {"embed_tokens": _INT8}, "quantised embedding"),
        ("gemma4_edge", {"embed_tokens_per_layer": _INT8}, "quantised embedding"),
    ],
)
def test_formats_that_cannot_be_loaded_are_refused_before_the_download(hub, tmp_path, shape, formats, message):
    found = publish(hub, tmp_path / "mixed", shape, formats)
    with pytest.raises(ModelError, match=message):
        files_of(found.spec)
    assert not (found.source.folder / "model.safetensors").exists()
    hub.ranges = False
    with pytest.raises(ModelError, match=message):
        logits(NAME)
    assert (found.source.folder / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("shape", "formats"),
    [
        ("mistral", {"0.mlp.gate_proj": _INT8, "0.mlp.up_proj": ("packed int8", (1, 0)), "o_proj": _INT4}),
        ("qwen3_5_moe", {r"experts.\d+.\w+_proj": _FP8, "in_proj_(qkv|z)": _INT8}),
        ("mistral", {"1.self_attn.k_proj": _FP8, "gate_proj": _INT4, "up_proj": ("int4", (1, 24))}),
        ("gemma4_edge", {"self_attn.[qkv]_proj": _FP8, "o_proj": _INT8}),
    ],
)
def test_formats_can_differ_between_matrices(hub, tmp_path, shape, formats):
    found = publish(hub, tmp_path / "mixed", shape, formats)
    assert logits(NAME).equal(logits(str(hub.folders[OLD])))
    hub.asked.clear()
    assert files_of(found.spec) and hub.asked == []


_GGUF_FILES = [
    *("m-BF16.gguf", "m-F16.gguf", "m-Q2_K.gguf", "m.q4_k_m.gguf", "m-UD-Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf"),
    *("mmproj-Q8_0.gguf", "a-Q5_0.gguf", "b-Q5_0.gguf"),
]


@pytest.fixture
def gguf_hub(hub, tmp_path):
    hub.folders[OLD] = folder = tmp_path / "gguf"
    (folder / "Q8_0").mkdir(parents=True)
    model = gguf_files.recorded("llama3")
    for name in _GGUF_FILES:
        shutil.copy(model, folder / name)
    gguf_files.write(folder / "Q8_0/m-Q8_0.gguf", *gguf_files.read(model), split_max_tensors=12)
    return hub


@pytest.mark.parametrize(
    ("tag", "files"),
    [
        ("Q4_K_M", ["m.q4_k_m.gguf"]),
        ("", ["m.q4_k_m.gguf"]),
        ("f16", ["m-F16.gguf"]),
        ("UD-Q4_K_M", ["m-UD-Q4_K_M.gguf"]),
        ("Q4_K_XL", ["m-UD-Q4_K_XL.gguf"]),
        ("b-Q5_0.gguf", ["b-Q5_0.gguf"]),
        ("Q8_0", ["m-Q8_0-00001-of-00002.gguf", "m-Q8_0-00002-of-00002.gguf"]),
    ],
)
def test_a_tag_chooses_a_gguf_model_and_nothing_else_is_downloaded(gguf_hub, tag, files):
    found = describe(f"{NAME}:{tag}")
    assert found.spec.revision == OLD
    assert [path.name for path in files_of(found.spec)] == files
    assert sorted(path.name for path in Path(constants.HF_HUB_CACHE).rglob("snapshots/**/*.gguf")) == files


@pytest.mark.parametrize("progress", [True, False])
def test_a_gguf_download_shows_its_bar_only_if_the_start_shows_progress(gguf_hub, capsys, progress):
    enable_progress_bars()  # A model that an earlier test ran through transformers has turned them off.
    capsys.readouterr()
    with showing_progress("Reading", progress):
        describe(f"{NAME}:Q8_0")
    assert ("100%" in capsys.readouterr().err) == progress


@pytest.mark.parametrize("tag", ["Q8_0", "Q4_K_XL"])
def test_a_cached_gguf_model_needs_no_hub_and_another_node_fetches_its_commit(gguf_hub, tmp_path, monkeypatch, tag):
    spec = describe(f"{NAME}:{tag}").spec
    gguf_hub.refs["main"] = NEW
    gguf_hub.asked.clear()
    assert describe(f"{NAME}:{tag}").spec == spec
    assert gguf_hub.asked == []

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "another node"))
    assert all(path.is_file() and OLD in path.parts for path in files_of(spec))


@pytest.mark.parametrize(
    ("tag", "message"),
    [("Q6_K", "no file for 'Q6_K'.*m-F16"), ("Q5_0", "several.*a-Q5_0.*b-Q5_0"), ("Q2_K", "type Q2_K.*Q4_K_M")],
)
def test_a_tag_that_cannot_be_served_is_refused_before_any_download(gguf_hub, tag, message):
    with pytest.raises(ModelError, match=message):
        describe(f"{NAME}:{tag}")
    assert not [path for path in gguf_hub.asked if ".gguf" in path]


def test_an_adapter_is_fetched_by_name_once(hub):
    with pytest.raises(ModelError, match=r"owner/model has no adapter_config.json"):
        locate_adapter(NAME)
    hub.refs["main"] = NEW
    for name in "adapter_config.json", "adapter_model.bin":
        (hub.folders[NEW] / name).write_text(name)
    assert (locate_adapter(NAME) / "adapter_model.bin").read_text() == "adapter_model.bin"
    hub.asked.clear()
    assert locate_adapter(NAME).name == NEW and not hub.asked


class Clock:
    """Stands in for `time` in the hub's client and in ours. A sleep moves it forward at once."""

    def __init__(self):
        self.now = 0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        if seconds > 3600:  # The thread that was given up must not come back in another test.
            threading.Event().wait()
        self.now += seconds
        time.sleep(0.3)  # This lets a thread that waits for the sleeper see the new time.


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(huggingface_hub.utils._http, "time", clock)
    monkeypatch.setattr(hub_calls, "time", clock)
    return clock


def limit_rate(hub, clock, until, applies=lambda request: True, header="RateLimit"):
    def refusal(request):
        seconds = round(until - clock.now)
        if seconds > 0 and applies(request):
            return {header: f'"resolvers";r=0;t={seconds}' if header == "RateLimit" else seconds}
        return None

    hub.rate_limit = refusal


@pytest.mark.parametrize(
    ("path", "header"),
    [
        ("config.json", "RateLimit"),
        ("config.json", "Retry-After"),
        ("/tree/", "RateLimit"),
        ("model.safetensors", "RateLimit"),  # The hub's client does not repeat the first call for this file.
    ],
)
def test_a_rate_limit_is_waited_out_with_its_reason(hub, clock, caplog, path, header):
    limit_rate(hub, clock, 50, lambda request: path in request.path, header)
    (weights,) = files_of(describe(NAME).spec)
    assert weights.read_bytes() == (hub.folders[OLD] / "model.safetensors").read_bytes()
    (said,) = (each.message for each in caplog.records if each.name == "rayspec")
    assert "rate limit" in said
    assert "50 s" in said


def test_a_cached_model_waits_for_its_chat_template(hub, clock):
    fill_cache_partly()
    limit_rate(hub, clock, 50)
    assert describe(NAME).source.load_tokenizer().chat_template == tiny.CHAT_TEMPLATE


def test_a_rate_limit_of_hours_is_an_error_that_says_so(hub, clock):
    limit_rate(hub, clock, 7200)
    with pytest.raises(ModelError, match=r"rate limit.*resets in 7200 s.*HF_TOKEN"):
        describe(NAME)


def test_a_rate_limit_that_keeps_coming_back_is_given_up(hub, clock):
    hub.rate_limit = lambda request: {"RateLimit": '"resolvers";r=0;t=300'}
    with pytest.raises(ModelError, match="rate limit"):
        hub_calls.call_hub(NAME, 40, lambda: huggingface_hub.file_exists(NAME, "config.json"))
    assert clock.now <= 900


def test_a_hub_that_does_not_answer_is_given_up(clock):
    released = threading.Event()

    def hang():
        clock.now += 41
        released.wait(60)

    with pytest.raises(TimeoutError):
        hub_calls.call_hub(NAME, 40, hang)
    released.set()


def test_a_download_to_a_full_disk_does_not_blame_the_network(hub, monkeypatch):
    def no_space(*arguments, **options):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    spec = describe(NAME).spec
    monkeypatch.setattr(huggingface_hub.file_download, "http_get", no_space)
    with pytest.raises(ModelError, match=r"No space left on device.*HF_HOME"):
        files_of(spec)
