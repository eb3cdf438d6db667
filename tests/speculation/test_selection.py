"""Which draft tokens are verified."""

import dataclasses
from random import Random

import numpy as np
import pytest

from rayspec.protocol import CONFIDENCE_BINS, DraftBudget, Drafts, EngineRequest, Sampling
from rayspec.scheduler.limits import Limits
from rayspec.speculation.proposers.best_of import worthwhile
from rayspec.speculation.proposers.draft_model import DraftModelProposer
from rayspec.speculation.selection import acceptance_stats, path_chances, select
from tests.support.fake_models import PLAIN, VOCABULARY, executor_for, fake_workers, plain_decoding

BUDGET = {"chances": np.array([CONFIDENCE_BINS])}  # a token is as likely as its score says
LIMITS = Limits(blocks=20, max_positions=110, draft_positions=110, proposer=PLAIN)


def run(executor, workers):
    request = EngineRequest("0", [1, 2, 3], Sampling(0, 3), 61)
    executor.add(request)
    outputs = workers.run_all(executor)
    assert [token for output in outputs for token in output.token_ids] == plain_decoding(request)
    return outputs[-1].stats


def test_a_token_budget_keeps_the_likeliest_tokens_of_the_whole_batch():
    drafts = Drafts.empty(3, 3)
    drafts.scores[:] = [[0.99, 0.99, 0.15], [0.55, 0.93, 0.93], [0.75, 0.45, 0.99]]
    drafts.counts[:] = [3, 3, 2]
    kept = [select(drafts, DraftBudget(**BUDGET, max_verified=n), 3, False).tolist() for n in (1, 3, 5, 7, 20)]
    assert kept == [[1, 0, 0], [2, 0, 1], [2, 2, 1], [2, 3, 2], [3, 3, 2]]


def test_a_lookups_first_tokens_are_kept_at_their_discount():
    lookups = Drafts.empty(1, 6)
    budget = DraftBudget(**BUDGET, row_price=0.5)
    lookups.scores[:] = 0.45
    lookups.counts[:] = 6
    assert worthwhile(lookups, budget, None)[0].counts == [0]
    budget.discounts[:4] = 0.49, 0.45, 0.42, 0.3
    assert worthwhile(lookups, budget, None)[0].counts == [3]


def test_a_sibling_has_a_rate_of_its_own_and_counts_only_if_its_parent_was_accepted():
    tree = Drafts.empty(1, 5)
    budget = DraftBudget(chances=np.array([CONFIDENCE_BINS, np.square(CONFIDENCE_BINS)]))
    tree.tokens[0] = [10, 20, 21, 11, 22]
    tree.parents[0] = [-1, -1, 1, 0, 1]
    tree.counts[0] = 5
    tree.scores[0] = [0.55, 0.65**2, 0.99, 0.15, 0.05**2]
    assert np.allclose(path_chances(tree, budget), [[0.55, 0.65**2, 0.65**2 * 0.99, 0.55 * 0.15, (0.65 * 0.05) ** 2]])
    counted = acceptance_stats(tree, budget, np.array([[-1, 21, 7, -1, -1, 20]]))
    assert [*zip(*counted.trials.nonzero(), strict=True)] == [(0, 5), (0, 10), (1, 0), (1, 6)]
    assert [*zip(*counted.accepted.nonzero(), strict=True)] == [(0, 10), (1, 6)]
    assert (counted.runner_up_trials, counted.runner_up_hits) == (1, 1)


@pytest.mark.parametrize("wrong_by", [1, 0])
def test_any_proposer_may_return_trees_even_with_a_token_twice(monkeypatch, wrong_by):
    def with_a_sibling_first(self, request, propose=DraftModelProposer.propose):
        proposal = propose(self, dataclasses.replace(request, max_tokens=np.maximum(request.max_tokens - 1, 1)))
        chain = proposal.drafts
        tree = Drafts.empty(len(request.slots), proposal.drafts.width + 1)
        tree.tokens[:, 0] = (chain.tokens[:, 0] + wrong_by) % VOCABULARY
        tree.tokens[:, 1:] = chain.tokens
        tree.parents[:, 1], tree.counts, proposal.drafts = -1, np.minimum(chain.counts + 1, request.max_tokens), tree
        tree.scores[:, 1:] = 0.99
        return proposal

    monkeypatch.setattr(DraftModelProposer, "propose", with_a_sibling_first)
    for dedicated in False, True:
        executor = executor_for(LIMITS, placement="dedicated" if dedicated else "colocated", length=4)
        assert run(executor, fake_workers(executor, Random(0))).rounds == 16  # 4 tokens each; the sibling gives 2


def test_svip_ends_a_draft_at_the_first_token_from_a_flat_distribution():
    rates = []
    for threshold in 0.0, 0.8, 1.0:  # the stand-in's entropies are uniform from 0 to 1
        executor = executor_for(LIMITS, policy="svip", entropy_threshold=threshold, length=9)
        rates.append(run(executor, fake_workers(executor, Random(0))).tokens_per_round)
    assert 2 == rates[0] < rates[1] < rates[2] == 10
