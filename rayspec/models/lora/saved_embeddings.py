"""PEFT can save a model's embedding and output head with an adapter, and then uses those in place of the model's.

Such an adapter can run only if the saved tensors equal the model's own. So the file that the engine keeps of the
adapter holds their digests, which a worker compares with the model's checkpoint.

The router imports this module and needs no torch, so each function imports what needs torch for itself.
"""

import hashlib
from dataclasses import dataclass
from typing import TYPE_CHECKING

from safetensors import safe_open

from rayspec.errors import ModelError
from rayspec.models.specs.model_spec import ModelSpec
from rayspec.models.specs.tensor_names import EMBEDDING_WEIGHT, LM_HEAD_WEIGHT

if TYPE_CHECKING:
    from torch import Tensor

EMBEDDINGS = (EMBEDDING_WEIGHT, LM_HEAD_WEIGHT)

_DIGEST_SEPARATOR = ":sha256:"  # A digest's key is the tensor's name, this separator, and the tensor's dtype.
_HASHED_ROWS = 4096  # A tensor is converted and hashed this many rows at a time.


@dataclass(slots=True, frozen=True)
class _SavedEmbedding:
    name: str
    dtype: str
    digest: bytes


def digest_entry(name: str, tensor: "Tensor") -> dict[str, "Tensor"]:
    """Return what an adapter's file holds in place of a saved embedding."""
    import torch

    from rayspec.models.weights.checkpoint import dtype_name

    dtype = dtype_name(tensor.dtype)
    digest = torch.tensor(list(_tensor_digest(tensor, dtype)), dtype=torch.uint8)
    return {f"{name}{_DIGEST_SEPARATOR}{dtype}": digest}


def has_saved_embeddings(adapter: str) -> bool:
    return bool(_read_saved_embeddings(adapter))


def require_models_own(adapter: str, spec: ModelSpec) -> None:
    """Refuse an adapter's file whose saved embeddings differ from the model's, in the dtype that they were saved in."""
    from rayspec.models.weights.checkpoint import Checkpoint
    from rayspec.models.weights.loader import embedding_names

    checkpoint = Checkpoint.of(spec)
    names = embedding_names(checkpoint, spec)
    names_in_checkpoint = {EMBEDDING_WEIGHT: f"{names.embedding}.weight", LM_HEAD_WEIGHT: f"{names.lm_head}.weight"}

    for saved in _read_saved_embeddings(adapter):
        name = names_in_checkpoint[saved.name]
        model_digest = None
        if name in checkpoint:
            model_digest = _tensor_digest(checkpoint.read(name, checkpoint.shape(name)), saved.dtype)

        if model_digest != saved.digest:
            raise ModelError(
                f"The adapter was saved with a {saved.name} that differs from that of {spec.source}, as after training "
                "it or adding tokens. Merge it into its base model with PEFT's merge_and_unload, and serve that."
            )


def _read_saved_embeddings(adapter: str) -> list[_SavedEmbedding]:
    saved = []
    with safe_open(adapter, framework="numpy") as file:
        for key in file.keys():  # noqa: SIM118 (The file is not a mapping.)
            name, separator, dtype = key.partition(_DIGEST_SEPARATOR)
            if separator:
                saved.append(_SavedEmbedding(name, dtype, digest=file.get_tensor(key).tobytes()))
    return saved


def _tensor_digest(tensor: "Tensor", dtype: str) -> bytes:
    """Return the SHA-256 of a tensor's shape, and of its values in this dtype."""
    import torch

    digest = hashlib.sha256(str(list(tensor.shape)).encode())
    for rows in tensor.split(_HASHED_ROWS):
        converted = rows.to(getattr(torch, dtype)).contiguous()
        digest.update(converted.view(torch.uint8).numpy().data)
    return digest.digest()
