"""An evaluation's variants all get the same prompts, however many days it takes."""

import contextlib
import datetime
from types import SimpleNamespace

from rayspec import SamplingParams
from rayspec.config.settings import build_config
from rayspec.frontend.outputs import Output
from rayspec.frontend.templates import template_dates
from rayspec.tools.evaluation import generation
from rayspec.tools.evaluation.ds1000 import Problem
from rayspec.tools.evaluation.journal import Journal
from rayspec.tools.variants import Variant
from tests.support.chats import encoder_with
from tests.support.resuming import TOPOLOGY


def test_a_resumed_evaluation_has_the_date_of_its_first_run(tmp_path, monkeypatch):
    encoder = encoder_with("smollm3")
    prompts = []

    async def aanswers(requests):
        prompts.append(encoder.tokenizer.decode(requests[0].prompt))
        return [Output("", [], "stop", 0, None, [])]

    handle = SimpleNamespace(fingerprint="fp_1", topology=TOPOLOGY)
    connection = SimpleNamespace(encoder=encoder, handle=handle, aanswers=aanswers, ask=lambda *_: None)
    monkeypatch.setattr(generation.Connection, "to_new_engine", lambda *_: connection)
    monkeypatch.setattr(template_dates, "today", lambda: datetime.date(2001, 2, 3 + len(prompts)))
    plan = generation.Plan([Variant("plain", build_config({}))], SamplingParams(), False, 1, False, None)
    for number in range(2):
        with contextlib.closing(Journal(tmp_path)) as journal:
            generation.generate(plan, [Problem(number, "Numpy", "Add.", "", "")], journal)
    assert [prompt[:16] for prompt in prompts] == ["03 February 2001"] * 2
