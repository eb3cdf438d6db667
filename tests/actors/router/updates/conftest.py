"""Three versions of a model, their answers, and an engine that each test finds on the first version."""

import pytest

from rayspec import Engine
from tests.support import tiny
from tests.support.changes import PARAMS, PROMPT, SETTINGS, model
from tests.support.rig import Rig, answer


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return [tiny.save(model(seed), tmp_path_factory.mktemp("version")) for seed in range(3)]


@pytest.fixture(scope="module")
def answers(folders):
    return [answer(Rig(each).generate([PROMPT], PARAMS)[0]) for each in folders]


@pytest.fixture(scope="module")
def shared_engine(cluster, folders):
    with Engine(folders[0], folders[0], **SETTINGS) as started:
        yield started


@pytest.fixture
def engine(shared_engine, folders):
    shared_engine.pause("abort")
    shared_engine.wake()
    for name in "target", "draft":
        shared_engine.update_weights(folders[0], name, version=0)
    shared_engine.resume()
    return shared_engine
