"""The date that a chat template prints, and the fingerprint that covers it."""

import dataclasses
import datetime
from types import SimpleNamespace

import pytest

from rayspec import SamplingParams
from rayspec.api.service import Service
from rayspec.frontend.outputs import piece_of
from rayspec.frontend.templates import template_dates
from rayspec.protocol import EngineOutput, WeightVersion
from tests.support import tiny
from tests.support.chats import Scripted, encoder_with
from tests.support.rig import service_of

HELLO = [{"role": "user", "content": "Hello"}]
CHAT = "/v1/chat/completions"
BODIES = {CHAT: {"messages": HELLO}, "/v1/responses": {"input": "Hello"}, "/v1/messages": {"messages": HELLO}}
MONDAY = datetime.date(2026, 2, 2)
TUESDAY = datetime.date(2026, 2, 3)
# Like Mistral's templates, it always reads the date, and prints it only in its default system message.
DEFAULT_SYSTEM = "{% set day = strftime_now('%F') %}{{ day if messages[0].role != 'system' }}" + tiny.CHAT_TEMPLATE


@pytest.fixture
def set_today(monkeypatch):
    return lambda date: monkeypatch.setattr(template_dates, "today", lambda: date)


def fingerprint(scripted, route, body):
    return scripted.whole(route, body, "Hi")["system_fingerprint"]


@pytest.mark.parametrize("route", BODIES)
def test_a_running_service_prints_each_days_date_and_its_fingerprint_follows(route, set_today):
    scripted = Scripted("smollm3")
    body = BODIES[route]
    set_today(MONDAY)
    assert scripted.prompt(route, body).startswith("02 February 2026")
    on_monday = fingerprint(scripted, route, body)
    assert on_monday in str(scripted.events(route, body, "Hi"))

    set_today(TUESDAY)
    assert scripted.prompt(route, body).startswith("03 February 2026")
    assert fingerprint(scripted, route, body) not in (on_monday, "fp")
    assert fingerprint(scripted, route, body | {"template_date": str(MONDAY)}) == on_monday


def test_a_prompt_that_shows_no_date_has_the_engines_fingerprint():
    with_system = {"messages": [{"role": "system", "content": "Be brief."}, *HELLO]}
    assert fingerprint(Scripted(DEFAULT_SYSTEM), CHAT, with_system) == "fp"
    assert fingerprint(Scripted(DEFAULT_SYSTEM), CHAT, BODIES[CHAT]) != "fp"
    assert fingerprint(Scripted("hermes"), CHAT, BODIES[CHAT] | {"template_date": str(MONDAY)}) == "fp"
    assert fingerprint(Scripted("smollm3"), "/v1/completions", {"prompt": "Hello"}) == "fp"


def test_the_python_api_has_the_fingerprint_that_the_service_has(set_today):
    def fingerprint_in_python(prompt):
        request = encoder_with("smollm3").request_for(prompt, SamplingParams())
        return piece_of(request, EngineOutput(request.id, weight_version=WeightVersion(0, "fp"))).fingerprint

    set_today(MONDAY)
    on_monday = fingerprint_in_python(HELLO)
    assert on_monday == fingerprint(Scripted("smollm3"), CHAT, BODIES[CHAT])
    set_today(TUESDAY)
    assert fingerprint_in_python(HELLO) != on_monday
    assert fingerprint_in_python("Hello") == "fp"


def test_the_engines_own_date_is_not_added_to_its_fingerprint_again():
    service = service_of(dataclasses.replace(encoder_with("smollm3"), date=MONDAY))
    assert service.chat(BODIES[CHAT]).requests[0].template_date == ""
    assert service.chat(BODIES[CHAT] | {"template_date": str(TUESDAY)}).requests[0].template_date == str(TUESDAY)


def test_a_service_can_keep_an_earlier_day(set_today):
    set_today(TUESDAY)
    handle = SimpleNamespace(model="tiny", encoder=encoder_with("smollm3"), sampling_defaults={}, fingerprint="fp")
    (request,) = Service(handle, today=MONDAY).chat(BODIES[CHAT]).requests
    assert request.template_date == str(MONDAY)
    assert handle.encoder.tokenizer.decode(request.prompt).startswith("02 February 2026")


@pytest.mark.parametrize("layout", ["%Y", "%A", "%B", "%-d", "%d %b %Y", "100%% on %_d.%m. (%^a, %G-W%V) %H:%M %%d"])
def test_any_part_of_the_date_is_printed_as_strftime_prints_it_and_is_noticed(layout):
    template = encoder_with("{{ strftime_now('" + layout + "') }}|" + tiny.CHAT_TEMPLATE).template
    for date in MONDAY, datetime.date.min, datetime.date.max:
        prompt = template.prompt(HELLO, {}, date=date)
        assert prompt.text.startswith(date.strftime(layout) + "|")
        assert prompt.template_date == str(date)
