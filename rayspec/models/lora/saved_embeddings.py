"""PEFT can save a model's embedding and output head with an adapter, and then uses those in place of the model's.

Such an adapter can run only if they are the model's own. So the file that the engine keeps of it holds their digests,
which a worker compares with the model's checkpoint.
"""

import hashlib
from typing import TYPE_CHECKING

from safetensors import safe_open

from rayspec.errors import ModelError
from rayspec.models.specs.model_spec import ModelSpec

if TYPE_CHECKING:
    from torch import Tensor

EMBEDDINGS = ("model.embed_tokens.weight", "lm_head.weight")
_MARK = ":sha256:"  # It stands between a tensor's name and its dtype, in the name of its digest.
_HASHED_ROWS = 4096


def digest_entry(name: str, tensor: "Tensor") -> dict[str, "Tensor"]:
    """What an adapter's file holds in place of a saved embedding."""
    import torch  # The router imports this module, and needs no torch.

    dtype = str(tensor.dtype).removeprefix("torch.")
    return {f"{name}{_MARK}{dtype}": torch.tensor(list(_digest(tensor, dtype)), dtype=torch.uint8)}


def has_saved_embeddings(adapter: str) -> bool:
    return bool(_saved_digests(adapter))


def require_models_own(adapter: str, spec: ModelSpec) -> None:
    """Refuse an adapter's file whose saved embeddings differ from the model's, in the dtype that they were saved in."""
    from rayspec.models.weights.checkpoint import Checkpoint
    from rayspec.models.weights.loader import embedding_names

    checkpoint = Checkpoint.of(spec)
    stored_as = dict(zip(EMBEDDINGS, embedding_names(checkpoint, spec), strict=True))
    for (name, dtype), digest in _saved_digests(adapter).items():
        stored = f"{stored_as[name]}.weight"
        if stored not in checkpoint or _digest(checkpoint.read(stored, checkpoint.shape(stored)), dtype) != digest:
            raise ModelError(
                f"The adapter was saved with a {name} that differs from that of {spec.source}, as after training it "
                "or adding tokens. Merge it into its base model with PEFT's merge_and_unload, and serve that."
            )


def _saved_digests(adapter: str) -> dict[tuple[str, str], bytes]:
    """The digests in an adapter's file, by the name and the dtype of their tensors."""
    digests = {}
    with safe_open(adapter, framework="numpy") as file:
        for key in file.keys():  # noqa: SIM118
            name, mark, dtype = key.partition(_MARK)
            if mark:
                digests[name, dtype] = file.get_tensor(key).tobytes()
    return digests


def _digest(tensor: "Tensor", dtype: str) -> bytes:
    import torch

    digest = hashlib.sha256(str(list(tensor.shape)).encode())
    for rows in tensor.split(_HASHED_ROWS):
        digest.update(rows.to(getattr(torch, dtype)).contiguous().view(torch.uint8).numpy().data)
    return digest.digest()
