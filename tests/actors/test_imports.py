import sys

import pytest

from rayspec.actors.imports import import_in_background
from tests.support.waiting import eventually


def test_an_import_that_fails_in_the_background_raises_its_own_error(tmp_path, monkeypatch):
    (tmp_path / "slow_and_broken.py").write_text("import time\ntime.sleep(0.3)\nraise OSError('no libtorch')\n")
    monkeypatch.syspath_prepend(tmp_path)
    with import_in_background("slow_and_broken"):
        eventually(lambda: "slow_and_broken" in sys.modules, 5)
    with pytest.raises(OSError, match="no libtorch"):
        from slow_and_broken import anything  # noqa: F401
