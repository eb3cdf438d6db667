"""Runs other architectures through transformers' own model, with our paged attention and our matmul put into it.

The requests of a batch are packed into one sequence, with explicit positions. Everything between the matmuls runs in
float32.
"""

import dataclasses
import functools
import weakref
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModelForCausalLM, PreTrainedModel
from transformers.utils import logging

from rayspec.errors import ModelError
from rayspec.kernels.interface import AttentionMetadata, AttentionParameters, Kernels
from rayspec.models.fallback.layers import Rounding, replace_modules
from rayspec.models.forward.paged_model import PagedModel, Pass
from rayspec.models.specs.model_spec import Attention, ModelSpec, Rope
from rayspec.models.specs.plan import ModelPlan
from rayspec.models.specs.sharding import Shard
from rayspec.models.specs.tensor_names import is_ignored_tensor
from rayspec.protocol import BLOCK_SIZE, ForwardBatch, Segment

# A model that passes one of these options to its attention function needs a feature that the fallback lacks.
_UNSUPPORTED_OPTIONS = {"softcap": "a soft cap on attention scores", "s_aux": "attention sinks"}

# These are the sizes of the checks that run as a model loads.
_CHECK_BLOCKS = 2
_COMPARED_PROMPT_LENGTH = 12
_FIRST_CHUNK_LENGTH = 5
_INVARIANCE_ROWS = (1, 2, 5)
_LOGPROB_TOLERANCE = 0.05  # Log-probabilities may differ by this much, since the KV cache may be float16.
_DISTURBANCE = 2**-11
_NOISE_MARGIN = 3  # With rounded activations, they may also differ by this multiple of the rounding's own noise.


