"""A draft model reads the first block of a long request, and its latest tokens."""

from random import Random
from unittest import mock

import numpy as np
import pytest

from rayspec import SamplingParams
from rayspec.config.settings import build_config
from rayspec.errors import ConfigError
from rayspec.planning.model_plans import draft_window
from rayspec.protocol import PassCost, num_skipped_tokens
from rayspec.speculation.control.controller import SpeculationController
from rayspec.speculation.control.policies.policy import Progress, Speculation
from tests.support.rig import Rig, answer

WINDOW = 128
PARAMS = SamplingParams(temperature=0, max_tokens=220, ignore_eos=True)
_random = Random(0)
TEXT = [_random.randrange(3, 331) for _ in range(280)]


def windowed(tokens):
    """The window written out: while it overflows, it loses the 96 tokens after its first block."""
    tokens = list(tokens)
    while len(tokens) > WINDOW:
        del tokens[16 : 16 + 96]
    return tokens


def spy_on_prefills(rig):
    """Return a list that gets the number of tokens in each of the draft model's prefills."""
    sizes = []
    prefill = rig.proposer.runner.prefill

    def counting_prefill(batch, slots, inputs, drafting):
        sizes.append(len(inputs.token_ids))
        return prefill(batch, slots, inputs, drafting)

    rig.proposer.runner.prefill = counting_prefill
    return sizes


def test_the_skipped_tokens_are_those_of_the_written_out_window():
    lengths = np.arange(1, 600)
    assert num_skipped_tokens(WINDOW, lengths).tolist() == [n - len(windowed(range(n))) for n in lengths]
    assert not num_skipped_tokens(0, lengths).any()


def test_each_draft_is_what_the_model_alone_writes_after_the_window(models):
    rig = Rig(models.target, models.good, 3, draft_window=WINDOW)
    drafts = []
    propose = rig.proposer.propose

    def noting_propose(request):
        proposal = propose(request)
        context = request.batch.history(request.slots[0]).tolist()
        drafts.append((context, proposal.drafts.tokens[0, : proposal.drafts.counts[0]].tolist()))
        return proposal

    rig.proposer.propose = noting_propose
    rig.generate([TEXT[:110]], PARAMS)

    alone = Rig(models.good)
    assert len({num_skipped_tokens(WINDOW, len(context)) for context, _ in drafts}) == 4
    for context, draft in drafts:
        assert draft == list(alone.one(windowed(context), max_tokens=len(draft), ignore_eos=True).token_ids)


@pytest.mark.parametrize("speculation", [{"tree": True}, {"overlap": "ahead"}, {"overlap": "batches"}])
def test_a_window_changes_no_answer_in_any_mode(models, speculation):
    prompts = [TEXT[:100], TEXT, TEXT[:230]]
    outputs = Rig(models.target, models.good, speculation=speculation, draft_window=WINDOW).generate(prompts, PARAMS)
    assert [*map(answer, outputs)] == [*map(answer, Rig(models.target).generate(prompts, PARAMS))]
    assert all(output.stats.accepted_tokens > 5 for output in outputs)


def test_drafting_ahead_in_a_window_gives_the_same_drafts(models):
    serial, ahead = (
        Rig(models.target, models.good, 3, speculation={"overlap": overlap}, draft_window=WINDOW).one(
            TEXT[:225], max_tokens=90, ignore_eos=True
        )
        for overlap in ("none", "ahead")
    )
    assert ahead.stats.accepted_tokens == serial.stats.accepted_tokens
    assert ahead.stats.ahead_hits > 0


def test_the_window_bounds_the_prefill_and_a_later_turn_shares_it(models):
    rig = Rig(models.target, models.good, draft_window=WINDOW)
    sizes = spy_on_prefills(rig)
    rig.one(TEXT, max_tokens=5, ignore_eos=True)
    assert sizes[0] == len(windowed(TEXT)) + 1

    sizes.clear()
    rig.one([*TEXT, 7, 8, 9], max_tokens=5, ignore_eos=True)
    assert sizes[0] < 16


@pytest.mark.parametrize(
    ("draft_lag", "num_prefix_hits", "drafts"), [(4000, 0, False), (4000, 3960, True), (500, 0, True)]
)
def test_auto_drafts_a_short_answer_if_the_prefill_is_short_or_shared(draft_lag, num_prefix_hits, drafts):
    costs = PassCost(0.04, 0.008, 6e-6, 0.06), PassCost(0.004, 0.001, 6e-7, 0.2)
    controller = SpeculationController(Speculation("auto"), *costs, overlaps=["none"], max_prefill=1024)
    fields = {"num_tokens": 4000, "num_generated": 1, "tokens_left": 63, "draft_length": 0, "has_prediction": False}
    fields |= {"draft_context": draft_lag, "draft_lag": draft_lag, "num_prefix_hits": num_prefix_hits}
    progress = Progress(**{name: np.array([value]) for name, value in fields.items()})
    assert controller.draft_lengths(progress, controller.plan(progress)).any() == drafts


def test_the_scheduler_tells_the_policy_of_the_window_and_of_a_prefix_hit(models):
    rig = Rig(models.target, models.good, draft_window=WINDOW)
    rig.one(TEXT, max_tokens=1)
    with mock.patch.object(rig.executor.controller, "plan", wraps=rig.executor.controller.plan) as plan:
        rig.one(TEXT, max_tokens=9, ignore_eos=True)

    progress = next(call.args[0] for call in plan.call_args_list if len(call.args[0].num_tokens))
    length = int(progress.num_tokens[0])
    assert progress.draft_lag == progress.draft_context == len(windowed(range(length)))
    assert progress.own_draft_lag == length - 272


@pytest.mark.parametrize(
    ("settings", "device", "draft_context", "expected"),
    [
        ({}, "cpu", 8192, 1024),
        ({}, "cpu", 512, 512),
        ({}, "cuda", 32768, 0),
        ({}, "cuda", 8192, 8192),
        ({"draft.window": 0}, "cpu", 8192, 0),
        ({"draft.window": 2000}, "cuda", 8192, 2000),
        ({"draft.window": 20000}, "cpu", 8192, 8192),
        ({"reward.model": "target"}, "cpu", 8192, 0),
    ],
)
def test_the_setting_is_resolved(settings, device, draft_context, expected):
    assert draft_window(build_config(settings), device, draft_context, target_context=32768) == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"draft.window": 5}, "at least 128 tokens"),
        ({"draft.window": 512, "draft.model": "ngram"}, "draft.window is for a draft model"),
        ({"draft.window": 512, "reward.model": "target"}, "draft.window does not work with reward"),
    ],
)
def test_a_window_that_cannot_apply_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        build_config(settings)
