"""Makes the `ModelPlan` of the target and of the draft model, which say what each worker loads."""

import dataclasses

from rayspec.config.settings import Config
from rayspec.models.specs.plan import ModelPlan, Models
from rayspec.planning.activations import drafter_activations
from rayspec.planning.hybrid_sizing import plan_hybrid_cache
from rayspec.planning.kv_cache_dtype import with_kv_cache_dtype
from rayspec.planning.length_prediction import with_length_prediction
from rayspec.planning.reward import drafter_decides_tokens
from rayspec.protocol import MIN_DRAFT_WINDOW
from rayspec.speculation.proposers.draft_model import MAX_BRANCHES
from rayspec.speculation.proposers.tree import LEAVES

# A GPU's largest forward pass has room for a prompt chunk, and for this many rows of each running request.
_ROWS_PER_REQUEST = 8

# On a CPU, a draft model reads at most this many tokens of a request, unless `draft.window` says otherwise.
_CPU_DRAFT_WINDOW = 1024


def plan_target_model(config: Config, models: Models, device: str, num_threads: int) -> ModelPlan:
    """Return the target's plan. `num_threads` is the number of threads of each rank.

    Here and in `plan_draft_model`, the settings must name their activations.
    """
    plan = _base_plan(config, models, device, num_threads)

    # The target must know about a draft head, because the target saves hidden states for the head.
    draft_head = None
    if models.drafter and models.drafter.proposer.reads_target:
        draft_head = models.drafter

    plan = dataclasses.replace(
        plan,
        hybrid_cache=plan_hybrid_cache(config, plan),
        quantize=config.target.quantize,
        drafter=draft_head,
        adapters_in_graphs=device == "cuda" and bool(config.lora),
    )
    return with_length_prediction(plan, "target", models)


def plan_draft_model(
    config: Config, models: Models, device: str, num_threads: int, max_replicas_served: int = 1
) -> ModelPlan | None:
    """Return the draft model's plan, if there is a draft model. The drafter inherits most settings from the target."""
    drafter = models.drafter
    if drafter is None:
        return None
    spec = drafter.spec
    base = _base_plan(config, models, device, num_threads)

    # A drafter that shares the target's tokenizer proposes only the token ids that the target knows.
    vocab_size = spec.vocab_size
    if not drafter.vocabulary:
        vocab_size = min(models.vocab_size, vocab_size)

    sequences_per_replica = config.scheduler.max_running
    if config.speculation.tree is True:
        sequences_per_replica *= LEAVES
    max_sequences = sequences_per_replica * max_replicas_served + MAX_BRANCHES

    max_draft_rows = max_sequences
    if spec.block:
        max_draft_rows *= spec.block.rows

    activations = base.activations
    if not drafter_decides_tokens(config):
        activations = drafter_activations(spec, device, of_target=activations)

    int8 = _quantizes_drafter(config, device)

    # An int8 drafter on a CPU multiplies integers too. A drafter that decides tokens is in the fingerprint, though, so
    # quantising its weights must not change its KV cache as well.
    is_int8_cpu_drafter = int8 and device == "cpu" and not drafter_decides_tokens(config)
    multiplies_integers = activations == "int8" or is_int8_cpu_drafter
    spec = with_kv_cache_dtype(spec, "auto", multiplies_integers)

    plan = dataclasses.replace(
        base,
        spec=spec,
        vocab_size=vocab_size,
        max_positions=min(base.max_positions, spec.max_positions),
        ranks=1,
        max_rows=max(base.max_rows, max_draft_rows),
        max_sequences=max_sequences,
        int8=int8,
        activations=activations,
        drafter=drafter,
    )
    if not drafter.proposer.reads_target:
        plan = dataclasses.replace(plan, window=draft_window(config, device, spec.max_positions, base.max_positions))
    return with_length_prediction(plan, "draft", models)


def draft_window(config: Config, device: str, draft_context: int, target_context: int) -> int:
    """Resolve `draft.window` for a whole draft model. The result is 0 if the model is to read every token."""
    window = config.draft.window
    if window == "auto":
        window = _CPU_DRAFT_WINDOW if device == "cpu" else draft_context
    window = min(window, draft_context)

    if drafter_decides_tokens(config) or not MIN_DRAFT_WINDOW <= window < target_context:
        return 0
    return window


def _base_plan(config: Config, models: Models, device: str, num_threads: int) -> ModelPlan:
    """Return the plan that follows from the `target` settings alone."""
    target = config.target
    return ModelPlan(
        with_kv_cache_dtype(models.target, target.kv_cache_dtype, multiplies_integers=target.activations == "int8"),
        device=device,
        threads=num_threads,
        vocab_size=models.vocab_size,
        max_positions=target.max_model_len or models.target.max_positions,
        ranks=target.tensor_parallel,
        cublas=target.matmul == "cublas",
        kernels=target.kernels,
        max_rows=config.scheduler.chunk_on(device) + _ROWS_PER_REQUEST * config.scheduler.max_running,
        activations=target.activations,
    )


def _quantizes_drafter(config: Config, device: str) -> bool:
    if config.draft.quantize == "auto":
        return device == "cpu" and not drafter_decides_tokens(config)
    return config.draft.quantize == "int8"
