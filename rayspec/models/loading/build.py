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
from rayspec.models.hub.preflight import files_of, text_name
from rayspec.models.lora.adapters import Adapters
from rayspec.models.specs.manifest import TensorManifest
from rayspec.models.specs.model_spec import ModelSpec
from rayspec.models.specs.plan import ModelPlan
from rayspec.models.weights.checkpoint import Checkpoint, Tensors
from rayspec.models.weights.loader import WeightLoader, embedding_names


def kernels_for(plan: ModelPlan) -> tuple[Kernels, list[str]]:
    """Choose the kernels for a plan, and return them with warnings for the user."""
    if plan.device == "cpu":
        return cpu_kernels(plan.threads, plan.activations, plan.kernels)
    return gpu_kernels(plan.kernels, plan.cublas, plan.max_rows)


def arithmetic_of(plan: ModelPlan, kernels: str) -> str:
    """Describe all that decides the last bits of a model's logits besides its weights. `kernels` is their name.

    The native kernels give the same bits on any CPU and with any libraries. Nothing else is known to.
    """
    parts = [f"{kernels} kernels", f"{plan.ranks} rank(s)", f"{plan.activations} activations"]
    parts += ["int8 weights"] * plan.int8 + ["cuBLAS"] * plan.cublas + ["one tile"] * (plan.kernels == "one_tile")
    if plan.spec.fallback_shape.expert_parameters:
        parts.append("invariant experts")
    if plan.spec.fallback_shape.has_odd_widths:
        parts.append("padded activations")
    libraries = ["transformers"] * plan.spec.fallback + ["triton"] * kernels.startswith("triton")
    if libraries or kernels != "native":
        device = torch.cuda.get_device_name() if plan.device == "cuda" else torch.backends.cpu.get_cpu_capability()
        parts += [device, *(f"{name} {version(name)}" for name in ("torch", *libraries))]
    return ", ".join(parts)


def load_decoder(plan: ModelPlan, kernels: Kernels, blocks: int, ranks: Ranks | None = None) -> PagedModel:
    spec, files = plan.spec, files_of(plan.spec)
    if spec.fallback:
        from rayspec.models.fallback.decoder import FallbackDecoder  # transformers takes seconds to import

        return FallbackDecoder(spec, files[0].parent, kernels, plan.vocab_size, plan.int8, blocks, plan.max_positions)
    return decoder_from(Checkpoint(spec.source, files, spec.multimodal), plan, kernels, blocks, ranks)


def decoder_from(
    tensors: Tensors, plan: ModelPlan, kernels: Kernels, blocks: int, ranks: Ranks | None = None
) -> Decoder:
    ranks = ranks or Ranks()
    loader = WeightLoader(tensors, plan.spec, plan.shards[ranks.rank], kernels, plan.int8)
    weights = family_class(plan.spec.family)(loader).load()
    if kernels.device.type == "cuda":
        torch.cuda.empty_cache()  # what unpacking left behind
    decoder = Decoder(plan.spec, weights, kernels, plan.vocab_size, ranks, 1, plan.max_positions)
    decoder.adapters = Adapters(loader.matrices, getattr(torch, plan.spec.dtype), plan.adapters_in_graphs)
    decoder.resize(blocks, plan.hybrid_blocks_for(blocks))
    return decoder


def manifest_of(spec: ModelSpec, adapters: Adapters | None = None) -> TensorManifest:
    checkpoint = Checkpoint.of(spec)
    tensors = {text_name(key): (tuple(e.shape), str(e.dtype).removeprefix("torch.")) for key, e in checkpoint.items()}
    tied = not (spec.fallback or spec.target) and len(set(embedding_names(checkpoint, spec))) == 1
    return TensorManifest(tensors, tied, adapters.shapes if adapters else {})


def load_length_head(plan: ModelPlan, kernels: Kernels) -> LengthHead | None:
    return LengthHead.load(plan.length_head, kernels.device) if plan.length_head else None
