"""A loading mistake would only lower acceptance, so the head's logits are checked too."""

from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from rayspec import ModelError, SamplingParams
from rayspec.models.loading.description import describe
from rayspec.models.loading.eagle_config import describe_head
from tests.support import eagle, tiny
from tests.support.rig import Rig, answer
from tests.workers.test_exactness import PARAMS, PROMPTS


@pytest.mark.parametrize("layout", eagle.LAYOUTS)
def test_every_steps_logits_match_a_plain_implementation_cold_and_cached(target, tmp_path, layout):
    weights = eagle.save_head(tmp_path / "head", layout)
    oracle = AutoModelForCausalLM.from_pretrained(target)
    rig = Rig(target, str(tmp_path / "head"), 3, prompt_chunk=16)
    seen = []
    logits = rig.proposer.runner._logits
    propose = rig.proposer.propose
    checked = []
    rig.proposer.runner._logits = lambda hidden: (seen.append(logits(hidden)), seen[-1].clone())[1]

    def checking(request):
        seen.clear()
        request.is_async = False
        proposal = propose(request)
        history = request.batch.history(request.slots[0]).tolist()
        drafted = proposal.drafts.tokens[0, : proposal.drafts.counts[0] - 1].tolist()
        expected = eagle.plain_logits(oracle, weights, eagle.LAYOUTS[layout][1], history, drafted)
        torch.testing.assert_close(torch.cat(seen).cpu(), expected, atol=0.03, rtol=0.01)
        checked.append(proposal.shapes[0].rows)
        return proposal

    rig.proposer.propose = checking
    allowed = weights["t2d"].nonzero().flatten().tolist()[5:7]  # so that some draft tokens are accepted
    options = {"max_tokens": 16, "repetition_penalty": 1.0001, "allowed_token_ids": allowed, "temperature": 5}
    cold, cached = (rig.one(list(range(20, 60)), **options) for _ in range(2))
    assert (cold.stats.cached_tokens, cached.stats.cached_tokens) == (0, 32) and cold.stats.accepted_tokens > 0
    assert len(checked) >= cold.stats.rounds + cached.stats.rounds - 2  # a failed check costs only its draft
    assert checked[0] == 41 and checked.count(41) == 1


def test_output_equals_plain_decoding(target, tmp_path):
    eagle.save_head(tmp_path / "head", "specforge")
    params = [*PARAMS[:-1], SamplingParams(seed=1, temperature=50, max_tokens=64)]
    outputs = Rig(target, str(tmp_path / "head"), int8=True, blocks=14, speculation={"overlap": "batches"}).generate(
        PROMPTS, params
    )
    assert [answer(each) for each in outputs] == [answer(each) for each in Rig(target).generate(PROMPTS, params)]
    assert outputs[-1].stats.accepted_tokens > 0


def test_a_trees_leaves_have_the_logits_of_their_paths(target, tmp_path):
    """After the first round, that needs the target's states to have moved with each accepted path."""
    weights = eagle.save_head(tmp_path / "head", "specforge")
    oracle = AutoModelForCausalLM.from_pretrained(target)
    rig = Rig(target, str(tmp_path / "head"), 9, speculation={"tree": True})
    seen = []
    gaps = []
    runner = rig.proposer.runner
    logits = runner._logits
    branch = runner.branch
    runner._logits = lambda hidden: (seen.append(logits(hidden)), seen[-1].clone())[1]

    def checking(leaves):
        children = branch(leaves)
        known = leaves.batch.history(leaves.rows.slots[0]).tolist()
        for row, found in enumerate(seen[-1]):
            path = leaves.rows.drafted(row)
            expected = eagle.plain_logits(oracle, weights, eagle.LAYOUTS["specforge"][1], known, path)[-1]
            gaps.append((len(path), float((found.cpu() - expected).nan_to_num().abs().max())))
        return children

    runner.branch = checking
    options = {
        "max_tokens": 24,
        "allowed_token_ids": weights["t2d"].nonzero().flatten().tolist()[5:8],
        "temperature": 5,
    }
    output = rig.one(list(range(20, 60)), logprobs=1, **options)
    assert answer(output) == answer(Rig(target).one(list(range(20, 60)), logprobs=1, **options))
    assert output.stats.accepted_tokens > 10 and max(gaps)[0] > 1 and max(gap for _, gap in gaps) < 0.1


def test_a_head_for_another_target_is_refused(models, tmp_path):
    eagle.save_head(tmp_path / "head", "specforge")
    with pytest.raises(ModelError, match="trained for this target"):
        describe_head(str(tmp_path / "head"), describe(models.target).spec)
    tiny.edit_json(tmp_path / "head/config.json", vocab_size="400")
    with pytest.raises(ModelError, match="field 'vocab_size'"):
        describe_head(str(tmp_path / "head"), describe(models.target).spec)


def test_a_prefix_read_across_the_heads_restart_drafts_as_well_as_any(target, tmp_path):
    weights = eagle.save_head(tmp_path / "head", "specforge")
    allowed = weights["t2d"].nonzero().flatten().tolist()[5:9]
    prompt = list(range(20, 120))
    options = {"max_tokens": 60, "allowed_token_ids": allowed, "temperature": 2}

    def drafts_after(restart):
        rig = Rig(target, str(tmp_path / "head"), 3, speculation={"placement": "dedicated"}, prompt_chunk=40)
        steps = []
        drafts = []
        run = rig.workers.run
        propose = rig.proposer.propose

        def restarting(pending):
            if steps.append(0) or (restart and len(steps) == 2):  # after the prompt's first chunk
                rig.proposer.runner.target_states.zero_()
                rig.executor.restart_drafter()
            return run(pending)

        rig.workers = SimpleNamespace(run=restarting)
        rig.one(prompt, **options)
        rig.proposer.propose = lambda request: drafts.append(propose(request)) or drafts[-1]
        rig.one(prompt, **options)
        return [(each.drafts.tokens.tolist(), each.drafts.scores.tolist()) for each in drafts]

    assert drafts_after(restart=True) == drafts_after(restart=False)
