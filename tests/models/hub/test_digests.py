import errno
import hashlib
import os
import shutil
from pathlib import Path

import pytest

from rayspec.models.hub import digests
from rayspec.models.hub.digests import model_digest
from rayspec.models.loading.description import describe
from tests.support import tiny
from tests.support.rig import SMALL


@pytest.fixture
def hashed(monkeypatch, tmp_path):
    """The names of the files that are read whole."""
    names = []
    file_digest = hashlib.file_digest
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(digests, "_SETTLED_SECONDS", -1)
    monkeypatch.setattr(hashlib, "file_digest", lambda file, kind: names.append(file.name) or file_digest(file, kind))
    return names


def digest(model, dtype="auto"):
    return model_digest(describe(str(model), dtype).spec)


def test_a_hub_models_weights_are_never_read_and_a_copys_only_once(hashed, tmp_path):
    expected = digest(SMALL)
    assert hashed == []
    copy = shutil.copytree(describe(SMALL).source.folder, tmp_path / "copy")
    assert digest(copy) == digest(copy) == expected and hashed == [str(copy / "model.safetensors")]


def test_one_changed_weight_or_setting_changes_the_digest(hashed, tmp_path):
    model = tiny.save(tiny.model(), tmp_path / "model")
    weights = tmp_path / "model/model.safetensors"
    seen = [digest(model), digest(model, "float32")]
    before = weights.stat()
    with weights.open("r+b") as file:
        file.seek(before.st_size // 2)
        file.write(b"\x55\x33")
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))  # as `cp -p` would
    seen.append(digest(model))
    tiny.edit_json(tmp_path / "model/config.json", rope_parameters={"rope_type": "default", "rope_theta": 5e5})
    assert len({*seen, digest(model)}) == 4


@pytest.mark.parametrize("fails", ["the record", "its folder"])
def test_a_full_disk_is_named_once_and_costs_no_second_reading(hashed, tmp_path, monkeypatch, caplog, fails):
    def no_space(*arguments, **options):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    tiny.save(tiny.model(), tmp_path / "model", max_shard_size="200KB")
    shards = sorted((tmp_path / "model").glob("*.safetensors"))
    (tmp_path / "cache/rayspec").mkdir(parents=True)
    monkeypatch.setattr(Path, "write_text" if fails == "the record" else "mkdir", no_space)
    for shard in shards * 2:
        assert digests.file_digest(shard) == hashlib.sha256(shard.read_bytes()).hexdigest()
    assert len(hashed) == len(shards) > 1
    (warning,) = caplog.records
    assert f"{tmp_path}/cache/rayspec" in warning.message
    assert "No space left on device" in warning.message
