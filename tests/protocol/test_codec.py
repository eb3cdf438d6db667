import numpy as np
import pytest

from rayspec.protocol import (
    EngineOutput,
    EngineRequest,
    Sampling,
    Spans,
    Stats,
    decode,
    decode_outputs,
    encode,
    encode_outputs,
)


@pytest.mark.parametrize("dtype", [bool, np.int32, np.int64, np.float32, np.float64])
@pytest.mark.parametrize("cut", [np.s_[0], np.s_[:, 1], np.s_[::2, 1:], np.s_[:, :0], np.s_[0, :0]])
def test_an_array_comes_back_equal_and_writable(dtype, cut):
    array = np.arange(12).reshape(3, 4).astype(dtype)[cut]
    back = decode(encode(Spans(array, array, array, array))).values
    assert (back.dtype, back.shape, back.tolist()) == (array.dtype, array.shape, array.tolist())
    assert back.flags.writeable


def test_a_prompt_that_sequences_share_is_sent_once_and_shared_again():
    prompt = list(range(1000, 3000))
    requests = [EngineRequest(str(seed), prompt, Sampling(seed, len(prompt)), 5) for seed in range(8)]
    back = decode(data := encode(requests))
    assert back == requests and back[0].prompt is back[-1].prompt
    assert len(data) < 1.2 * len(encode(requests[:1]))


def test_no_field_of_an_output_is_lost_on_the_short_way():
    extras = {
        "text": "a",
        "logprobs": [],
        "prompt_logprobs": [],
        "stats": Stats(),
        "drafter_tokens": 0,
        "remaining": 2.5,
    }
    outputs = [EngineOutput("a", [1], **{name: value}) for name, value in extras.items()]
    outputs += [EngineOutput("a", [1]), EngineOutput("a", finish_reason="error", error="No.", bad_request=True)]
    assert decode_outputs(encode_outputs(outputs)) == outputs