class FallbackDecoder(PagedModel):
    """A transformers model, which is checked as it loads, since its config does not show all that it computes."""

    recordable = False

    def __init__(self, plan: ModelPlan, folder: Path, kernels: Kernels, blocks: int) -> None:
        shard = Shard(rank=0, ranks=1, vocabulary=range(plan.vocab_size))
        # The comparison with transformers comes first, and has a cache of floats, which adds no errors of its own.
        with_float_cache = dataclasses.replace(plan.spec, quantized_kv=None)
        super().__init__(with_float_cache, kernels, shard, _CHECK_BLOCKS, plan.max_positions)
        self._vocab_size = plan.vocab_size

        self._model = _load_model(plan.spec, folder)
        replace_modules(self._model, kernels, Rounding(plan.int8, plan.quantize, self._model.get_output_embeddings()))
        self._model.to(kernels.device, torch.float32)
        self._lm_head = self._model.get_output_embeddings()

        # transformers calls `_attend` for each layer in turn, and these say where the pass has got to.
        self._next_layer_index = 0
        self._attn_metadata: AttentionMetadata | None = None

        self._install_attention(prompt_length=min(_COMPARED_PROMPT_LENGTH, plan.max_positions))

        self.spec = plan.spec
        self.resize(max(blocks, _CHECK_BLOCKS))
        if kernels.invariant and not kernels.graph_rows:  # With graphs, `WarmUp` tests each of their sizes.
            self._require_batch_invariance(prompt_length=min(_CHECK_BLOCKS * BLOCK_SIZE, plan.max_positions))

    def logits(self, hidden: Tensor) -> Tensor:
        config = self._model.config
        multiplier = getattr(config, "logit_scale", None) or 1
        divisor = getattr(config, "logits_scaling", None) or 1
        logits = self._lm_head(hidden)[:, : self._vocab_size] * multiplier / divisor

        soft_cap = getattr(config, "final_logit_softcapping", None)
        if not soft_cap:
            return logits
        return (logits / soft_cap).double().tanh().float() * soft_cap

    @torch.no_grad()
    def _compute(self, prepared: Pass) -> None:
        self._next_layer_index = 0
        self._attn_metadata = prepared.attn_metadata

        # A padding row has the position -1, and any token id.
        position_ids = prepared.attn_metadata.positions.long().clamp_min(0)
        input_ids = prepared.tokens.long().clamp(0, self.spec.vocab_size - 1)

        # The output head's input is the final hidden states, so the head stores them and computes no logits.
        self._lm_head.captured_input = prepared.hidden_states
        try:
            self._model(input_ids[None], position_ids=position_ids[None], use_cache=False)
        finally:
            self._lm_head.captured_input = None

    def _attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: object, **options: Any
    ) -> tuple[Tensor, None]:
        """Run paged attention as an attention function of transformers, which returns no attention weights.

        The inputs are [1, heads, rows, head_size], and already encode their positions. The result is
        [1, rows, heads, head_size].
        """
        layer_index = self._next_layer_index
        attention = self.spec.stack[layer_index].mixer
        assert isinstance(attention, Attention) and self._attn_metadata is not None
        _require_supported_attention(attention, key, value, options)
        self._next_layer_index += 1

        # The kernel divides the scores by sqrt(head_size), so the queries take the rest of the model's own scaling.
        _, num_heads, num_rows, head_size = query.shape
        scaling = options.get("scaling") or head_size**-0.5
        query = query * (scaling * head_size**0.5)
        qkv = torch.cat([query, key, value], dim=1)[0].transpose(0, 1).flatten(1).contiguous()

        parameters = AttentionParameters()
        window = options.get("sliding_window") or attention.window
        if window:
            parameters = AttentionParameters(window=window)

        kv_cache = self.caches.kv[layer_index]
        no_rotation = self.cos_sin_caches[Rope()]
        output = qkv.new_empty(num_rows, num_heads * head_size)
        self.kernels.rope_and_store(qkv, no_rotation, kv_cache, self._attn_metadata)
        self.kernels.attention(qkv, kv_cache, self._attn_metadata, parameters, output)
        return output.view(1, num_rows, num_heads, -1), None

    @torch.no_grad()
    def _install_attention(self, prompt_length: int) -> None:
        """Give the model our attention, and refuse the model unless its results stay as with transformers' own.

        Two prompts, packed together and run in two chunks, are compared with each prompt run alone.
        """
        prompts = self._random_token_ids(2, prompt_length)
        try:
            expected_logits = self._stock_logits(prompts)
            tolerance = max(_LOGPROB_TOLERANCE, _NOISE_MARGIN * self._rounding_noise(prompts, expected_logits))

            # transformers keeps what is registered for good, so a bound method would keep this model from being freed.
            name = f"rayspec_{id(self)}"
            AttentionInterface.register(name, functools.partial(FallbackDecoder._attend, weakref.proxy(self)))
            self._model.set_attn_implementation(name)

            self._run_chunk(prompts, 0, _FIRST_CHUNK_LENGTH)
            logits = self.logits(self._run_chunk(prompts, _FIRST_CHUNK_LENGTH, prompt_length))

            is_close = _logprob_difference(logits, expected_logits) < tolerance
            attended_in_every_layer = self._next_layer_index == self.spec.layers
            if not (is_close and attended_in_every_layer):
                raise ValueError("its results differ from those with transformers' own attention")
        except Exception as error:  # A model's own code can raise anything.
            raise ModelError(
                f"{self.spec.source} cannot run on rayspec's attention: {error}. Use another model."
            ) from error

    def _stock_logits(self, prompts: Tensor) -> Tensor:
        """Return the logits after the prompts' first chunks, with transformers' own attention."""
        logits = self._model(prompts.to(self.kernels.device), use_cache=False).logits
        return logits[:, _FIRST_CHUNK_LENGTH:, : self._vocab_size].flatten(0, 1)

    def _rounding_noise(self, prompts: Tensor, expected_logits: Tensor) -> float:
        """Measure how far the logprobs move when the embeddings change by as little as a float16 KV cache would.

        Rounded activations turn any such change into errors as large as those of the rounding itself.
        """
        if self.kernels.activations == "float32":
            return 0.0

        def disturb(module: nn.Module, inputs: object, embeddings: Tensor) -> Tensor:
            noise = torch.randn(embeddings.shape, generator=torch.Generator().manual_seed(0))
            return embeddings * (1 + _DISTURBANCE * noise.to(embeddings.device))

        with self._model.get_input_embeddings().register_forward_hook(disturb):
            return _logprob_difference(self._stock_logits(prompts), expected_logits)

    def _run_chunk(self, prompts: Tensor, start: int, stop: int) -> Tensor:
        """Run these positions of every prompt in one pass. Prompt i has block i."""
        segments = [Segment(prompt[start:stop], start, [block]) for block, prompt in enumerate(prompts.tolist())]
        return self.forward(ForwardBatch.of(segments))

    def _require_batch_invariance(self, prompt_length: int) -> None:
        """Refuse the model unless a prompt's last rows give the same bits alone as they do in the whole prompt."""
        prompt = self._random_token_ids(prompt_length).tolist()
        block_table = list(range(_CHECK_BLOCKS))

        def hidden_states_from(start: int) -> Tensor:
            return self.forward(ForwardBatch.of([Segment(prompt[start:], start, block_table)])).clone()

        whole_prompt = hidden_states_from(0)
        for num_rows in _INVARIANCE_ROWS:
            if not torch.equal(hidden_states_from(prompt_length - num_rows), whole_prompt[-num_rows:]):
                raise ModelError(
                    f"{self.spec.source} runs through transformers, and gives other bits in a pass of {num_rows} "
                    "row(s) than in a whole prompt, so its answers would depend on the batch. Use a model that runs "
                    "natively, or accept that with target.kernels=torch, which is also several times slower."
                )

    def _random_token_ids(self, *shape: int) -> Tensor:
        return torch.randint(self._vocab_size, shape, generator=torch.Generator().manual_seed(0))


