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
_MARKOV_RANK = 256

# Whitening divides each direction by this power of its variance. The inputs get it in full, and the output head half.
_FULL_WHITENING = 0.5
_HALF_WHITENING = 0.25
# This factor keeps the first logits near the prior.
_HEAD_SCALE = 0.02
_CONFIDENCE_SCALE = 0.1

# The features' statistics come from this many examples, and from this many rows of each.
_SAMPLED_EXAMPLES = 128
_SAMPLED_ROWS = 512
# A token outside the draft vocabulary has this bias.
_EXCLUDED = -1000.0


class _Layer(nn.Module):
    def __init__(self, hidden: int, heads: int, size: int, epsilon: float) -> None:
        super().__init__()
        self.self_attn = nn.ModuleDict({f"{name}_proj": nn.Linear(hidden, heads * size) for name in "qkv"})
        self.self_attn["o_proj"] = nn.Linear(heads * size, hidden)
        self.self_attn.update({f"{name}_norm": nn.RMSNorm(size, epsilon) for name in "qk"})
        self.mlp = nn.ModuleDict({f"{n}_proj": nn.Linear(hidden, hidden, bias=False) for n in ("gate", "up", "down")})
        # The untrained MLP is turned down, or its noise would drown the copy circuit.
        self.mlp.get_parameter("down_proj.weight").data *= 0.3
        self.input_layernorm = nn.RMSNorm(hidden, epsilon)
        self.post_attention_layernorm = nn.RMSNorm(hidden, epsilon)
        self.size = size

    def forward(self, state: Tensor, context: Tensor, rope_table: Tensor, positions: Tensor) -> Tensor:
        """`state` is [blocks, BLOCK, hidden]. A block sees itself, and the context before its first position."""
        x = self.input_layernorm(state)
        queries, keys, values = (self._heads(name, x, rope_table[positions]) for name in "qkv")
        context_keys, context_values = (self._heads(name, context, rope_table[: len(context)]) for name in "kv")

        is_future = torch.arange(len(context), device=x.device) >= positions[:, :1, None]
        context_scores = (queries.flatten(1, 2) @ context_keys.mT).unflatten(1, positions.shape)
        context_scores = context_scores.masked_fill(is_future, -torch.inf)
        scores = torch.cat([context_scores, queries @ keys.mT], -1) * self.size**-0.5
        on_context, on_block = scores.softmax(-1).split([len(context), BLOCK], -1)

        from_context = (on_context.flatten(1, 2) @ context_values).unflatten(1, positions.shape)
        attended = from_context + on_block @ values
        state = state + self.self_attn["o_proj"](attended.movedim(0, -2).flatten(-2))
        return state + gated_mlp(self.mlp, self.post_attention_layernorm(state))

    def _heads(self, name: str, x: Tensor, rope_rows: Tensor) -> Tensor:
        """Project to queries, keys or values [heads, ..., size]. The first two are normed and rotated."""
        heads = self.self_attn[f"{name}_proj"](x).unflatten(-1, (-1, self.size)).movedim(-2, 0)
        if name == "v":
            return heads
        return apply_rope(self.self_attn[f"{name}_norm"](heads.float()), rope_rows)


