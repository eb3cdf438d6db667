"""The GPU's start-up and rounds, on a mock GPU that has the CPU's bits."""

import dataclasses
import math
import weakref

import pytest
import torch

from rayspec import EngineError, SamplingParams
from rayspec.actors.worker.messages import Rendezvous
from rayspec.models.heads.length import LengthHead
from rayspec.models.loading.description import describe
from rayspec.models.specs.plan import HybridCachePlan, ModelPlan
from rayspec.workers.in_process import LocalWorkers
from rayspec.workers.warm_up import WarmUp
from tests.speculation.proposers.test_blocks import FEW
from tests.support import blocks, eagle, tiny
from tests.support.families import SHAPES
from tests.support.mock_gpu import MockGpuActor, MockGpuKernels, WrongActivation
from tests.support.mtp import WithMtp
from tests.support.rig import BLOCKS, POSITIONS, Rig, answer, drafter_of, encoder
from tests.workers.test_exactness import PARAMS, PROMPTS

PROMPTS = PROMPTS[:15]
UNADJUSTED = [each.model_copy(update={"logprobs": None}) for each in PARAMS[:3]]
PARAMS = [*UNADJUSTED, *PARAMS[3:14], SamplingParams(seed=1, max_tokens=20, bad_words=["ab", "e t"])]


def on_cpu(*models, **options):
    """A rig with the activations that a GPU's plan has, whatever this CPU would choose."""
    return Rig(*models, activations="float32", **options)


def on_mock_gpu(target, draft, length=4, kernels=MockGpuKernels, plan=None, **options):
    """A rig whose worker has started as an actor does."""
    rig = on_cpu(target, draft, length, **options)
    actor = MockGpuActor()
    drafter = drafter_of(draft, target, "auto")
    reads = drafter if drafter.proposer.reads_target else None
    base = ModelPlan(rig.target.model.spec, "cpu", 1, rig.encoder.vocab_size, POSITIONS, max_sequences=30)
    actor.kernels_class = kernels
    vocabulary = rig.encoder.vocabulary
    own = dataclasses.replace(base, drafter=reads, **plan or {"learns_lengths": True})
    actor.load_target(own, vocabulary, BLOCKS, 0, Rendezvous("", False, 9))
    actor.load_draft(dataclasses.replace(base, spec=drafter.spec, drafter=drafter), vocabulary, BLOCKS)
    actor.allocate(rig.scheduler.limits.blocks, BLOCKS)
    rig.actor = actor
    rig.waits = []
    step = actor._worker.step
    rig.workers = LocalWorkers(actor._worker, actor._worker, encoded=True)
    captures = actor.stream.captures

    def counted(message):
        before = actor.stream.waits
        output = step(message)
        assert not output.draft_error and actor.stream.captures == captures
        rig.waits.append(actor.stream.waits - before)
        return output

    actor._worker.step = counted
    return rig


@pytest.fixture(scope="module")
def plain(models):
    return [answer(each) for each in on_cpu(models.target, max_running=1).generate(PROMPTS, PARAMS)]


@pytest.mark.parametrize(
    ("speculation", "limits"),
    [
        ({"policy": "constant"}, {"max_running": 3}),
        ({"policy": "auto", "lookups": ("ngram",)}, {"blocks": 14, "prompt_chunk": 24}),
        ({"tree": True, "length": 9}, {}),
        pytest.param({"policy": "heuristic"}, {}, marks=pytest.mark.slow),
        pytest.param({"policy": "svip", "token_budget": 9}, {}, marks=pytest.mark.slow),
        pytest.param({"overlap": "ahead"}, {"max_running": 2}, marks=pytest.mark.slow),
    ],
)
def test_the_answers_are_the_cpus(models, plain, speculation, limits):
    rig = on_mock_gpu(models.target, models.good, speculation=speculation, **limits)
    if "overlap" in speculation:  # the drafter needs a table of its own
        rig.workers.drafter = on_mock_gpu(models.target, models.good).actor._worker
        rig.workers.target.drafter = None
    outputs = rig.generate(PROMPTS, PARAMS)
    assert [answer(each) for each in outputs] == plain
    # `auto` goes by measured times, and on a busy machine may do little more than try the drafter.
    assert sum(each.stats.accepted_tokens for each in outputs) > (0 if speculation.get("policy") == "auto" else 50)


