from unittest.mock import Mock

import pytest
import ray
from ray.exceptions import GetTimeoutError

from rayspec.cluster.calls import WorkerLost, result


def test_a_wait_outlasts_a_suspension_that_is_longer_than_its_limit(monkeypatch):
    """When a process is continued, the wait that it was in times out at once."""
    monkeypatch.setattr(ray, "get", Mock(side_effect=[GetTimeoutError(), "the answer"]))
    assert result("a call", 30, "testing") == "the answer"


def test_a_wait_that_gets_no_answer_lasts_as_long_as_its_limit(monkeypatch):
    get = Mock(side_effect=GetTimeoutError())
    monkeypatch.setattr(ray, "get", get)
    with pytest.raises(WorkerLost, match="No answer in 30 s while testing"):
        result("a call", 30, "testing")
    assert sum(call.kwargs["timeout"] for call in get.call_args_list) == pytest.approx(30)
