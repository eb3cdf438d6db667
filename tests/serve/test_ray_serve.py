"""The share of the HTTP tests that `make test` runs on Ray Serve too. `make test-all` runs all of them there."""

import pytest

from tests.serve import test_load, test_openai
from tests.support.server import RAY_SERVE

plain = test_openai.plain

test_a_chat = test_openai.test_a_chat_gives_the_plain_answer_and_reports_its_draft_tokens
test_the_raw_stream = test_openai.test_the_raw_stream_suits_vllm_bench_and_guidellm
test_models_and_metrics = test_openai.test_models_tokenize_and_metrics
test_the_key = test_openai.test_the_key_guards_all_but_health_and_metrics
test_a_hang_up = test_load.test_a_hang_up_frees_a_request_running_or_queued
test_a_full_queue = test_load.test_a_full_queue_answers_429_and_then_recovers


@pytest.fixture(scope="module")
def backend():
    return RAY_SERVE