def test_a_round_waits_once_and_drafts_what_the_cpu_would_with_penalties_too(models):
    rig, cpu = (make(models.target, models.good, max_running=4) for make in (on_mock_gpu, on_cpu))
    found, expected = (each.generate(PROMPTS[:-1], PARAMS[:-1]) for each in (rig, cpu))
    assert [(e.stats.drafted_tokens, e.stats.accepted_tokens) for e in found] == [
        (e.stats.drafted_tokens, e.stats.accepted_tokens) for e in expected
    ]
    assert max(rig.waits) == 1


@pytest.mark.parametrize("tree", [False, True])
def test_a_colocated_heads_states_stay_on_the_device(tmp_path, tree):
    target = tiny.save(tiny.model(**eagle.TARGET), tmp_path / "target", torch.float32)
    head = str(tmp_path / "head")
    allowed = eagle.save_head(tmp_path / "head", "specforge")["t2d"].nonzero().flatten().tolist()[5:8]
    options = {"speculation": {"tree": tree}, "prompt_chunk": 100}
    rig = on_mock_gpu(target, head, plan={"learns_lengths": False}, **options)
    cpu = on_cpu(target, head, **options)
    before = rig.actor.stream.fetched_bytes
    params = SamplingParams(seed=1, temperature=5, allowed_token_ids=allowed, max_tokens=20)
    (found,), (expected,) = (each.generate([list(range(3, 300))], params) for each in (rig, cpu))
    assert answer(found) == answer(expected) and found.stats.accepted_tokens == expected.stats.accepted_tokens > 0
    assert rig.actor.stream.fetched_bytes - before < 297 * rig.target.model.spec.hidden_size
    assert tree or max(rig.waits) == 1


@pytest.mark.parametrize("name", ["mtp", "deepspec", pytest.param("zlab_sliding", marks=pytest.mark.slow)])
@pytest.mark.parametrize("options", [{"temperature": 9}, FEW])
def test_the_newer_heads_draft_what_the_cpu_would_in_one_wait(tmp_path, name, options):
    if name == "mtp":
        target = WithMtp(tmp_path).folder
        head = name
        hybrid_cache = HybridCachePlan(12, 12, 1)
    else:
        target = tiny.save(tiny.model(**eagle.TARGET, **SHAPES["mistral"]), tmp_path / "target", torch.float32)
        head = blocks.BlockDrafter(tmp_path / "head", name).folder
        hybrid_cache = HybridCachePlan(60, 60, 1)
    rig = on_mock_gpu(target, head, plan={"hybrid_cache": hybrid_cache}, prompt_chunk=100)
    cpu = on_cpu(target, head, prompt_chunk=100)
    prompts = [list(range(3, 300)), [5], list(range(3, 70))] * 2
    params = SamplingParams(seed=1, **options)
    found, expected = (
        [(answer(e), e.stats.accepted_tokens) for e in each.generate(prompts, params)] for each in (rig, cpu)
    )
    assert found == expected and sum(accepted for _, accepted in found) > 5 and max(rig.waits) == 1


def test_a_length_head_reads_the_last_accepted_row_in_the_same_wait(models, tmp_path):
    head = LengthHead(tiny.model().config.hidden_size)
    head.save(tmp_path / "lengths", "target", "any")
    rig = on_mock_gpu(models.target, models.good, plan={"length_head": str(tmp_path / "lengths")})
    runner = rig.actor._target
    gaps = []
    predict = runner.predict_lengths

    def checked(batch, advance):
        expected = head.eval().predict(runner.hidden[advance.pass_rows], advance.num_generated.tolist())
        gaps.extend(abs((found := predict(batch, advance)) / expected - 1))
        return found

    runner.predict_lengths = checked
    rig.generate(PROMPTS[:3], [each.model_copy(update={"ignore_eos": True}) for each in UNADJUSTED])
    assert len(gaps) > 30 and max(gaps) < 1e-4 and max(rig.waits) == 1


class RowsMatter(MockGpuKernels):
    def linear(self, weight, x, out):
        super().linear(weight, x, out)
        out *= 1 + 1e-6 * (len(x) == 32)


class TreesMatter(MockGpuKernels):
    def attention(self, qkv, cache, layout, reach, out):
        super().attention(qkv, cache, layout, reach, out)
        out *= 1 + 1e-6 * layout.tree_masks[:, None]


class OneTileIsWrong(MockGpuKernels):
    def linear(self, weight, x, out):
        super().linear(weight, x, out)
        out[:, 0] *= len(x) != 32


