"""The stages of `rayspec train`. Each is skipped if an earlier run finished it."""

import contextlib
import json
from random import Random
from typing import Any

import torch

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
from rayspec.tools.training.provenance import connect_to_target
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
        training = [example for example in examples if not example.held_out]
        held_out = [example for example in examples if example.held_out]
        if not (training and held_out):
            raise ConfigError("Too few different prompts were answered to hold some out. Give more.")
        if recipe.last_file and not recipe.last_file.exists():
            train_on_devices(recipe, target, cluster, config.target.device)

        report: dict[str, Any] = {"version": 1, "trained_on": len(training), "held_out": len(held_out)}
        predictors = evaluation.baselines(training) | evaluation.of_online_probe(training, recipe.max_tokens)
        predictors |= _fit_alone(recipe, training, reads="target", name="probe")
        if head:
            predictors |= _fit_alone(recipe, training, reads="draft", name="length head")
        if recipe.last_file:
            report["tokens_a_round"], states = _try_head(recipe, held_out, settings, address)
        if recipe.fit == "joint":
            joint = LengthHead.load(str(recipe.output / FILES["draft"]), torch.device("cpu"))
            predictors |= evaluation.of_head(
                "joint head", joint, lambda example: states[example.index], recipe.max_tokens
            )

    report["lengths"] = evaluation.score(predictors, held_out, recipe.max_tokens)
    _report(recipe, report)
    lines = []
    for example in held_out:
        lines.append(json.dumps({"messages": prompts[example.index].messages, "category": example.source}) + "\n")
    (recipe.output / "held_out.jsonl").write_text("".join(lines))


def _fit_alone(recipe: Recipe, training: list[Example], reads: str, name: str) -> dict[str, evaluation.Pairs]:
    """Fit and save a length head on the `target` or the `draft` states, and return its predictors."""
    head = fit_length_head(training, lambda example: example.state(reads), recipe.seed)
    head.save(recipe.output / FILES[reads], reads, recipe.target)
    return evaluation.of_head(name, head, lambda example: example.state(reads), recipe.max_tokens)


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
        connection = connect_to_target(recipe, config, address, undo)  # The weights may have changed during training.
        params = SamplingParams(
            max_tokens=min(128, recipe.max_tokens), temperature=recipe.temperature, seed=recipe.seed
        )
        prompts = [example.tokens[: example.prompt_length] for example in held_out[:_DRAFTED_PROMPTS]]
        requests = [connection.encoder.make_request(prompt, params) for prompt in prompts]
        all_stats = [output.stats for output in connection.answers(requests) if output.stats]

        states = {}
        if recipe.fit == "joint":
            for example in held_out:
                states[example.index] = read_states(connection, example, (), draft=True)["draft"]

    num_decoded_tokens = sum(stats.generated_tokens - 1 for stats in all_stats)
    num_rounds = sum(stats.rounds for stats in all_stats)
    return num_decoded_tokens / max(1, num_rounds), states


def _report(recipe: Recipe, report: dict[str, Any]) -> None:
    (recipe.output / "report.json").write_text(json.dumps(report, indent=2) + "\n")
    forms = {"error": "{:.1f}", "rank": "{:.2f}", "predictor": "{}"}
    print_rows([(key, key, forms[key.split()[-1]]) for key in report["lengths"][0]], report["lengths"])
    print(f"Mean absolute error in tokens, and rank correlation, on {report['held_out']} held-out prompts.")
    if "tokens_a_round" in report:
        print(f"The drafter gives {report['tokens_a_round']:.2f} tokens a round on them, drafting {_DRAFT_LENGTH}.")
