import os
import sys

import psutil
import pytest
import ray

from rayspec import Engine, SamplingParams
from rayspec.cluster.embedded import embedded_environment
from rayspec.files.cache_folder import cache_folder
from tests.support.commands import run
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
    assert embedded_environment(tmp_path)["RAY_worker_niceness"] == "7"


@pytest.mark.usefixtures("cluster")
def test_workers_have_the_users_home():
    expand = ray.remote(lambda: os.path.expanduser("~/model")).options(num_cpus=0)
    assert ray.get(expand.remote(), timeout=120) == os.path.expanduser("~/model")


@pytest.mark.slow
@pytest.mark.parametrize("variable", ["TMPDIR", "RAY_TMPDIR"])
def test_an_engine_starts_under_a_long_temporary_folder_and_leaves_the_home_alone(models, tmp_path, variable):
    temporary = tmp_path / ("slurm-job-" * 12)
    temporary.mkdir()
    home = tmp_path / "home"
    home.mkdir()
    code = """
import sys, ray, rayspec
with rayspec.Engine(sys.argv[1], progress=False) as engine:
    (output,) = engine.generate("the", rayspec.SamplingParams(max_tokens=5, ignore_eos=True))
    print(len(output.token_ids), ray.get_runtime_context().get_temp_dir())
"""
    environment = {variable: str(temporary), "HOME": str(home), "XDG_CACHE_HOME": str(cache_folder().parent)}
    result = run("-c", code, models.target, program=[sys.executable], env=environment)
    assert result.returncode == 0, result.stderr
    tokens, short_path = result.stdout.split()
    assert tokens == "5"
    assert not os.path.lexists(short_path)
    assert list(temporary.glob("ray/session_*/logs/raylet.out"))
    assert not list(home.iterdir())


@pytest.mark.slow
def test_engines_that_run_in_turn_leave_no_thread_behind(models):
    code = """
import sys, psutil, rayspec
for _ in range(3):
    with rayspec.Engine(sys.argv[1], progress=False) as engine:
        engine.generate("the")
    print(sum(open(f"/proc/self/task/{each.id}/comm").read() == "python\\n" for each in psutil.Process().threads()))
"""
    result = run("-c", code, models.target, program=[sys.executable])
    first, _, third = map(int, result.stdout.split())
    assert third <= first, result.stderr


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")
def test_rays_store_does_not_grow_with_the_number_of_requests(models):
    (store,) = [each for each in psutil.Process().children() if each.name() == "gcs_server"]
    sizes = []
    with Engine(models.target, progress=False) as engine:
        for _ in range(3):
            for _ in range(400):
                engine.generate("the", SamplingParams(max_tokens=1))
            sizes.append(store.memory_info().rss)
    assert sizes[-1] - sizes[0] < 3 << 20
