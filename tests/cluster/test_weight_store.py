"""Files on their way to the head and from it. Another node is played by a store whose calls see another folder."""

import dataclasses
import hashlib
from pathlib import Path
from random import Random

import pytest
import ray

from rayspec import ResourceError
from rayspec.cluster import weight_store
from rayspec.cluster.weight_store import WeightStore

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]


@dataclasses.dataclass(frozen=True)
class Elsewhere(WeightStore):
    def _call_head(self, function, *arguments):
        def on_head(each):
            if isinstance(each, list):
                return [*map(on_head, each)]
            return Path(str(each).replace("/elsewhere/", "/head/")) if isinstance(each, Path) else each

        return super()._call_head(function, *map(on_head, arguments))


def files_in(folder):
    return {each.name: each.read_bytes() for each in folder.rglob("*/blobs/*") if each.suffix != ".lock"}


def test_files_of_several_parts_go_to_the_head_and_on_to_a_node_and_are_deleted_on_both(tmp_path):
    head = WeightStore(tmp_path / "head/store", 60)
    node = Elsewhere(tmp_path / "elsewhere/store", 60)
    head.create()
    contents = [Random(n).randbytes(size) for n, size in enumerate((weight_store._CHUNK_BYTES + 5, 9, 9, 9))]

    def written(folder):
        for number, content in enumerate(contents):
            (path := (folder if number else tmp_path) / str(number)).write_bytes(content)
            yield path

    paths = node.put("change", written)
    expected = {hashlib.sha256(each).hexdigest(): each for each in contents}
    assert [Path(each).name for each in paths] == list(expected) and (tmp_path / "0").exists()
    assert (files_in(head.folder), files_in(node.folder)) == (expected, {})
    node.fetch(paths)
    assert files_in(node.folder) == expected

    calls = head.delete([each.replace("/elsewhere/", "/head/") for each in paths])
    assert ray.get(calls, timeout=60) == [None] and [each.name for each in head.folder.iterdir()] == ["nodes"]
    weight_store._delete(paths)
    assert not list(node.folder.iterdir())
    with pytest.raises(ResourceError, match="Cannot keep the weights in"):
        node.fetch(paths)
    with pytest.raises(ResourceError, match="No such file"):
        node.put("failed", lambda _: [tmp_path / "0", tmp_path / "missing"])
    assert not files_in(head.folder)
