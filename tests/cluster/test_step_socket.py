import asyncio
import os
import tempfile
import traceback

import pytest

from rayspec import EngineError
from rayspec.cluster.calls import WorkerLost
from rayspec.cluster.step_socket import Channel, listen


def look_up(key):
    return {}[key]


def leave(_):
    raise SystemExit


def test_a_failed_call_brings_the_workers_traceback_which_is_no_part_of_its_message(caplog):
    async def fail(path):
        channel = await Channel.connect(path)
        with pytest.raises(EngineError) as caught:
            await channel.call(0, b"3")
        channel.close()
        return caught.value

    error = asyncio.run(fail(listen([look_up])))
    assert str(error) == "An actor failed while running the model: KeyError(b'3')"
    assert "in look_up" in "".join(traceback.format_exception(error))
    assert "in look_up" in caplog.text


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_answers_keep_their_order_through_failures_until_the_worker_goes():
    async def use(path):
        assert os.stat(os.path.dirname(path)).st_mode & 0o077 == 0
        channel = await Channel.connect(path)
        large = b"x" * 5_000_000
        calls = [channel.call(*each) for each in [(0, b"a"), (0, b"b"), (1, b"?"), (0, large), (2, b""), (0, b"c")]]
        calls.pop(1).cancel()
        first, failed, third, *lost = await asyncio.gather(*calls, return_exceptions=True)
        assert (first, third) == (b"A", large.upper()) and type(failed) is EngineError and "ValueError" in str(failed)
        assert [*map(type, lost)] == [WorkerLost] * 2
        with pytest.raises(WorkerLost):
            await channel.call(0, b"d")
        assert await Channel.connect(path) is None

    asyncio.run(use(listen([bytes.upper, int, leave])))


def test_the_socket_is_made_under_a_long_temporary_folder(tmp_path, monkeypatch):
    async def shout(path):
        channel = await Channel.connect(path)
        try:
            return await asyncio.wait_for(channel.call(0, b"a"), 30)
        finally:
            channel.close()

    temporary = tmp_path / ("slurm-job-" * 12)
    temporary.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    assert asyncio.run(shout(listen([bytes.upper]))) == b"A"
