import os

import pytest
import ray

from rayspec.actors.embedded import loopback_environment
from tests.support.waiting import eventually


@pytest.fixture(scope="module", autouse=True)
def no_niceness_of_the_users():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("RAY_worker_niceness", raising=False)
        yield


@pytest.mark.usefixtures("cluster")
def test_workers_have_the_priority_of_the_program_that_started_them():
    niceness = ray.remote(lambda: os.nice(0)).options(num_cpus=0)
    assert ray.get(niceness.remote(), timeout=120) == os.nice(0)


@pytest.mark.usefixtures("cluster")
def test_rays_notice_of_a_dead_worker_stays_out_of_standard_output(capsys):
    with pytest.raises(ray.exceptions.WorkerCrashedError):
        ray.get(ray.remote(lambda: os._exit(1)).options(num_cpus=0, max_retries=0).remote(), timeout=120)
    printed = []

    def noticed():
        printed.append(capsys.readouterr())
        return "A worker died" in "".join(printed[-1])

    eventually(noticed)
    assert not any(each.out for each in printed)


def test_a_niceness_that_the_user_sets_is_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_worker_niceness", "7")
    assert loopback_environment(tmp_path)["RAY_worker_niceness"] == "7"
