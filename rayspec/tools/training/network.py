"""The EAGLE-3 head as a trainable module. Its parameters have SpecForge's names."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from rayspec.models.forward.paged_model import rotations
from rayspec.models.specs.model_spec import PLAIN_THETA, Attention, LayerSpec, ModelSpec, Rope
from rayspec.tools.training.examples import Example
from rayspec.tools.training.export import save_drafter
from rayspec.tools.training.layers import apply_rope, gated_mlp

_FEATURE_DROPOUT = 0.1


def head_spec(target: ModelSpec) -> ModelSpec:
    """Return the shape of a new head, which is the target's shape with one plain layer and unscaled RoPE."""
    like = target.attention
    inner = max(layer.mlp_size for layer in target.stack) or 3 * target.hidden_size
    rope = Rope.plain(like.head_size)
    layer = LayerSpec(Attention(like.heads, like.kv_heads, like.head_size, rope), min(inner, 4 * target.hidden_size))
    sizes = target.hidden_size, target.vocab_size, target.max_positions
    return ModelSpec("", None, "bfloat16", "llama", (layer,), *sizes, target.norm_epsilon)


class _Layer(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        hidden = spec.hidden_size
        inner = spec.stack[0].mlp_size
        queries = spec.attention.heads * spec.attention.head_size
        keys = spec.attention.kv_heads * spec.attention.head_size
        attention = {
            "q": (2 * hidden, queries),
            "k": (2 * hidden, keys),
            "v": (2 * hidden, keys),
            "o": (queries, hidden),
        }
        mlp = {"gate": (hidden, inner), "up": (hidden, inner), "down": (inner, hidden)}
        self.self_attn = _projections(attention)
        self.mlp = _projections(mlp)
        self.input_layernorm = nn.RMSNorm(hidden, spec.norm_epsilon)
        self.hidden_norm = nn.RMSNorm(hidden, spec.norm_epsilon)
        self.post_attention_layernorm = nn.RMSNorm(hidden, spec.norm_epsilon)


def _projections(shapes: dict[str, tuple[int, int]]) -> nn.ModuleDict:
    return nn.ModuleDict({f"{name}_proj": nn.Linear(*shape, bias=False) for name, shape in shapes.items()})


class EagleNetwork(nn.Module):
    """A trainable EAGLE-3 head. The embedding and the output head are the target's, and are not trained."""

    embedding: Tensor
    head: Tensor
    target_ids: Tensor
    aux_scales: Tensor  # This is each feature's typical size. `save` folds it into fc.
    rope_table: Tensor

    def __init__(
        self, spec: ModelSpec, embedding: Tensor, head: Tensor, target_ids: Tensor, aux_scales: Tensor, positions: int
    ) -> None:
        super().__init__()
        self.spec = spec
        self.fc = nn.Linear(len(aux_scales), spec.hidden_size, bias=False)
        self.midlayer = _Layer(spec)
        self.norm = nn.RMSNorm(spec.hidden_size, spec.norm_epsilon)
        fixed = {"embedding": embedding, "head": head, "target_ids": target_ids, "aux_scales": aux_scales}
        for name, tensor in (fixed | {"rope_table": rotations(spec.attention.rope, positions)}).items():
            self.register_buffer(name, tensor, persistent=False)

    def unroll(self, example: Example, steps: int) -> Iterator[Tensor]:
        """Unroll the head, and yield for each step s the states of the answer's rows with s true tokens after them.

        This is EAGLE-3's training-time test. Row i starts from the features of token i and reads token i + 1. At each
        further step it reads the next true token and its own last state. It attends to the first step's keys up to
        row i, and to its own keys of the later steps.
        """
        device = self.head.device
        first = example.prompt_length - 1
        projections = self.midlayer.self_attn
        tokens = torch.tensor(example.tokens[1:], device=device)
        aux_states = example.state("taps").to(device) / self.aux_scales
        state = self.fc(functional.dropout(aux_states, _FEATURE_DROPOUT, self.training)).float()

        # The first step's keys and values cover the whole example. Only the answer's rows have queries.
        positions = torch.arange(len(tokens), device=device)
        inputs = self._joined(tokens, state)
        keys = self._heads(projections["k_proj"](inputs), positions)
        values = self._heads(projections["v_proj"](inputs))
        is_future = positions[first:, None] < positions
        inputs = inputs[first:]
        state = state[first:]

        own_keys: list[Tensor] = []
        own_values: list[Tensor] = []
        for step in range(min(steps, example.length)):
            num_rows = example.length - step
            step_positions = positions[first + step :]
            if step > 0:
                state = state[:num_rows]
                inputs = self._joined(tokens[first + step :], state)
                own_keys.append(self._heads(projections["k_proj"](inputs), step_positions))
                own_values.append(self._heads(projections["v_proj"](inputs)))

            queries = self._heads(projections["q_proj"](inputs), step_positions) * self.spec.attention.head_size**-0.5
            scores = [(queries @ keys.mT).masked_fill(is_future[:num_rows], -torch.inf)]
            scores += [(queries * key[..., :num_rows, :]).sum(-1, keepdim=True) for key in own_keys]
            weights = torch.cat(scores, -1).softmax(-1)
            shared_weights, *own_weights = weights.split([len(tokens)] + [1] * len(own_keys), -1)

            own_terms = [
                weight * value[..., :num_rows, :] for weight, value in zip(own_weights, own_values, strict=True)
            ]
            attended = shared_weights @ values + sum(own_terms)
            state = self._feed_forward(state + projections["o_proj"](attended.permute(2, 0, 1, 3).flatten(1)))
            yield state

    def logits(self, state: Tensor) -> Tensor:
        return functional.linear(self.norm(state), self.head)

    def save(self, folder: Path, aux_layers: tuple[int, ...]) -> None:
        spec = self.spec
        ids = self.target_ids.cpu()
        tensors = self.state_dict() | {
            "fc.weight": self.fc.weight / self.aux_scales,
            "lm_head.weight": self.head,
            "d2t": ids - torch.arange(len(ids)),
            "t2d": torch.isin(torch.arange(spec.vocab_size), ids),
        }
        config = {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            "dtype": "bfloat16",
            "num_hidden_layers": 1,
            "hidden_size": spec.hidden_size,
            "intermediate_size": spec.stack[0].mlp_size,
            "num_attention_heads": spec.attention.heads,
            "num_key_value_heads": spec.attention.kv_heads,
            "head_dim": spec.attention.head_size,
            "rms_norm_eps": spec.norm_epsilon,
            "rope_theta": PLAIN_THETA,
            "max_position_embeddings": spec.max_positions,
            "vocab_size": spec.vocab_size,
            "draft_vocab_size": len(ids),
            "eagle_config": {"eagle_aux_hidden_state_layer_ids": [layer - 1 for layer in aux_layers]},
        }
        save_drafter(folder, config, tensors)

    def _joined(self, tokens: Tensor, state: Tensor) -> Tensor:
        """Return the attention's input [rows, 2 * hidden]: each token's embedding beside its state, both normed."""
        embedded = self.midlayer.input_layernorm(self.embedding[tokens].float())
        return torch.cat([embedded, self.midlayer.hidden_norm(state)], 1)

    def _heads(self, projected: Tensor, positions: Tensor | None = None) -> Tensor:
        """Split a projection into [kv_heads, heads of each, rows, head_size], and rotate it if there are positions."""
        attention = self.spec.attention
        heads = projected.view(len(projected), attention.kv_heads, -1, attention.head_size).permute(1, 2, 0, 3)
        if positions is None:
            return heads
        return apply_rope(heads, self.rope_table[positions])

    def _feed_forward(self, state: Tensor) -> Tensor:
        return state + gated_mlp(self.midlayer.mlp, self.midlayer.post_attention_layernorm(state))