class DSparkNetwork(nn.Module):
    """A trainable DSpark drafter: two layers that draft a block, a Markov head and a confidence head.

    Its tables have a row for each token, but are not trained row by row, which would teach rare tokens nothing.
    Each is a trained function of the target's embedding or of its output head. These and the target's features are
    whitened first: a few directions hold most of their variance, and the rest would be learnt too slowly. `save` folds
    the whitening into the weights.
    """

    embedding: Tensor
    input_mask: Tensor  # It is 1 for the embedding's dimensions that the layers read.
    head: Tensor
    teacher_head: Tensor
    aux_whitening: Tensor
    head_whitening: Tensor
    rope_table: Tensor

    def __init__(self, target: ModelSpec, frozen: Frozen, examples: list[Example]) -> None:
        super().__init__()
        hidden = target.hidden_size
        epsilon = target.norm_epsilon
        self.target = target
        self.frozen = frozen
        circuit = CopyCircuit(hidden)
        self.circuit = circuit

        rank = min(_MARKOV_RANK, hidden) - 1
        self.fc = nn.Linear(len(frozen.aux_scales), hidden, bias=False)
        first = _Layer(hidden, circuit.heads, circuit.head_size, epsilon)
        second = _Layer(hidden, circuit.heads, circuit.head_size, epsilon)
        self.layers = nn.ModuleList([first, second])
        self.hidden_norm = nn.RMSNorm(hidden, epsilon)
        self.norm = nn.RMSNorm(hidden, epsilon)
        self.previous = nn.Sequential(nn.Linear(hidden, 4 * rank), nn.GELU(), nn.Linear(4 * rank, rank))
        self.from_state = nn.Linear(hidden, hidden, bias=False)
        self.from_previous = nn.Linear(rank, hidden, bias=False)
        self.confidence = nn.Parameter(torch.zeros(hidden + rank))
        self.confidence_bias = nn.Parameter(torch.zeros(1))
        self.mask = nn.Parameter(circuit.blank())

        # Each token's bias starts at its log frequency in the answers.
        tokens = torch.tensor([token for example in examples for token in example.tokens[example.prompt_length :]])
        counts = tokens.bincount(minlength=target.vocab_size)[frozen.target_ids]
        self.prior = nn.Parameter(counts.log() - counts.log().mean())

        # Each of the target's layers that the drafter reads is whitened by itself.
        sample = [(example, example.state("taps")) for example in examples[:_SAMPLED_EXAMPLES]]
        answer_states = torch.cat([aux_states[example.prompt_length - 1 :] for example, aux_states in sample])
        states_by_layer = (answer_states.float() / frozen.aux_scales).split(hidden, 1)
        aux_whitening = torch.stack([_whitening(states, _FULL_WHITENING) for states in states_by_layer])

        embedding = frozen.embedding.float()
        head = frozen.head.float()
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
            "aux_whitening": aux_whitening / frozen.aux_scales.view(-1, hidden, 1),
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
        """Draft after the tokens at these positions, each draft token after the true token before it.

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
        state = self.norm(state)

        previous = self.previous(before)
        odds = torch.cat([state, previous], -1).detach() @ self.confidence * _CONFIDENCE_SCALE + self.confidence_bias
        logits = functional.linear(self.from_state(state) + self.from_previous(previous), self.head, self.prior)
        return logits, odds

    @torch.no_grad()
    def save(self, folder: Path, aux_layers: tuple[int, ...]) -> None:
        """Write the checkpoint, with every table expanded to the target's whole vocabulary.

        The Markov head gets one more dimension, for each token's prior, which rules out the untrained tokens.
        """
        target = self.target
        frozen = self.frozen
        device = self.head.device
        mask_token = _unused_token(frozen)
        embedding = self.embedding * self.input_mask
        embedding[mask_token] = self.mask
        head = (frozen.whole_head.float() - self.centre).to(device) @ self.head_whitening
        first = torch.cat([self.previous(rows.float()) for rows in self.embedding.split(8192)])
        priors = head.new_full((len(head), 1), _EXCLUDED)
        priors[frozen.target_ids, 0] = self.prior
        by_layer = self.fc.weight.unflatten(1, (len(self.aux_whitening), -1)).transpose(0, 1)

        published = ("layers.", "hidden_norm.", "norm.")
        tensors = {name: tensor for name, tensor in self.state_dict().items() if name.startswith(published)}
        tensors |= {
            "fc.weight": (by_layer @ self.aux_whitening.mT).transpose(0, 1).flatten(1),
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
            "target_layer_ids": [layer - 1 for layer in aux_layers],
            "markov_rank": first.shape[1] + 1,
            "markov_head_type": "vanilla",
            "enable_confidence_head": True,
            "confidence_head_with_markov": True,
        }
        save_drafter(folder, config, tensors)

    def _whitened(self, aux_states: Tensor) -> Tensor:
        aux_states = aux_states.to(self.head.device, torch.float32)
        by_layer = aux_states.unflatten(1, (len(self.aux_whitening), -1)).transpose(0, 1)
        return (by_layer @ self.aux_whitening).transpose(0, 1).flatten(1)

    def _features_and_tokens(self, sample: list[tuple[Example, Tensor]]) -> tuple[Tensor, Tensor]:
        """Build the arguments of `read_tokens` from the last positions of some examples, each with its features."""
        features = []
        token_runs = []
        for example, aux_states in sample:
            rows = range(PAST, len(example.tokens) - 1)[-_SAMPLED_ROWS:]
            features.append(self._whitened(aux_states[rows.start :]))
            token_runs += [example.tokens[row - PAST : row + 2] for row in rows]

        codes = self.embedding[:, : self.circuit.head_size]
        latest_first = torch.tensor(token_runs).flip(1)
        return torch.cat(features), codes[latest_first]


def _whitening(rows: Tensor, power: float) -> Tensor:
    """Return a matrix that evens out the rows' principal directions, and gives the rows unit size."""
    variances, directions = torch.linalg.eigh(rows.T @ rows / len(rows))
    factors = (variances + 0.05 * variances.mean()) ** -power
    return directions * (factors / (variances * factors**2).mean().sqrt()) @ directions.T


def _unused_token(frozen: Frozen) -> int:
    """Return the last token that is not in the draft vocabulary. If every token is in it, return the last token."""
    unused = set(range(len(frozen.embedding))) - set(frozen.target_ids.tolist())
    return max(unused, default=len(frozen.embedding) - 1)
