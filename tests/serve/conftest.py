import pytest

from tests.support import tiny
from tests.support.server import serving


@pytest.fixture(scope="session")
def roomy(tmp_path_factory):
    """The tiny target with a context so long that a request never ends by itself within a test."""
    return tiny.save(tiny.model(max_position_embeddings=65536), tmp_path_factory.mktemp("roomy"))


@pytest.fixture(scope="module")
def server(roomy):
    models = "--target", roomy, "--draft", roomy, "--served-model-name", "tiny", "--set", "speculation.policy=constant"
    with serving(*models, "--max-queued", 24, "--set", "scheduler.max_running=8") as started:
        yield started
