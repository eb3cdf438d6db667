"""Tokens, text, logprobs and fingerprints are those that the release gave, bit for bit."""

import pytest

from tests.release.pins import ENGINE_PINS, RIG_PINS, run_engine, run_rig
from tests.release.recording import FINGERPRINTS, read_table

RECURRENT_MODELS = ("qwen3_5", "qwen3_5_moe")  # A draft model cannot have recurrent layers.


def case(pin, slow):
    return pytest.param(pin, id=pin.name, marks=[pytest.mark.slow] if slow else [])


def in_process_cases():
    pins = [pin for pin in ENGINE_PINS + RIG_PINS if pin.ranks == 1]
    return [case(pin, slow=pin.name == "smollm2-tp1-bfloat16") for pin in pins]


@pytest.mark.parametrize("pin", in_process_cases())
def test_in_one_process(tmp_path, pin):
    answers = run_rig(pin, tmp_path, drafts_for_itself=pin.model not in RECURRENT_MODELS)
    assert answers == read_table(pin.path)


@pytest.mark.parametrize("pin", [case(pin, slow=pin.name != "smollm2-tp2") for pin in ENGINE_PINS])
def test_through_the_engine(cluster, tmp_path, pin):
    answers, fingerprint = run_engine(pin, tmp_path, "ngram")
    assert answers == read_table(pin.path)
    assert fingerprint == read_table(FINGERPRINTS)[pin.name]
