"""What is fetched from the hub, and when, against a stand-in for it."""

import hashlib
import http.server
import json
import threading
from pathlib import Path

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants, hf_api

from rayspec import ModelError
from rayspec.kernels.reference import ReferenceKernels
from rayspec.models.checkpoint import Checkpoint
from rayspec.models.description import describe, load_tokenizer
from rayspec.models.families import family_class
from rayspec.models.hub import locate_adapter, weight_files
from rayspec.models.preflight import _FUSED, files_of
from rayspec.models.weights import WeightLoader
from tests.models.test_decoder import logits
from tests.support import tiny
from tests.support.families import SHAPES
from tests.support.packing import save_mixed

NAME, OLD, NEW = "owner/model", "a" * 40, "b" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """It has two commits, which differ in their end token."""
    folders = {
        commit: Path(tiny.save(tiny.model(eos_token_id=end), tmp_path / commit)) for commit, end in ((OLD, 5), (NEW, 6))
    }

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            kind, revision, *name = self.path.partition("?")[0].partition(f"{NAME}/")[2].split("/")
            commit = server.refs.get(revision, revision)
            if commit not in folders:
                return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
            files = {each.name: each.read_bytes() for each in folders[commit].iterdir()}
            ids = {each: hashlib.sha1(data).hexdigest() for each, data in files.items()}
            if kind == "tree":
                listing = [{"type": "file", "path": each, "size": len(files[each]), "oid": ids[each]} for each in files]
                return self.reply(200, json.dumps(listing).encode(), {})
            if name[0] not in files:
                return self.reply(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
            if self.command == "GET" and (part := self.headers.get("range")):
                first, last = map(int, part.removeprefix("bytes=").split("-"))
                return self.reply(206 if server.ranges else 416, files[name[0]][first : last + 1], {})
            return self.reply(200, files[name[0]], {"X-Repo-Commit": commit, "ETag": ids[name[0]]})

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
        server.asked, server.refs = [], {"main": OLD, "v1": OLD}
        server.folders, server.ranges = folders, True
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def fill_cache_partly():
    for name in "config.json", "tokenizer.json", "model.safetensors":
        huggingface_hub.hf_hub_download(NAME, name)


def test_what_a_cached_commit_lacks_is_fetched_once_from_that_commit(hub):
    fill_cache_partly()
    hub.refs["main"] = NEW
    found = describe(NAME)
    assert (found.spec.revision, found.end_tokens, load_tokenizer(found).chat_template) == (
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
    assert weight_files(NAME, specs[1].revision)[0].parent.name == OLD
    with pytest.raises(ModelError, match="no such revision"):
        describe(NAME, revision="v9")


_FP8, _INT8, _INT4 = ("fp8", (1, 0)), ("int8", (1, 0)), ("int4", (1, 8))


def publish(hub, folder, shape, formats):
    hub.folders[OLD] = Path(save_mixed(tiny.model(**SHAPES[shape]), folder, formats))
    return describe(NAME)


@pytest.mark.parametrize(
    ("shape", "formats", "message"),
    [
        ("mistral", {"1.self_attn.k_proj": _FP8}, "different ways"),
        ("mistral", {"gate_proj": _FP8, "up_proj": _INT8}, "different ways"),
        ("mistral", {"gate_proj": _INT4, "up_proj": ("packed int8", (1, 8))}, "different ways"),
        ("mistral", {"gate_proj": _INT4, "up_proj": ("int4", (1, 24))}, "different ways"),
        ("qwen3_moe", {"experts.1.down_proj": _INT8}, "different ways"),
        ("qwen3_5", {"in_proj_z": _FP8}, "different ways"),
        ("mistral", {"embed_tokens": _INT8}, "quantised embedding"),
        ("gemma4_edge", {"embed_tokens_per_layer": _INT8}, "quantised embedding"),
    ],
)
def test_formats_that_cannot_be_loaded_are_refused_before_the_download(hub, tmp_path, shape, formats, message):
    found = publish(hub, tmp_path / "mixed", shape, formats)
    with pytest.raises(ModelError, match=message):
        files_of(found.spec)
    assert not (found.folder / "model.safetensors").exists()
    hub.ranges = False
    with pytest.raises(ModelError, match=message):
        logits(NAME)
    assert (found.folder / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("shape", "formats"),
    [
        ("mistral", {"0.mlp.gate_proj": _INT8, "0.mlp.up_proj": ("packed int8", (1, 0)), "o_proj": _INT4}),
        ("qwen3_5_moe", {r"experts.\d+.\w+_proj": _FP8, "in_proj_(qkv|z)": _INT8}),
        ("gemma4_edge", {"self_attn.[qkv]_proj": _FP8, "o_proj": _INT8}),
    ],
)
def test_formats_can_differ_between_matrices_that_are_not_fused(hub, tmp_path, shape, formats):
    found = publish(hub, tmp_path / "mixed", shape, formats)
    assert logits(NAME).equal(logits(str(hub.folders[OLD])))
    hub.asked.clear()
    assert files_of(found.spec) and hub.asked == []


@pytest.mark.parametrize("shape", SHAPES)
def test_the_check_before_the_download_knows_every_matrix_that_a_family_fuses(tmp_path, shape):
    spec = describe(tiny.save(tiny.model(**SHAPES[shape]), tmp_path)).spec
    loader = WeightLoader.whole(Checkpoint.of(spec), spec, ReferenceKernels(torch.device("cpu")))
    family_class(spec.family)(loader).load()
    for _, projections in loader.matrices:
        names = {each.name.rpartition(".")[2] for each in projections}
        assert len(names) == 1 or any(names <= set(fused) for fused in _FUSED)


def test_an_adapter_is_fetched_by_name_once(hub):
    with pytest.raises(ModelError, match=r"owner/model has no adapter_config.json"):
        locate_adapter(NAME)
    hub.refs["main"] = NEW
    for name in "adapter_config.json", "adapter_model.bin":
        (hub.folders[NEW] / name).write_text(name)
    assert (locate_adapter(NAME) / "adapter_model.bin").read_text() == "adapter_model.bin"
    hub.asked.clear()
    assert locate_adapter(NAME).name == NEW and not hub.asked
