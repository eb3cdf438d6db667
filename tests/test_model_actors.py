import pytest
import ray

from rayspec import ConfigError, EngineError, ModelActors, RequestError, SamplingParams
from tests.support import tiny
from tests.support.families import SHAPES
from tests.support.rig import Rig


def test_a_loop_of_ones_own_gives_the_plain_answer_even_as_caches_are_evicted(cluster, models):
    prompts = ["the quick brown fox", "def fib(n):", "1, 2, 3"]
    params = SamplingParams(seed=2, max_tokens=50, repetition_penalty=1.2)
    with ModelActors({"model": models.target, "kv_cache_tokens": 144}, models.good, progress=False) as actors:
        sequences = [actors.sequence(prompt, params) for prompt in prompts]
        accepted = 0
        while going := sorted((each for each in sequences if not each.finished), key=lambda e: len(e.output))[:2]:
            runs = ray.get(actors.target.verify.remote(going, actors.draft.propose.remote(going, 4)))
            for sequence, run in zip(going, runs, strict=True):
                sequence.extend(run)
                accepted += len(run) - 1
        expected = Rig(models.target).generate(prompts, params)
        assert [each.output for each in sequences] == [each.token_ids for each in expected] and accepted > 30
        assert actors.decode(sequences[0].output) == expected[0].text

        fresh = actors.sequence("a", params)
        for arguments, message in (([fresh], [[999]]), "ids from 0"), ((sequences[:1], [[]]), "finished"):
            with pytest.raises(RequestError, match=message):
                ray.get(actors.target.verify.remote(*arguments))
        with pytest.raises(RequestError, match="cannot honour stop"):
            actors.sequence("a", SamplingParams(stop="x"))


@pytest.mark.slow
def test_a_target_given_alone_drafts_by_lookup(cluster, models):
    with ModelActors(models.target, progress=False) as actors:
        assert ray.get(actors.draft.propose.remote([actors.sequence([5, 6, 7, 8, 5, 6])], 3)) == [[7, 8, 5]]


@pytest.mark.slow
def test_a_call_that_failed_can_be_made_again(cluster, models):
    params = SamplingParams(seed=2, max_tokens=1)
    with ModelActors(models.target, models.good, progress=False) as actors:
        sequence = actors.sequence("the quick brown fox jumps over", params.model_copy(update={"max_tokens": 9}))

        def fail_once(actor):
            def send(*_):
                del actor._group.send
                raise EngineError("the job was lost")

            actor._group.send = send

        calls = {actors.target: lambda: actors.target.verify.remote([sequence], [[]])}
        calls[actors.draft] = lambda: actors.draft.propose.remote([sequence], 4)
        for actor, call in calls.items():
            ray.get(actor.__ray_call__.remote(fail_once))
            with pytest.raises(EngineError, match="lost"):
                ray.get(call())
        again = [ray.get(call()) for call in calls.values()]
        sequence.id = "fresh"
        assert again == [ray.get(call()) for call in calls.values()]
        assert again[0] == [Rig(models.target).generate([sequence.tokens], params)[0].token_ids]


@pytest.mark.slow
def test_a_windowed_target_keeps_all_its_tokens_and_a_recurrent_one_is_refused(cluster, tmp_path):
    windowed, recurrent = (tiny.save(tiny.model(**SHAPES[name]), tmp_path / name) for name in ("mistral", "qwen3_5"))
    prompt = list(range(3, 300))
    params = SamplingParams(seed=2, max_tokens=3)
    expected = Rig(windowed).generate([prompt], params)[0].token_ids
    with ModelActors({"model": windowed}, "ngram", progress=False) as actors:
        assert ray.get(actors.target.verify.remote([actors.sequence(prompt, params)], [expected[:2]])) == [expected]
    with pytest.raises(ConfigError, match="recurrent layers"):
        ModelActors({"model": recurrent}, "ngram", progress=False)