def _logprob_difference(logits: Tensor, other_logits: Tensor) -> float:
    """Return the mean difference of the logprobs, in the row where it is largest."""
    differences = (logits.log_softmax(1) - other_logits.log_softmax(1)).abs()
    return float(differences.mean(1).max())


def _require_supported_attention(attention: Attention, key: Tensor, value: Tensor, options: dict[str, Any]) -> None:
    """Raise ValueError with the reason why a call of the attention function cannot run, if it cannot."""
    for option, feature in _UNSUPPORTED_OPTIONS.items():
        if options.get(option) is not None:
            raise ValueError(f"it has {feature}")

    _, num_kv_heads, _, head_size = key.shape
    if key.shape != value.shape or num_kv_heads != attention.kv_heads or head_size != attention.head_size:
        raise ValueError("its keys or values do not have the shape that its config implies")


def _load_model(spec: ModelSpec, folder: Path) -> PreTrainedModel:
    """Load a model with transformers, and refuse a checkpoint with missing or unused weights."""
    logging.disable_progress_bar()
    try:
        model, loading_info = AutoModelForCausalLM.from_pretrained(
            folder,
            trust_remote_code=False,
            dtype=getattr(torch, spec.dtype),
            attn_implementation="eager",
            output_loading_info=True,
        )
    except Exception as error:
        raise ModelError(f"transformers cannot load {spec.source}: {error!s:.300}") from error

    advice = "Check that config.json belongs to these weights."
    if loading_info["missing_keys"]:
        raise ModelError(f"{spec.source} lacks the tensor {min(loading_info['missing_keys'])}. {advice}")

    # A checkpoint may leave out the base model's prefix. A module beside the model, such as a value head, is ignored.
    children = [*model.named_children(), *model.base_model.named_children()]
    prefixes = tuple(f"{name}." for name, _ in children)
    unexpected = loading_info["unexpected_keys"]
    unused = [name for name in unexpected if name.startswith(prefixes) and not is_ignored_tensor(name)]
    if unused:
        raise ModelError(f"{spec.source} has the unused tensor {min(unused)}. {advice}")

    # No later conversion copies these tensors, and the file that they are views of may be written over.
    for tensor in model.state_dict(keep_vars=True).values():
        if tensor.dtype == torch.float32 or not tensor.is_floating_point():
            tensor.data = tensor.data.clone()
    return model.eval().requires_grad_(False)
