import json
import threading

import psutil
import pytest
from llguidance import LLMatcher

from rayspec import RequestError
from rayspec.frontend.cancellation import Cancelled, cancelled_by
from rayspec.frontend.structured_output.grammars import GrammarCompiler
from rayspec.frontend.structured_output.schemas.formats import ENFORCED_FORMATS
from rayspec.frontend.structured_output.schemas.relaxing import enforceable
from tests.support.rig import Rig, encoder


def properties(count):
    return {"type": "object", "properties": {f"p{n}": {"type": "string"} for n in range(count)}}


@pytest.fixture
def compiler(models):
    before = set(psutil.Process().children())
    made = GrammarCompiler(encoder(models.target).vocabulary)
    made.processes = lambda: set(psutil.Process().children()) - before
    yield made
    made.close()
    assert not made.processes()


@pytest.mark.parametrize(
    ("kind", "source"),
    [
        ("json", properties(30_000)),
        ("choice", [f"word{n}" for n in range(50_000)]),
        ("grammar", "start: " + "(" * 100_000 + '"a"' + ")" * 100_000),
        ("regex", "(" * 100_000 + ")" * 100_000),
        ("regex", "\ud800"),
    ],
    ids=["properties", "choices", "nested rule", "nested regex", "surrogate"],
)
def test_a_grammar_that_would_stall_or_crash_a_worker_is_refused_and_the_next_is_served(compiler, kind, source):
    with pytest.raises(RequestError, match="Cannot use this schema or grammar"):
        compiler.compile(kind, source)
    assert "a+" in compiler.compile("regex", "a+")


def test_a_hang_up_ends_the_compiling(compiler, monkeypatch):
    compiler.compile("regex", "a")
    (process,) = compiler._idle_processes
    hung_up = threading.Event()
    send = process._connection.send
    monkeypatch.setattr(process._connection, "send", lambda message: (send(message), hung_up.set()))
    with cancelled_by(hung_up), pytest.raises(Cancelled):
        compiler.compile("json", properties(30_000))
    assert not compiler.processes()


def test_a_schema_with_800_optional_properties_is_followed(models):
    quote = encoder(models.target).encode_text('"')[0]
    schema = properties(800) | {"additionalProperties": False}
    output = Rig(models.target).one("a", structured_outputs={"json": schema}, logit_bias={quote: 50}, max_tokens=30)
    assert output.text.startswith('{"p') and '": ""' in output.text


def test_only_what_cannot_be_enforced_is_dropped():
    for name in ENFORCED_FORMATS:
        assert enforceable({"format": name})["format"] == name
        assert not LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema({"type": "string", "format": name}))
    data = {"properties": {"format": {"const": {"uniqueItems": 1}}, "uniqueItems": {"enum": [{"format": "x"}]}}}
    assert json.dumps(data)[1:] in json.dumps(enforceable(data))
