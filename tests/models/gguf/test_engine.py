"""GGUF models in a whole engine."""

import pytest

from rayspec import Engine, SamplingParams
from tests.support import gguf_files
from tests.support.rig import Rig, answer

CHATS = [[{"role": "user", "content": text}] for text in ("Hello", "naïve 你好")]
PARAMS = SamplingParams(seed=3, max_tokens=24, logprobs=1)


@pytest.mark.usefixtures("cluster")
def test_a_gguf_target_and_a_gguf_drafter_run_with_int8_activations_by_default(tmp_path):
    target = gguf_files.wide_llama(tmp_path / "target.gguf", gguf_files.like_q4_k_m)
    with Engine(target, target, speculation={"policy": "constant"}, progress=False) as engine:
        outputs = engine.chat(CHATS, PARAMS)
        (constrained,) = engine.generate(["a"], SamplingParams(structured_outputs={"choice": ["yes", "no"]}))

    assert [*map(answer, outputs)] == [*map(answer, Rig(target, activations="int8").generate(CHATS, PARAMS))]
    assert sum(output.stats.accepted_tokens for output in outputs) > 10
    assert constrained.text in ("yes", "no")
