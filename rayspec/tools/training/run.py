"""The stages of `rayspec train`. Each is skipped if an earlier run finished it."""

import contextlib
import json
from random import Random
from typing import Any

import torch

from rayspec.actors.client.connection import Connection
from rayspec.cluster.session import Cluster
from rayspec.config.sampling_params import SamplingParams
from rayspec.config.settings import build_config
from rayspec.errors import ConfigError, ModelError
from rayspec.models.heads.length import LengthHead
from rayspec.models.loading.description import describe
from rayspec.models.loading.eagle_config import default_aux_layers, describe_head
from rayspec.models.specs.length_file import FILES
from rayspec.tools.figures import print_rows
from rayspec.tools.training import evaluation
from rayspec.tools.training.collection import collect, read_states
from rayspec.tools.training.devices import train_on_devices
from rayspec.tools.training.examples import Example, read_shards
from rayspec.tools.training.lengths import fit_length_head
from rayspec.tools.training.provenance import require_fingerprint
from rayspec.tools.training.recipe import Recipe
from rayspec.tools.workload import Labelled

_LEAST_PROMPTS = 20
_DRAFTED_PROMPTS = 100
_DRAFT_LENGTH = 4


def train(recipe: Recipe, prompts: list[Labelled], settings: dict[str, Any], address: str | None) -> None:
    if len(prompts) < _LEAST_PROMPTS:
        raise ConfigError(
            f"Training needs at least {_LEAST_PROMPTS} prompts, and has {len(prompts)}. Thousands do better."
        )
    config = build_config(settings, {"draft": {"placement": "colocated"}})
    if config.lora:
        raise ConfigError(
            "Heads are trained on the base model's answers. Remove the lora settings, or merge the adapter into it."
        )
    target = describe(config.target_model, revision=config.target.revision).spec
    head = config.draft_model if recipe.fit == "length" else None
    if head and not (config.has_draft_model and describe_head(head, target, config.draft.revision)):
        raise ConfigError("--fit length reads an EAGLE-3 head's state. Name the head with --draft, or use --fit probe.")
    if target.fallback and recipe.last_file:
        raise ModelError(f"{target.source} runs through transformers, which gives a head no features. Use --fit probe.")
    prompts = Random(recipe.seed).sample(prompts, len(prompts))
    recipe.claim(prompts, head)
    with contextlib.ExitStack() as undo:
        cluster = Cluster.acquire(address)
        undo.callback(cluster.release)
        aux_layers = default_aux_layers(target.layers) if recipe.last_file else ()
        collect(recipe, prompts, config, address, aux_layers, target.hidden_size)
        examples = read_shards(recipe.states)
        training, held_out = ([each for each in examples if each.held_out == side] for side in (False, True))
        if not (training and held_out):
            raise ConfigError("Too few different prompts were answered to hold some out. Give more.")
        if recipe.last_file and not recipe.last_file.exists():
            train_on_devices(recipe, target, cluster, config.target.device)
        report: dict[str, Any] = {"version": 1, "trained_on": len(training), "held_out": len(held_out)}
        predictors = evaluation.baselines(training) | evaluation.of_online_probe(training, recipe.max_tokens)
        for reads, name in [("target", "probe"), ("draft", "length head")] if head else [("target", "probe")]:
            predictors |= _fit_alone(recipe, training, reads, name)
        if recipe.last_file:
            report["tokens_a_round"], states = _try_head(recipe, held_out, settings, address)
        if recipe.fit == "joint":
            joint = LengthHead.load(str(recipe.output / FILES["draft"]), torch.device("cpu"))
            predictors |= evaluation.of_head("joint head", joint, lambda each: states[each.index], recipe.max_tokens)
    _report(recipe, report | {"lengths": evaluation.score(predictors, held_out, recipe.max_tokens)})
    lines = (
        json.dumps({"messages": prompts[each.index].messages, "category": each.source}) + "\n" for each in held_out
    )
    (recipe.output / "held_out.jsonl").write_text("".join(lines))


def _fit_alone(recipe: Recipe, training: list[Example], reads: str, name: str) -> dict[str, evaluation.Pairs]:
    """Fit and save a length head on the `target` or the `draft` states, and return its predictors."""
    head = fit_length_head(training, lambda each: each.state(reads), recipe.seed)
    head.save(recipe.output / FILES[reads], reads, recipe.target)
    return evaluation.of_head(name, head, lambda each: each.state(reads), recipe.max_tokens)


def _try_head(
    recipe: Recipe, held_out: list[Example], settings: dict[str, Any], address: str | None
) -> tuple[float, dict[int, Any]]:
    """Draft with the new head in a real engine. Returns its tokens a round, and the states for its length head."""
    speculation = {"policy": "constant", "length": _DRAFT_LENGTH, "overlap": "none", "lookup": False}
    config = build_config(
        settings,
        {"draft": {"model": recipe.output, "revision": None, "placement": "colocated"}, "speculation": speculation},
    )
    with contextlib.ExitStack() as undo:
        connection = Connection.to_new_engine(config, address, undo)
        require_fingerprint(recipe, connection.handle.fingerprint)  # The weights may have changed during training.
        params = SamplingParams(
            max_tokens=min(128, recipe.max_tokens), temperature=recipe.temperature, seed=recipe.seed
        )
        requests = [
            connection.encoder.make_request(e.tokens[: e.prompt_length], params) for e in held_out[:_DRAFTED_PROMPTS]
        ]
        stats = [each.stats for each in connection.answers(requests) if each.stats]
        states = {
            each.index: read_states(connection, each, (), draft=True)["draft"]
            for each in held_out
            if recipe.fit == "joint"
        }
    return sum(each.generated_tokens - 1 for each in stats) / max(1, sum(each.rounds for each in stats)), states


def _report(recipe: Recipe, report: dict[str, Any]) -> None:
    (recipe.output / "report.json").write_text(json.dumps(report, indent=2) + "\n")
    forms = {"error": "{:.1f}", "rank": "{:.2f}", "predictor": "{}"}
    print_rows([(key, key, forms[key.split()[-1]]) for key in report["lengths"][0]], report["lengths"])
    print(f"Mean absolute error in tokens, and rank correlation, on {report['held_out']} held-out prompts.")
    if "tokens_a_round" in report:
        print(f"The drafter gives {report['tokens_a_round']:.2f} tokens a round on them, drafting {_DRAFT_LENGTH}.")
