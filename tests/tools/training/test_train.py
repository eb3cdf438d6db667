import dataclasses
import json
import shutil
from random import Random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from rayspec import ConfigError, Engine, ModelError, SamplingParams
from rayspec.actors.router.actor import Router
from rayspec.models.distributed.collectives import Ranks
from rayspec.models.heads.length import length_loss
from rayspec.models.loading.description import describe
from rayspec.models.loading.eagle_config import default_aux_layers
from rayspec.models.specs.length_file import find_length_head
from rayspec.protocol import DraftBudget, DraftStep, EngineRequest, NewRequest, Sampling, Spans, TableUpdate
from rayspec.router.online_predictor import OnlinePredictor
from rayspec.tools.training import joint, loop
from rayspec.tools.training.block_network import BLOCK, DSparkNetwork
from rayspec.tools.training.examples import read_shards
from rayspec.tools.training.frozen import Frozen
from rayspec.tools.training.recipe import Recipe
from rayspec.workers.states import read_states
from tests.support import eagle, tiny
from tests.support.commands import invoke, run
from tests.support.drafts import watch
from tests.support.rig import Rig, answer

TARGET = eagle.TARGET


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run on two Ray Train workers."""
    folder = tmp_path_factory.mktemp("training")
    random = Random(0)
    target = tiny.save(tiny.model(**TARGET), folder / "target")
    (folder / "prompts.jsonl").write_text(
        "".join(json.dumps({"prompt": str(random.random())}) + "\n" for _ in range(120))
    )
    command = "train", folder / "prompts.jsonl", "--target", target, "--max-tokens", 24
    result = run(*command, "--output", folder / "head", "--devices", 2, "--epochs", 6)
    assert result.returncode == 0, result.stderr[-3000:]
    return target, folder / "head", command


def recipe_for(target, folder, epochs=1):
    return Recipe(folder, target, "joint", 24, 0.0, 0, epochs, 300, 1)


@pytest.mark.slow
def test_a_trained_head_drafts_and_is_reported_on(trained):
    _, head, _ = trained
    report = json.loads((head / "report.json").read_text())
    assert report["tokens_a_round"] > 1.1 and report["held_out"] == len(
        (head / "held_out.jsonl").read_text().splitlines()
    )
    names = [f"{name}, {when}" for name in ("online probe", "probe", "joint head") for when in ("static", "running")]
    assert [row["predictor"] for row in report["lengths"]] == ["median", "online", *names]


@pytest.mark.slow
def test_the_unrolled_network_computes_what_the_engine_does(trained, tmp_path):
    target, head, _ = trained
    example = max(examples := read_shards(head / "states"), key=lambda each: each.length)
    network = joint.build_network(recipe_for(target, head), describe(target).spec, examples).bfloat16().float().eval()
    network.save(tmp_path, (2, 4, 5))
    unrolled = [network.logits(state[0]) for state in network.unroll(example, 3)]

    rig = Rig(target, str(tmp_path))
    known = example.prompt_length + 1
    seen = []
    read_states(rig.target, rig.proposer, example.tokens, example.prompt_length, ())

    def forcing(hidden):
        seen.append(rig.proposer.runner.model.logits(hidden)[0])
        return torch.nn.functional.one_hot(torch.tensor([example.tokens[known + len(seen) - 1]]), 331).float()

    rig.proposer.runner._logits = forcing
    tokens, blocks = (Spans.of_lists([0], [0], [each]) for each in (example.tokens[:known], list(range(16))))
    update = TableUpdate([], [NewRequest(0, Sampling(0, 1), 256)], tokens, blocks)
    rig.workers.drafter.draft(DraftStep(update, np.array([0]), np.array([3]), DraftBudget()))
    torch.testing.assert_close(torch.stack(seen), torch.stack(unrolled), atol=0.15, rtol=0.02)


@pytest.mark.slow
def test_an_interrupted_run_ends_with_the_same_weights(trained, tmp_path, monkeypatch):
    target, head, _ = trained
    monkeypatch.setattr(loop, "_SAVE_SECONDS", 0)
    update = loop._update
    calls = []

    def train(name):
        shutil.copytree(head / "states", tmp_path / name / "states", dirs_exist_ok=True)
        joint.train_jointly(recipe_for(target, tmp_path / name), describe(target).spec, torch.device("cpu"), Ranks())
        return torch.cat(
            [each.flatten().float() for _, each in sorted(load_file(tmp_path / name / "model.safetensors").items())]
        )

    whole = train("whole")
    monkeypatch.setattr(loop, "_update", lambda *each: 1 / 0 if calls.append(0) or len(calls) == 5 else update(*each))
    with pytest.raises(ZeroDivisionError):
        train("cut")
    assert torch.equal(train("cut"), whole) and len(calls) < 17


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")
def test_a_length_head_can_be_fitted_alone_and_other_folders_are_left(trained, tmp_path):
    target, head, command = trained
    result = invoke(*command, "--output", tmp_path / "alone", "--fit", "length", "--draft", head, "--limit", 40)
    assert "length head, running" in result.stdout
    assert find_length_head(str(tmp_path / "alone"), describe(target).spec, None).reads == "target"
    with pytest.raises(ModelError, match="EAGLE-3 head's state"):
        find_length_head(str(head / "length_head.safetensors"), describe(target).spec, None)
    for folder, message in (head, "holds a run with other"), (target, "is not empty"):
        with pytest.raises(ConfigError, match=message):
            invoke(*command, "--output", folder)


def test_adapters_are_refused(tmp_path):
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "a"}\n' * 20)
    with pytest.raises(ConfigError, match="Remove the lora settings"):
        invoke("train", tmp_path / "prompts.jsonl", "--output", tmp_path / "head", "--set", "lora.sql=folder")


@pytest.mark.parametrize("content", [b'[{"prompt": "a"}]', b"caf\xe9"])
def test_a_users_own_training_json_is_named_and_left(tmp_path, content):
    (tmp_path / "training.json").write_bytes(content)
    with pytest.raises(ConfigError, match="Choose another folder"):
        recipe_for("a/b", tmp_path).claim([], None)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [content]


def test_a_cut_answer_counts_as_at_least_so_long():
    predicted = torch.tensor([1.0, 9.0, 9.0])
    remaining = torch.tensor([99.0] * 3)
    assert (length_loss(predicted, remaining, torch.tensor([True, True, False])) > 0).tolist() == [True, False, True]


def test_the_online_predictor_learns_which_words_bring_long_answers():
    predictor = OnlinePredictor()
    random = Random(0)

    def request(word):
        prompt = [word, *random.sample(range(100, 900), 20)]
        return EngineRequest("", prompt, Sampling(0, 21), 999, output=[0] * (400 if word else 20))

    for _ in range(300):
        predictor.observe(request(random.randrange(2)), cut=False)
    assert predictor.predict(request(1)) > 2.5 * predictor.predict(request(0))


@pytest.mark.parametrize(
    ("placement", "ranks", "predictor"),
    [("colocated", 2, "length_head"), ("dedicated", 1, "probe")],
)
@pytest.mark.slow
def test_the_head_is_exact_and_as_good_across_a_prefill_and_decode_split(trained, placement, ranks, predictor):
    target, head, _ = trained
    chats = [json.loads(line)["messages"] for line in (head / "held_out.jsonl").read_text().splitlines()]
    params = SamplingParams(temperature=0, max_tokens=24, stop="e" * 9)
    settings = {
        "routing": {"predictor": head / f"{predictor}.safetensors"},
        "scheduler": {"max_running": 2},
        "speculation": {"policy": "constant"},
    }
    draft = {"model": head, "placement": placement}
    with Engine(
        {"model": target, "tensor_parallel": ranks}, draft, prefill_replicas=1, progress=False, **settings
    ) as engine:
        engine._connection.ask(Router.timelines)
        split = engine.chat(chats, params)
        prefill, decode = engine._connection.ask(Router.timelines).values()
        engine.remove_replica(0)
        joined = engine.chat(chats, params)
    assert [answer(each) for each in split] == [answer(each) for each in joined]
    assert ranks > 1 or [answer(each) for each in split] == [
        answer(each) for each in Rig(target).generate(chats, params)
    ]
    accepted = [sum(each.stats.accepted_tokens for each in outputs) for outputs in (split, joined)]
    assert accepted[0] > 0.85 * accepted[1] > 0
    prompt_rows = [
        sum(each.shapes[0].rows - each.shapes[0].logit_rows for each in steps if each.actor == "target")
        for steps in (prefill, decode)
    ]
    assert prompt_rows == [sum(each.stats.prompt_tokens - each.stats.cached_tokens - 1 for each in split), 0]


@pytest.mark.slow
def test_a_dspark_drafter_is_trained_and_the_engine_computes_what_its_network_does(trained, tmp_path):
    target, head, command = trained
    shutil.copytree(head / "states", (folder := tmp_path / "dspark") / "states")
    (folder / "training.json").write_text((head / "training.json").read_text().replace("joint", "dspark"))
    result = invoke(*command, "--output", folder, "--fit", "dspark", "--epochs", 6)
    assert result.exit_code == 0 and json.loads((folder / "report.json").read_text())["tokens_a_round"] > 1.1

    examples = read_shards(head / "states")
    spec = describe(target).spec
    example = max(examples, key=lambda each: each.length)
    network = DSparkNetwork(spec, frozen := Frozen.of(recipe_for(target, head), spec, examples), examples)
    for each in network.parameters():
        each.data += 0.03 * torch.randn_like(each)
    network.bfloat16().float().eval().save(tmp_path, default_aux_layers(spec.layers))
    drafts = watch(rig := Rig(target, str(tmp_path), BLOCK))
    assert (
        rig.one(example.tokens[: example.prompt_length], max_tokens=9).token_ids
        == example.tokens[example.prompt_length :][:9]
    )
    forced = dataclasses.replace(example, tokens=drafts[0].history + drafts[0].tokens)
    logits, odds = network(forced, torch.tensor([example.prompt_length]))
    torch.testing.assert_close(drafts[0].logits[:, frozen.target_ids], logits[0], atol=0.15, rtol=0)
    torch.testing.assert_close(drafts[0].scores, odds[0].sigmoid(), atol=0.02, rtol=0)
    assert set(drafts[0].logits.topk(len(frozen.target_ids)).indices.flatten().tolist()) == set(
        frozen.target_ids.tolist()
    )
