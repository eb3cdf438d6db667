import sys

import pytest

from rayspec import ResourceError
from rayspec.cluster.imports import import_in_background
from tests.support.waiting import eventually


def test_an_import_that_fails_in_the_background_raises_its_own_error(tmp_path, monkeypatch):
    (tmp_path / "slow_and_broken.py").write_text("import time\ntime.sleep(0.3)\nraise OSError('no libtorch')\n")
    monkeypatch.syspath_prepend(tmp_path)
    with import_in_background("slow_and_broken"):
        eventually(lambda: "slow_and_broken" in sys.modules, 5)
    with pytest.raises(OSError, match="no libtorch"):
        from slow_and_broken import anything  # noqa: F401


def test_an_import_that_hangs_is_given_up(tmp_path, monkeypatch):
    (tmp_path / "hanging.py").write_text("import time\ntime.sleep(5)\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("rayspec.cluster.imports._IMPORT_SECONDS", 0.1)
    monkeypatch.setattr("rayspec.cluster.imports.import_quickly", __import__)  # It would pause the garbage collector.
    with pytest.raises(ResourceError, match="Importing hanging has not finished"), import_in_background("hanging"):
        pass
