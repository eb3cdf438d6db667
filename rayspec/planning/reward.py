"""Everything that reward-guided decoding changes in a replica's plan. No other planner reads `config.reward`."""

from rayspec.config.settings import Config
from rayspec.models.specs.plan import ModelPlan, Models


def drafter_decides_tokens(config: Config) -> bool:
    """Return whether the drafter's tokens can enter the answer, although the target would have chosen others.

    Such a drafter is part of the result and not only of the speed. So `auto` neither quantises it nor puts it in
    a pool, and its KV cache is as large as the target's.
    """
    return config.reward.on


def rolls_back_whole_steps(config: Config) -> bool:
    """Return whether a reasoning step, which can have any length, is judged whole and may be taken back."""
    return config.reward.on


def target_judges_steps(config: Config) -> bool:
    """Return whether the target is its own reward model, and so reads reasoning steps that it may take back."""
    return config.reward.model == "target"


def has_reward_model(config: Config) -> bool:
    """Return whether the settings name a reward model besides the target."""
    return config.reward.model not in (None, "target")


def reward_gpus_per_replica(config: Config) -> int:
    """Return how many GPUs to set aside in each replica, before the spare GPUs go to drafters."""
    return 1 if config.reward.has_actor else 0


def count_reward_models(config: Config, models: Models) -> int:
    """Count the reward models of all replicas. Each needs a GPU. On the CPU, each shares its replica's cores."""
    if models.reward is None:
        return 0
    return config.replicas + config.prefill_replicas


def plan_reward_model(config: Config, models: Models, device: str, num_threads: int) -> ModelPlan | None:
    """Return the plan of the process reward model, if there is such a model."""
    spec = models.reward
    if spec is None:
        return None
    return ModelPlan(
        spec,
        device=device,
        threads=num_threads,
        vocab_size=spec.vocab_size,
        max_positions=spec.max_positions,
        kernels=config.target.kernels,
    )


def reward_fingerprint_parts(config: Config) -> list[object]:
    """Return the reward's settings and the name of its function, which go into the fingerprint in this order."""
    settings = None
    if config.reward.on:
        settings = config.reward.model_dump(exclude={"model", "function"})

    function = config.reward.function
    if callable(function):
        name = getattr(function, "__qualname__", type(function).__qualname__)
        function = f"{function.__module__}:{name}"
    return [settings, function]


def reward_warnings(config: Config) -> list[str]:
    """Return what the user must be told when the engine starts."""
    if config.reward.on:
        return ["Reward-guided decoding is lossy: the answers are not the target's own."]
    return []
