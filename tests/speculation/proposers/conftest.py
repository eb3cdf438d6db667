import pytest
import torch

from tests.support import eagle, tiny


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """It has enough layers for a draft head to read."""
    return tiny.save(tiny.model(**eagle.TARGET), tmp_path_factory.mktemp("deep"), torch.float32)