class DoesNotCompile(MockGpuKernels):
    def embed(self, *_):
        raise OSError("Stale file handle")


@pytest.mark.parametrize(
    ("kernels", "message"),
    [
        (WrongActivation, r"failed their check on this GPU: activate \(.*gpucheck.*target.kernels=torch"),
        (OneTileIsWrong, r"failed their check on this GPU: linear \(ArithmeticError: \d+ values of a \[32,"),
        (DoesNotCompile, r"embed \(OSError: Stale file handle\)"),
        (RowsMatter, "other bits in a pass of 32 rows than in a whole prompt, so its answers would depend"),
        (TreesMatter, "other bits in a tree"),
    ],
)
def test_a_faulty_kernel_stops_the_start(models, kernels, message):
    with pytest.raises(EngineError, match=message):
        on_mock_gpu(models.target, models.good, kernels=kernels)


def test_weights_with_a_nan_stop_the_start(models, tmp_path):
    model = tiny.model()
    model.model.layers[1].mlp.down_proj.weight.data[3, 3] = math.nan
    with pytest.raises(EngineError, match=r"hidden states of .* are not finite. Check the checkpoint"):
        on_mock_gpu(tiny.save(model, tmp_path), models.good)


def test_a_model_run_through_transformers_is_refused_if_it_depends_on_the_batch(tmp_path):
    actor = MockGpuActor()
    rig = on_cpu(tiny.save(tiny.model(hidden_act="gelu"), tmp_path))
    actor.kernels_class = RowsMatter
    plan = ModelPlan(rig.target.model.spec, "cpu", 1, rig.encoder.vocab_size, 64)
    actor.load_target(plan, rig.encoder.vocabulary, BLOCKS, 0, Rendezvous("", False, 9))
    with pytest.raises(EngineError, match=r"would depend on the batch. It runs through transformers.*kernels=torch"):
        actor.allocate(BLOCKS, BLOCKS)


def test_block_tables_that_do_not_fit_are_cut_and_cost_no_graph(models, plain, monkeypatch):
    monkeypatch.setattr("rayspec.models.forward.workspace._TABLE_ENTRIES", 20)
    rig = on_mock_gpu(models.target, models.good, 0)
    assert [answer(each) for each in rig.generate(PROMPTS[:9], PARAMS[:9])] == plain[:9]
    assert rig.actor._target.model.workspace.table_entries == 20


def test_a_nan_ends_its_own_request_with_an_error(models, plain):
    rig = on_mock_gpu(models.target, models.good)
    store = rig.actor._target.model.caches.full[0].values

    def poison(message, step=rig.actor._worker.step):
        output = step(message)
        batch = rig.actor._worker.batch
        for slot in (slot for slot, row in batch.rows.items() if row.sampling.seed == PARAMS[1].seed):
            store[:, batch.block_tables.data[slot, 0]] = math.nan
        return output

    rig.actor._worker.step = poison
    requests = [rig.encoder.make_request(each, params, each) for each, params in zip(PROMPTS[:2], PARAMS, strict=False)]
    for request in requests:
        rig.executor.add(dataclasses.replace(request, cache_salt=request.id))
    outputs = rig.workers.run_all(rig.executor)
    first, second = ([each for each in outputs if each.request_id == request.id] for request in requests)
    assert [token for each in first for token in each.token_ids] == plain[0][0]
    assert "logits are not finite" in second[-1].error


def test_a_worker_loads_other_weights_and_captures_their_graphs_without_a_second_check(models, monkeypatch):
    rig = on_mock_gpu(models.target, models.good)
    vocabulary = encoder(models.target).vocabulary
    actor = rig.actor
    expected = on_cpu(models.junk).generate(PROMPTS[:5], PARAMS[:5])
    plans = {role: model.plan for role, model in actor._models.items()}
    old = weakref.ref(actor._target.model)
    plans["target"] = dataclasses.replace(plans["target"], spec=describe(models.junk).spec)
    monkeypatch.setattr(WarmUp, "check", None)
    actor.keep(plans)
    assert old() is None
    actor.load_target(plans["target"], vocabulary, BLOCKS, 0, Rendezvous("", False, 9))
    actor.allocate(BLOCKS, BLOCKS)
    del actor._worker.step  # which counts the captures
    captures = actor.stream.captures
    assert [*map(answer, rig.generate(PROMPTS[:5], PARAMS[:5]))] == [*map(answer, expected)]
    assert actor.stream.captures == captures
