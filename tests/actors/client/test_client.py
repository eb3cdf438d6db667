import threading
from unittest.mock import Mock

from rayspec.actors.client.client import Client
from rayspec.protocol import EngineOutput, EngineRequest, Sampling, Stats, encode
from tests.support import tiny


def test_closing_right_after_a_stop_string_still_stops_the_request(monkeypatch):
    tokenizer = tiny.tokenizer().backend_tokenizer
    router = Mock()
    closed = threading.Event()
    output = EngineOutput("a", tokenizer.encode("a,b,a").ids, stats=Stats())
    monkeypatch.setattr(Client, "_poll", lambda _: (None, encode([output])))
    client = Client(router, Mock(), Mock(tokenizer=tokenizer.to_str()))
    client.submit([EngineRequest("a", [5], Sampling(0, 1), 99, ["b"])], lambda _: (client.close(), closed.set()))
    assert closed.wait(30)
    router.end_at.remote.assert_called_once_with({"a": len(tokenizer.encode("a,b").ids)})
