"""Turns the errors of the Hugging Face Hub's client into advice."""

import contextlib
import errno
import os
from collections.abc import Iterator

from huggingface_hub import constants, errors

from rayspec.errors import ModelError

ADAPTER_ADVICE = "Give its base model as the target, and the adapter as --set lora.NAME=ADAPTER"


@contextlib.contextmanager
def explaining_hub_errors(model: str) -> Iterator[None]:
    """Raise any error of the block as a ModelError that says what to do."""
    try:
        yield
    except ModelError:
        raise
    except Exception as error:
        raise _model_error(model, error) from error


def no_config_error(model: str) -> ModelError:
    return ModelError(
        f"{model} has no config.json. If it has GGUF files, add the tag of one, as in {model}:Q4_K_M. "
        f"Is it a PEFT adapter? {ADAPTER_ADVICE}."
    )


def _model_error(model: str, error: Exception) -> ModelError:
    if isinstance(error, errors.GatedRepoError):
        page = f"https://huggingface.co/{model}"
        return ModelError(f"{model} is gated. Accept its terms at {page}, then run `hf auth login` or set HF_TOKEN.")

    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return ModelError(f"{model} is no folder and no model on the hub. Check the name; if private, set HF_TOKEN.")

    if isinstance(error, errors.RevisionNotFoundError):
        return ModelError(f"{model} has no such revision. Give a branch, a tag or a whole commit id from its hub page.")

    if isinstance(error, errors.RemoteEntryNotFoundError):
        return no_config_error(model)

    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return ModelError(
            f"Cannot store {model} in {constants.HF_HUB_CACHE} ({error.strerror}). "
            "Make room there, or set HF_HOME to a folder on another disk."
        )

    # The TimeoutError of `call_hub` has no text.
    cause_lines = str(error.__cause__ or error).strip().splitlines() or ["no answer in time"]
    advice = "Check the name, HF_TOKEN and the network"
    if os.environ.get("HF_HUB_OFFLINE"):
        advice += ", unset HF_HUB_OFFLINE"
    return ModelError(f"Could not get {model} from the hub ({cause_lines[0][:160]}). {advice}, or give a local folder.")
