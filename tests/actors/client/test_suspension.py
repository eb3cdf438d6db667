"""A command that is suspended, as by Ctrl-Z, goes on where it was."""

import json
import os
import signal
import subprocess
import time

import pytest

from tests.support import tiny
from tests.support.commands import Started
from tests.support.rig import Rig
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

LINES = 60
TOKENS = 300


@pytest.mark.parametrize("send_signal", [os.kill, os.killpg], ids=["process", "process group"])
def test_a_batch_that_is_suspended_for_over_a_minute_has_every_answer(tmp_path, send_signal):
    model = tiny.save(tiny.model(), tmp_path / "model")
    requests = tmp_path / "requests.jsonl"
    results = tmp_path / "results.jsonl"
    line = {"prompt": "the", "max_tokens": TOKENS, "ignore_eos": True, "temperature": 0}
    requests.write_text("".join(json.dumps(line | {"id": number}) + "\n" for number in range(LINES)))
    arguments = "batch", requests, results, "--target", model, "--draft", "none", "--set", "scheduler.max_running=2"
    with Started(*arguments, stderr=subprocess.PIPE, text=True, process_group=0) as command:
        eventually(lambda: results.exists() and results.stat().st_size, 200)
        command.family()
        send_signal(command.process.pid, signal.SIGSTOP)
        assert len(results.read_text().splitlines()) < LINES
        time.sleep(68)
        send_signal(command.process.pid, signal.SIGCONT)
        _, log = command.process.communicate(timeout=200)
    assert command.process.returncode == 0, log
    responses = [json.loads(each)["response"] for each in results.read_text().splitlines()]
    expected = Rig(model).one("the", max_tokens=TOKENS, ignore_eos=True).text
    assert [each["body"]["choices"][0]["text"] for each in responses] == [expected] * LINES
