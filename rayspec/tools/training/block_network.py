"""A DSpark drafter as a trainable module. It is saved in DeepSpec's layout."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from rayspec.models.forward.paged_model import rotations
from rayspec.models.loading.block_config import DSPARK
from rayspec.models.specs.model_spec import ModelSpec
from rayspec.tools.training.copying import PAST, THETA, CopyCircuit
from rayspec.tools.training.examples import Example
from rayspec.tools.training.export import save_drafter
from rayspec.tools.training.frozen import Frozen
from rayspec.tools.training.layers import apply_rope, gated_mlp

BLOCK = 4
_RANK = 256  # of the Markov head
_FULL_WHITENING, _HALF_WHITENING = 0.5, 0.25  # powers of the variances: for the inputs, and for the output head
_HEAD_SCALE = 0.02  # keeps the first logits near the prior
_SAMPLED, _SAMPLED_ROWS = 128, 512  # examples, and rows of each, for the features' statistics
_CONFIDENCE_SCALE = 0.1
_EXCLUDED = -1000.0  # the bias of a token outside the draft vocabulary


class _Layer(nn.Module):
    def __init__(self, hidden: int, heads: int, size: int, epsilon: float) -> None:
        super().__init__()
        self.self_attn = nn.ModuleDict({f"{name}_proj": nn.Linear(hidden, heads * size) for name in "qkv"})
        self.self_attn["o_proj"] = nn.Linear(heads * size, hidden)
        self.self_attn.update({f"{name}_norm": nn.RMSNorm(size, epsilon) for name in "qk"})
        self.mlp = nn.ModuleDict({f"{n}_proj": nn.Linear(hidden, hidden, bias=False) for n in ("gate", "up", "down")})
        self.mlp.get_parameter("down_proj.weight").data *= 0.3  # or its noise would drown the copy circuit
        self.input_layernorm, self.post_attention_layernorm = (nn.RMSNorm(hidden, epsilon) for _ in range(2))
        self.size = size

    def forward(self, state: Tensor, context: Tensor, rope_table: Tensor, positions: Tensor) -> Tensor:
        """`state` is [blocks, BLOCK, hidden]. A block sees itself, and the context before its first position."""
        x, attention = self.input_layernorm(state), self.self_attn
        queries, keys, values = (self._heads(name, x, rope_table[positions]) for name in "qkv")
        context_keys, context_values = (self._heads(name, context, rope_table[: len(context)]) for name in "kv")
        masked = torch.arange(len(context), device=x.device) >= positions[:, :1, None]
        context_scores = (queries.flatten(1, 2) @ context_keys.mT).unflatten(1, positions.shape)
        scores = torch.cat([context_scores.masked_fill(masked, -torch.inf), queries @ keys.mT], -1) * self.size**-0.5
        on_context, on_block = scores.softmax(-1).split([len(context), BLOCK], -1)
        attended = (on_context.flatten(1, 2) @ context_values).unflatten(1, positions.shape) + on_block @ values
        state = state + attention["o_proj"](attended.movedim(0, -2).flatten(-2))
        return state + gated_mlp(self.mlp, self.post_attention_layernorm(state))

    def _heads(self, name: str, x: Tensor, rope_rows: Tensor) -> Tensor:
        """Project to queries, keys or values [heads, ..., size]. The first two are normed and rotated."""
        heads = self.self_attn[f"{name}_proj"](x).unflatten(-1, (-1, self.size)).movedim(-2, 0)
        return heads if name == "v" else apply_rope(self.self_attn[f"{name}_norm"](heads.float()), rope_rows)


class DSparkNetwork(nn.Module):
    """A trainable DSpark drafter: two layers that draft a block, a Markov head and a confidence head.

    Its tables have a row for each token, but are not trained row by row, which would teach rare tokens nothing.
    Each is a trained function of the target's embedding or of its output head. These and the target's features are
    whitened first: a few directions hold most of their variance, and the rest would be learnt too slowly. `save` folds
    the whitening into the weights.
    """

    embedding: Tensor
    input_mask: Tensor  # 1 for the embedding's dimensions that the layers read
    head: Tensor
    teacher_head: Tensor
    tap_whitening: Tensor
    head_whitening: Tensor
    rope_table: Tensor

    def __init__(self, target: ModelSpec, frozen: Frozen, examples: list[Example]) -> None:
        super().__init__()
        hidden, epsilon = target.hidden_size, target.norm_epsilon
        self.target, self.frozen, self.circuit = target, frozen, (circuit := CopyCircuit(hidden))
        rank = min(_RANK, hidden) - 1
        self.fc = nn.Linear(len(frozen.tap_scales), hidden, bias=False)
        first, second = (_Layer(hidden, circuit.heads, circuit.head_size, epsilon) for _ in range(2))
        self.layers = nn.ModuleList([first, second])
        self.hidden_norm, self.norm = nn.RMSNorm(hidden, epsilon), nn.RMSNorm(hidden, epsilon)
        self.previous = nn.Sequential(nn.Linear(hidden, 4 * rank), nn.GELU(), nn.Linear(4 * rank, rank))
        self.from_state, self.from_previous = (nn.Linear(width, hidden, bias=False) for width in (hidden, rank))
        self.confidence, self.confidence_bias = nn.Parameter(torch.zeros(hidden + rank)), nn.Parameter(torch.zeros(1))
        self.mask = nn.Parameter(circuit.blank())

        tokens = torch.tensor([token for each in examples for token in each.tokens[each.prompt_length :]])
        counts = tokens.bincount(minlength=target.vocab_size)[frozen.target_ids]
        self.prior = nn.Parameter(counts.log() - counts.log().mean())
        sample = [(each, each.state("taps")) for each in examples[:_SAMPLED]]
        answer_taps = (
            torch.cat([aux_layers[each.prompt_length - 1 :] for each, aux_layers in sample]).float() / frozen.tap_scales
        )
        tap_whitening = torch.stack([_whitening(each, _FULL_WHITENING) for each in answer_taps.split(hidden, 1)])
        embedding, head = frozen.embedding.float(), frozen.head.float()
        embedding = embedding - embedding[frozen.target_ids].mean(0)
        embedding = functional.rms_norm(
            embedding @ _whitening(embedding[frozen.target_ids], _FULL_WHITENING), (hidden,)
        )
        self.centre = head.mean(0)
        head_whitening = _whitening(head - self.centre, _HALF_WHITENING) * _HEAD_SCALE
        fixed = {
            "embedding": (embedding - counts / counts.sum() @ embedding[frozen.target_ids]).bfloat16(),
            "input_mask": circuit.input_mask,
            "head": ((head - self.centre) @ head_whitening).to(frozen.head.dtype),
            "teacher_head": frozen.head,
            "tap_whitening": tap_whitening / frozen.tap_scales.view(-1, hidden, 1),
            "head_whitening": head_whitening,
            "rope_table": rotations(circuit.rope, frozen.positions + BLOCK),
        }
        for name, tensor in fixed.items():
            self.register_buffer(name, tensor, persistent=False)
        circuit.read_tokens(self.fc.weight, *self._features_and_tokens(sample))
        circuit.look_back(first.self_attn)
        circuit.match(second.self_attn)
        circuit.write_logits(self.from_state.weight, self.head, self.embedding[frozen.target_ids])

    def forward(self, example: Example, anchors: Tensor) -> tuple[Tensor, Tensor]:
        """Draft after the tokens at these positions, each draft token after the true one before it.

        Returns the logits [anchors, BLOCK, draft vocabulary], and the log-odds of acceptance.
        """
        device = self.head.device
        tokens = torch.tensor(example.tokens, device=device)
        context = self.hidden_norm(self.fc(self._whitened(example.state("taps"))).float())
        positions = anchors[:, None] + torch.arange(BLOCK, device=device)
        before = self.embedding[tokens[positions.clamp(max=len(tokens) - 1)]].float()
        state = torch.cat([before[:, :1] * self.input_mask, self.mask.expand(len(anchors), BLOCK - 1, -1)], dim=1)
        for layer in self.layers:
            state = layer(state, context, self.rope_table, positions)
        state, previous = self.norm(state), self.previous(before)
        odds = torch.cat([state, previous], -1).detach() @ self.confidence * _CONFIDENCE_SCALE + self.confidence_bias
        return functional.linear(self.from_state(state) + self.from_previous(previous), self.head, self.prior), odds

    @torch.no_grad()
    def save(self, folder: Path, aux_layers: tuple[int, ...]) -> None:
        """Write the checkpoint, with every table expanded to the target's whole vocabulary.

        The Markov head gets one more dimension, for each token's prior, which rules out the untrained tokens.
        """
        target, frozen, device = self.target, self.frozen, self.head.device
        mask_token, embedding = _unused_token(frozen), self.embedding * self.input_mask
        embedding[mask_token] = self.mask
        head = (frozen.whole_head.float() - self.centre).to(device) @ self.head_whitening
        first = torch.cat([self.previous(rows.float()) for rows in self.embedding.split(8192)])
        priors = head.new_full((len(head), 1), _EXCLUDED)
        priors[frozen.target_ids, 0] = self.prior
        by_tap = self.fc.weight.unflatten(1, (len(self.tap_whitening), -1)).transpose(0, 1)
        published = ("layers.", "hidden_norm.", "norm.")
        tensors = {name: each for name, each in self.state_dict().items() if name.startswith(published)} | {
            "fc.weight": (by_tap @ self.tap_whitening.mT).transpose(0, 1).flatten(1),
            "embed_tokens.weight": embedding,
            "lm_head.weight": head @ self.from_state.weight,
            "markov_head.markov_w1.weight": functional.pad(first, (0, 1), value=1),
            "markov_head.markov_w2.weight": torch.cat([head @ self.from_previous.weight, priors], dim=1),
            "confidence_head.proj.weight": functional.pad(self.confidence * _CONFIDENCE_SCALE, (0, 1))[None],
            "confidence_head.proj.bias": self.confidence_bias,
        }
        config = {
            "architectures": [DSPARK],
            "model_type": "qwen3",
            "dtype": "bfloat16",
            "num_hidden_layers": len(self.layers),
            "hidden_size": target.hidden_size,
            "intermediate_size": target.hidden_size,
            "num_attention_heads": self.circuit.heads,
            "num_key_value_heads": self.circuit.heads,
            "head_dim": self.circuit.head_size,
            "attention_bias": True,
            "layer_types": ["full_attention"] * len(self.layers),
            "rms_norm_eps": target.norm_epsilon,
            "rope_theta": THETA,
            "max_position_embeddings": target.max_positions,
            "vocab_size": target.vocab_size,
            "tie_word_embeddings": False,
            "block_size": BLOCK,
            "mask_token_id": mask_token,
            "num_target_layers": target.layers,
            "target_layer_ids": [tap - 1 for tap in aux_layers],
            "markov_rank": first.shape[1] + 1,
            "markov_head_type": "vanilla",
            "enable_confidence_head": True,
            "confidence_head_with_markov": True,
        }
        save_drafter(folder, config, tensors)

    def _whitened(self, aux_layers: Tensor) -> Tensor:
        by_tap = (
            aux_layers.to(self.head.device, torch.float32).unflatten(1, (len(self.tap_whitening), -1)).transpose(0, 1)
        )
        return (by_tap @ self.tap_whitening).transpose(0, 1).flatten(1)

    def _features_and_tokens(self, sample: list[tuple[Example, Tensor]]) -> tuple[Tensor, Tensor]:
        """Build the arguments of `read_tokens` from the last positions of some examples, each with its features."""
        places = [
            (each.tokens, aux_layers, range(PAST, len(each.tokens) - 1)[-_SAMPLED_ROWS:]) for each, aux_layers in sample
        ]
        features = torch.cat([self._whitened(aux_layers[rows.start :]) for _, aux_layers, rows in places])
        runs = [tokens[row - PAST : row + 2] for tokens, _, rows in places for row in rows]
        return features, self.embedding[:, : self.circuit.head_size][torch.tensor(runs).flip(1)]


def _whitening(rows: Tensor, power: float) -> Tensor:
    """A matrix that evens out the rows' principal directions, wholly at a power of 0.5, and gives them unit size."""
    variances, directions = torch.linalg.eigh(rows.T @ rows / len(rows))
    factors = (variances + 0.05 * variances.mean()) ** -power
    return directions * (factors / (variances * factors**2).mean().sqrt()) @ directions.T


def _unused_token(frozen: Frozen) -> int:
    """The last token that is not in the draft vocabulary, or if all are, the last."""
    unused = set(range(len(frozen.embedding))) - set(frozen.target_ids.tolist())
    return max(unused, default=len(frozen.embedding) - 1)
