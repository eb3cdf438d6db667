import dataclasses
import json
from types import SimpleNamespace

import pytest

from rayspec.batch import job
from rayspec.config.settings import build_config
from tests.support.resuming import TOPOLOGY
from tests.support.rig import Rig


class LocalEngine:
    """Stands in for a batch's connection to its engine. It runs the real model in this process, without Ray."""

    def __init__(self, model):
        self._rig = Rig(model)
        self.handle = SimpleNamespace(
            model=model,
            encoder=self._rig.encoder,
            sampling_defaults={},
            fingerprint="fp_1",
            capacity=1,
            topology=TOPOLOGY,
        )
        self.controls = SimpleNamespace(adapters=dict)
        self.before_each = lambda prompt: None

    def set_encoder(self, **changes):
        self.handle.encoder = dataclasses.replace(self.handle.encoder, **changes)

    async def apieces(self, requests):
        self.before_each(self.handle.encoder.tokenizer.decode(requests[0].prompt))
        for index, pieces in enumerate(self._rig.run(requests)):
            for piece in pieces:
                yield index, piece

    async def status(self):
        return SimpleNamespace(error=None)


@pytest.fixture
def engine(models, monkeypatch):
    local = LocalEngine(models.target)
    monkeypatch.setattr(job.Connection, "to_new_engine", lambda *_: local)
    return local


@pytest.fixture
def run_batch(engine, tmp_path, capsys):
    """Return a function that answers a file, or a list of lines, on the local engine. It returns the summary."""

    def run(source, output=tmp_path / "out.jsonl"):
        if isinstance(source, list):
            text = "".join(json.dumps(line) + "\n" for line in source)
            source = tmp_path / "in.jsonl"
            source.write_text(text)
        job.BatchJob(str(source), str(output), build_config({}), {"max_tokens": 8}, []).run(None)
        return capsys.readouterr().err.splitlines()[-1].partition(": ")[2]

    return run


@pytest.fixture
def results(tmp_path):
    """Return a function that reads an output's results, in the order of the input."""

    def read(name="out.jsonl"):
        lines = (tmp_path / name).read_text().splitlines()
        return sorted(map(json.loads, lines), key=lambda result: result["line"])

    return read
