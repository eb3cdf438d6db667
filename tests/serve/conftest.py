import pytest

from tests.support import tiny
from tests.support.server import RAY_SERVE, UVICORN, serving


@pytest.fixture(scope="session")
def roomy(tmp_path_factory):
    """The tiny target with a context so long that a request never ends by itself within a test."""
    return tiny.save(tiny.model(max_position_embeddings=65536), tmp_path_factory.mktemp("roomy"))


@pytest.fixture(scope="module", params=[UVICORN, pytest.param(RAY_SERVE, marks=pytest.mark.slow)])
def backend(request):
    """What runs the app. Each test of a real server runs on both."""
    return request.param


@pytest.fixture
def only_uvicorn(backend):
    if backend != UVICORN:
        pytest.skip("This is a test of the `rayspec serve` command itself.")


@pytest.fixture(scope="module")
def server(roomy, backend):
    models = "--target", roomy, "--draft", roomy, "--served-model-name", "tiny", "--set", "speculation.policy=constant"
    limits = "--max-queued", 24, "--set", "scheduler.max_running=8"
    with serving(*models, *limits, backend=backend, process_group=0) as started:
        yield started
