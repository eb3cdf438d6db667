"""Finding the end of a long reasoning. Its effect on answers is in `tests/api/test_reasoning.py`."""

import numpy as np
import pytest

from rayspec.protocol import Thinking, Vocabulary
from rayspec.sampling import thinking
from tests.support.chats import tokenizer_with


@pytest.fixture(scope="module")
def tokenizer():
    return tokenizer_with("qwen3")  # each tag takes several tokens


def tracker_of(tokenizer):
    vocabulary = Vocabulary(tokenizer.backend_tokenizer.to_str(), (tokenizer.eos_token_id,))
    return thinking.ThinkingTracker(Thinking("<think>", "</think>", is_open=True), vocabulary)


def test_an_end_tag_is_found_wherever_the_chunks_are_cut(tokenizer):
    tracker, (word,), tag = tracker_of(tokenizer), *(tokenizer.encode(each) for each in ("a", "</think>"))
    assert len(tag) > 1
    for length in range(2 * thinking._CHUNK_TOKENS - len(tag) - 1, 2 * thinking._CHUNK_TOKENS + 2):
        unfinished = tracker.phase(np.array([word] * length + tag[:-1] + [word] * 2000))
        assert unfinished.answer_start is None
        phase = tracker.phase(np.array([word] * length + tag + [word] * 2000))
        assert (phase.num_reasoning, phase.answer_start) == (length, length + len(tag))


def test_a_growing_output_is_not_decoded_again(tokenizer):
    tracker = tracker_of(tokenizer)
    chunks = 5
    output = np.random.default_rng(0).integers(10, 200, chunks * thinking._CHUNK_TOKENS, np.int32)
    thinking._decode_chunk.cache_clear()
    for length in range(0, len(output) + 1, 64):
        assert tracker.phase(output[:length]).num_reasoning == length
    assert thinking._decode_chunk.cache_info().misses == chunks
