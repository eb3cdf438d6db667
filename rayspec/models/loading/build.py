"""Builds kernels and models from a plan."""

from importlib.metadata import version

import torch

from rayspec.kernels.interface import Kernels
from rayspec.kernels.selection import cpu_kernels, gpu_kernels
from rayspec.models.decoder import Decoder
from rayspec.models.distributed.collectives import Ranks
from rayspec.models.families import family_class
from rayspec.models.forward.paged_model import PagedModel
from rayspec.models.heads.length import LengthHead
from rayspec.models.hub.preflight import text_name
from rayspec.models.hub.sources import source_of
from rayspec.models.lora.adapters import Adapters
from rayspec.models.specs.manifest import TensorManifest, TensorMetadata
from rayspec.models.specs.model_spec import ModelSpec
from rayspec.models.specs.plan import ModelPlan
from rayspec.models.weights.checkpoint import Checkpoint, Tensors, dtype_name
from rayspec.models.weights.loader import WeightLoader, embedding_names


def kernels_for(plan: ModelPlan) -> tuple[Kernels, list[str]]:
    """Choose the kernels for a plan, and return them with warnings for the user."""
    if plan.device == "cpu":
        return cpu_kernels(plan.threads, plan.activations, plan.kernels)
    return gpu_kernels(plan.kernels, plan.cublas, plan.max_rows)


def arithmetic_of(plan: ModelPlan, kernels: str) -> str:
    """Describe all that decides the last bits of a model's logits, besides its weights.

    `kernels` is the back end's name. The result goes into the fingerprint, so its wording must not change.
    """
    parts = [f"{kernels} kernels", f"{plan.ranks} rank(s)", f"{plan.activations} activations"]
    if plan.int8:
        parts.append("int8 weights")
    if plan.quantize != "none":
        parts.append(f"weights rounded to {plan.quantize} in groups")
    if plan.spec.quantized_kv:
        parts.append(f"{plan.spec.quantized_kv} KV cache")
    if plan.cublas:
        parts.append("cuBLAS")
    if plan.kernels == "one_tile":
        parts.append("one tile")
    if plan.spec.fallback_shape.expert_parameters:
        parts.append("invariant experts")
    if plan.spec.fallback_shape.has_odd_widths:
        parts.append("padded activations")

    # A native family on the native kernels gives the same bits on any CPU and with any libraries. Nothing else is
    # known to do so. A CPU without fused multiply-adds is no exception, because its kernels are not named "native".
    if kernels != "native" or plan.spec.fallback:
        parts += _device_and_libraries(plan, kernels)
    return ", ".join(parts)


def _device_and_libraries(plan: ModelPlan, kernels: str) -> list[str]:
    device = torch.backends.cpu.get_cpu_capability()
    if plan.device == "cuda":
        device = torch.cuda.get_device_name()

    libraries = ["torch"]
    if plan.spec.fallback:
        libraries.append("transformers")
    if kernels.startswith("triton"):
        libraries.append("triton")
    return [device] + [f"{library} {version(library)}" for library in libraries]


def load_decoder(plan: ModelPlan, kernels: Kernels, blocks: int, ranks: Ranks | None = None) -> PagedModel:
    """Load this rank's part of a model, with a cache of so many full-attention blocks."""
    if not plan.spec.fallback:
        return decoder_from(Checkpoint.of(plan.spec), plan, kernels, blocks, ranks)

    from rayspec.models.fallback.decoder import FallbackDecoder  # transformers takes seconds to import.

    return FallbackDecoder(plan, source_of(plan.spec).transformers_folder(), kernels, blocks)


def decoder_from(
    tensors: Tensors, plan: ModelPlan, kernels: Kernels, blocks: int, ranks: Ranks | None = None
) -> Decoder:
    """Build this rank's part of a model of a native family, from these tensors."""
    spec = plan.spec
    ranks = ranks or Ranks()
    loader = WeightLoader(tensors, spec, plan.shards[ranks.rank], kernels, plan.int8, plan.quantize)
    weights = family_class(spec.family)(loader).load()
    if kernels.device.type == "cuda":
        torch.cuda.empty_cache()  # This returns the memory that unpacking the weights used.

    decoder = Decoder(spec, weights, kernels, plan.vocab_size, ranks, blocks=1, max_positions=plan.max_positions)
    decoder.adapters = Adapters(loader.matrices, getattr(torch, spec.dtype), in_every_pass=plan.adapters_in_graphs)
    decoder.resize(blocks, plan.hybrid_blocks_for(blocks))
    return decoder


def manifest_of(spec: ModelSpec, adapters: Adapters | None = None) -> TensorManifest:
    """List a model's tensors, and the matrices that its adapters can change."""
    checkpoint = Checkpoint.of(spec)
    tensors = {}
    for key, tensor in checkpoint.items():
        tensors[text_name(key)] = TensorMetadata(tuple(tensor.shape), dtype_name(tensor.dtype))

    # A fallback model and a draft head have other names for their embeddings.
    is_tied = False
    if not spec.fallback and spec.target is None:
        is_tied = embedding_names(checkpoint, spec).is_tied

    matrices = {}
    if adapters is not None:
        matrices = adapters.shapes
    return TensorManifest(tensors, is_tied, matrices)


def load_length_head(plan: ModelPlan, kernels: Kernels) -> LengthHead | None:
    if not plan.length_head:
        return None
    return LengthHead.load(plan.length_head, kernels.device)
