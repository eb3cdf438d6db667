"""Runs the scripts in benchmarks/ that reach into the engine's internals, at a size that measures nothing."""

import gc
import sys
from collections import Counter

import pytest
import torch

from benchmarks import agents, busy, host, matmuls, rounds, router
from rayspec import Engine

pytestmark = pytest.mark.slow


def test_host(monkeypatch, capsys):
    monkeypatch.setattr(gc, "freeze", lambda: None)
    for name, value in {"WAITING": 10, "CONTEXT": 700, "ROUNDS": 3}.items():
        monkeypatch.setattr(host, name, value)
    host.main()
    assert capsys.readouterr().out.count("ms in the proposers") == 3


def test_matmuls(monkeypatch, capsys):
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    monkeypatch.setattr(matmuls, "SHAPES", [(64, 64)])
    matmuls.main()
    assert capsys.readouterr().out.count("bfloat16, 12 bits") == len(matmuls.ROWS)


@pytest.mark.usefixtures("cluster")
def test_busy(monkeypatch, capsys):
    monkeypatch.setattr(busy, "TOKENS", 100)
    busy.main()
    assert "% of the time" in capsys.readouterr().out


@pytest.mark.usefixtures("cluster")
def test_router(capsys):
    router.main(sizes=[2], seconds=1)
    out = capsys.readouterr().out
    assert "2 replicas: " in out and ": 0 outputs" not in out


@pytest.mark.usefixtures("cluster")
def test_rounds(models, tmp_path, monkeypatch, capsys):
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "hello"}\n')
    monkeypatch.setattr(sys, "argv", ["rounds.py", str(tmp_path / "prompts.jsonl"), str(models.target)])
    rounds.main()
    assert capsys.readouterr().out.count("outside the kernels") == 2


@pytest.mark.usefixtures("cluster")
def test_agents_server(models):
    settings = {"target": models.target, "draft": "ngram"}
    counts = Counter()
    with Engine(**settings, progress=False) as engine:
        server = agents.Server(engine, settings)
        server.tune({"suffix": True})
        server.chat(counts, messages=[{"role": "user", "content": "hello"}], max_tokens=8, ignore_eos=True)
    assert counts["tokens"] == 7
