import os
from types import SimpleNamespace

import pytest
import torch

from tests.support import tiny

os.environ.pop("RAY_ADDRESS", None)  # tests never touch a cluster that they did not start
torch.set_num_threads(1)

LONGEST_FILES = {
    "test_own_cluster",
    "test_train",
    "test_recovery",
    "test_load",
    "test_agents",
    "test_real_clients",
    "test_generate",
    "test_traced",
    "test_triton",
    "test_any_body",
    "test_exactness",
}


def pytest_collection_modifyitems(items):
    """Short files go last, so that the workers finish together."""
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no GPU"))
    items.sort(key=lambda item: item.path.stem not in LONGEST_FILES)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A tiny target, and a good and a junk drafter for it."""
    folder = tmp_path_factory.mktemp("models")
    return SimpleNamespace(
        target=tiny.save(tiny.model(), folder / "target"),
        good=tiny.save(tiny.blurred(tiny.model()), folder / "good"),
        junk=tiny.save(tiny.model(seed=1, num_hidden_layers=1), folder / "junk"),
    )


@pytest.fixture(scope="module")
def cluster():
    """One embedded Ray for all the engines of a test module."""
    from rayspec.cluster.session import Cluster

    held = Cluster.acquire()
    yield held
    held.release()
