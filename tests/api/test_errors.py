"""An error's code comes from its class, and survives the way between processes."""

import pytest
from ray import cloudpickle

from rayspec import RequestError, SamplingParams
from rayspec.api.errors import ApiError
from rayspec.api.limits import BoundedTokenizer
from rayspec.errors import ContextLengthError
from tests.support.chats import encoder_with


def test_a_long_prompt_keeps_its_code_in_another_process():
    encoder = encoder_with("plain")
    with pytest.raises(RequestError) as of_tokens:
        encoder.make_request([5] * encoder.max_model_len, SamplingParams())
    with pytest.raises(RequestError) as of_text:
        BoundedTokenizer(encoder).encode("1" * 100_000, add_special_tokens=False, must_fit=True)

    for refusal in of_tokens, of_text:
        error = ApiError.of(cloudpickle.loads(cloudpickle.dumps(refusal.value)))
        assert error.body()["error"]["code"] == "context_length_exceeded"


def test_the_wording_of_a_message_does_not_decide_its_code():
    with pytest.raises(RequestError, match="maximum context length") as refusal:
        SamplingParams(top_k="maximum context length")
    error = ApiError.of(refusal.value)
    assert (error.code, error.param) == (None, "top_k")

    reworded = ApiError.of(ContextLengthError("Too many tokens."))
    assert reworded.body("/v1/messages")["error"]["message"] == "prompt is too long: Too many tokens."


def test_an_api_error_keeps_its_fields_in_another_process():
    error = cloudpickle.loads(cloudpickle.dumps(ApiError(404, "No such model.", "model_not_found", "model")))
    assert (error.status, str(error), error.code, error.param) == (404, "No such model.", "model_not_found", "model")
