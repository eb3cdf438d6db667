"""What the user is told while an engine starts."""

import contextlib
import logging
import sys
from collections.abc import Iterator

from huggingface_hub.utils.tqdm import disable_progress_bars
from rich.console import Console

from rayspec.actors.client.engine_plan import EnginePlan
from rayspec.actors.replica.messages import Loaded
from rayspec.models.specs.plan import ModelPlan

logger = logging.getLogger("rayspec")


@contextlib.contextmanager
def showing_progress(activity: str, shown: bool) -> Iterator[None]:
    """Show a spinner while the block runs. If standard error is no terminal, print one line instead.

    If `shown` is false, nothing is shown, and any download in the block hides its progress bar too. That matters
    for a GGUF model, which is downloaded as soon as its config is read.
    """
    console = Console(stderr=True, markup=False, highlight=False)
    if not shown:
        with disable_progress_bars():
            yield
    elif console.is_terminal:
        with console.status(activity):
            yield
    else:
        console.print(f"{activity}...", soft_wrap=True)
        yield


def report_ready(plan: EnginePlan, loaded: Loaded, progress: bool) -> None:
    """Give the warnings of the loading, and say what is running."""
    for warning in loaded.warnings:
        logger.warning(warning)

    config = plan.config
    topology = plan.topology
    target = _model_label(config.target_model, topology.target)
    drafter = "no drafter"
    if config.draft_model != "none":
        drafter = f"drafter {_model_label(config.draft_model, topology.draft)}"
    text = (
        f"Ready: {target} with {drafter}, on {topology.target.device} because {plan.device_reason} "
        f"({loaded.kernels} kernels, a cache of {loaded.kv_cache_tokens} tokens)"
    )

    suggestion = plan.pair.suggestion
    if suggestion:
        finding = "has a known drafter"
        if suggestion == "mtp":
            finding = "has a draft head of its own"
        text += f"\nThis model {finding}. To use it, add --draft {suggestion}, or set draft.model."

    if progress:
        print(text, file=sys.stderr)
    else:
        logger.info(text)


def _model_label(model: str, plan: ModelPlan | None) -> str:
    if plan and plan.spec.fallback:
        return f"{model} (run through transformers)"
    return model
