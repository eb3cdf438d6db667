"""Runs other architectures through transformers' own model, with our paged attention and our matmul put into it.

Requests are packed into one row, with explicit positions. Everything between the products runs in float32.
"""

import functools
import weakref
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModelForCausalLM
from transformers.utils import logging

from rayspec.errors import ModelError
from rayspec.kernels.interface import AttentionParameters, Kernels
from rayspec.models.fallback.layers import replace_modules
from rayspec.models.forward.paged_model import PagedModel, Pass
from rayspec.models.specs.leftovers import is_leftover
from rayspec.models.specs.model_spec import Attention, ModelSpec, Rope
from rayspec.models.specs.sharding import Shard
from rayspec.protocol import BLOCK_SIZE, ForwardBatch, Segment

_UNSUPPORTED = {"softcap": "a soft cap on attention scores", "s_aux": "attention sinks"}
_TOLERANCE = 0.05  # of a log-probability; the cache may be float16


class FallbackDecoder(PagedModel):
    recordable = False

    def __init__(
        self,
        spec: ModelSpec,
        folder: Path,
        kernels: Kernels,
        vocab_size: int,
        int8: bool,
        blocks: int,
        max_positions: int,
    ) -> None:
        super().__init__(spec, kernels, Shard(0, 1, range(vocab_size)), max(blocks, 2), max_positions)
        self._vocab_size = vocab_size
        self._model = _load(spec, folder)
        replace_modules(self._model, kernels, int8)
        self._model.to(kernels.device, torch.float32)
        self._head = self._model.get_output_embeddings()
        self._layer = 0
        self._compare_with_stock(min(12, max_positions))
        if kernels.invariant and not kernels.graph_rows:  # With graphs, `WarmUp` tests each of their sizes.
            self._require_batch_invariance(min(2 * BLOCK_SIZE, max_positions))

    def logits(self, hidden: Tensor) -> Tensor:
        config, logits = self._model.config, self._head(hidden)[:, : self._vocab_size]
        logits = logits * (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        cap = getattr(config, "final_logit_softcapping", None)
        return (logits / cap).double().tanh().float() * cap if cap else logits

    @torch.no_grad()
    def _compute(self, prepared: Pass) -> None:
        self._head.divert, self._layer, self._layout = prepared.hidden, 0, prepared.layout
        try:
            positions = prepared.layout.positions.long().clamp_min(0)
            self._model(
                prepared.tokens.long().clamp(0, self.spec.vocab_size - 1)[None],
                position_ids=positions[None],
                use_cache=False,
            )
        finally:
            self._head.divert = None

    def _attend(
        self, _: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any
    ) -> tuple[Tensor, None]:
        """Run paged attention for transformers.

        The inputs are [1, heads, rows, head_size], and already encode their positions.
        """
        for name, feature in _UNSUPPORTED.items():
            if options.get(name) is not None:
                raise ValueError(f"it has {feature}")
        spec = self.spec.stack[self._layer].mixer
        assert isinstance(spec, Attention)
        if not (key.shape == value.shape and (key.shape[1], key.shape[3]) == (spec.kv_heads, spec.head_size)):
            raise ValueError("its keys or values do not have the shape that its config implies")
        query = query * ((options.get("scaling") or query.shape[3] ** -0.5) * query.shape[3] ** 0.5)
        qkv = torch.cat([query, key, value], dim=1)[0].transpose(0, 1).flatten(1).contiguous()
        cache = self.caches.kv[self._layer]
        window = options.get("sliding_window")
        out = qkv.new_empty(len(qkv), query.shape[1] * query.shape[3])
        window = window or spec.window
        self._layer += 1
        self.kernels.rope_and_store(qkv, self.rotations[Rope()], cache, self._layout)
        self.kernels.attention(
            qkv, cache, self._layout, AttentionParameters(window) if window else AttentionParameters(), out
        )
        return out.view(1, len(out), query.shape[1], -1), None

    @torch.no_grad()
    def _compare_with_stock(self, length: int) -> None:
        """Refuse the model unless it gives the same results with our attention as with transformers' own.

        Two prompts, packed and in two chunks, are compared with each alone. This finds what the config does not show.
        """
        prompts = torch.randint(self._vocab_size, (2, length), generator=torch.Generator().manual_seed(0))
        try:
            expected = self._model(prompts.to(self.kernels.device), use_cache=False).logits[:, 5:, : self._vocab_size]
            # transformers keeps what is registered for good, so a bound method would keep this model from being freed.
            attend = functools.partial(FallbackDecoder._attend, weakref.proxy(self))
            AttentionInterface.register(name := f"rayspec_{id(self)}", attend)
            self._model.set_attn_implementation(name)
            for start, stop in (0, 5), (5, length):
                segments = [Segment(prompt[start:stop], start, [n]) for n, prompt in enumerate(prompts.tolist())]
                hidden = self.forward(ForwardBatch.of(segments))
            gap = float(
                (self.logits(hidden).log_softmax(1) - expected.flatten(0, 1).log_softmax(1)).abs().mean(1).max()
            )
            if self._layer != self.spec.layers or not gap < _TOLERANCE:
                raise ValueError("its results differ from those with transformers' own attention")
        except Exception as error:  # any model's code can raise anything
            raise ModelError(
                f"{self.spec.source} cannot run on rayspec's attention: {error}. Use another model."
            ) from error

    def _require_batch_invariance(self, length: int) -> None:
        """Refuse the model unless a prompt's last rows give the same bits alone as they do in the whole prompt."""
        prompt = torch.randint(self._vocab_size, (length,), generator=torch.Generator().manual_seed(0)).tolist()

        def states_from(start: int) -> Tensor:
            return self.forward(ForwardBatch.of([Segment(prompt[start:], start, [0, 1])])).clone()

        whole = states_from(0)
        for rows in 1, 2, 5:
            if not torch.equal(states_from(length - rows), whole[-rows:]):
                raise ModelError(
                    f"{self.spec.source} runs through transformers, and gives other bits in a pass of {rows} row(s) "
                    "than in a whole prompt, so its answers would depend on the batch. Use a model that runs "
                    "natively, or accept that with target.kernels=torch, which is also several times slower."
                )


def _load(spec: ModelSpec, folder: Path) -> Any:
    logging.disable_progress_bar()
    options = {"dtype": getattr(torch, spec.dtype), "attn_implementation": "eager", "output_loading_info": True}
    try:
        model, report = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=False, **options)
    except Exception as error:
        raise ModelError(f"transformers cannot load {spec.source}: {error!s:.300}") from error
    # A checkpoint may leave out the base model's prefix. A module beside the model, such as a value head, is ignored.
    parts = tuple(f"{name}." for module in (model, model.base_model) for name, _ in module.named_children())
    unused = [name for name in report["unexpected_keys"] if name.startswith(parts) and not is_leftover(name)]
    for names, problem in (report["missing_keys"], "lacks the tensor"), (unused, "has the unused tensor"):
        if names:
            raise ModelError(f"{spec.source} {problem} {min(names)}. Check that config.json belongs to these weights.")
    for tensor in model.state_dict(keep_vars=True).values():
        if tensor.dtype == torch.float32 or not tensor.is_floating_point():
            tensor.data = tensor.data.clone()  # No conversion copies it, and its file may be written over.
    return model.eval().requires_grad_(False)
