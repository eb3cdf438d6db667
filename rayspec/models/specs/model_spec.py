"""A model's shape, as plain data that needs neither torch nor transformers."""

from dataclasses import dataclass

from rayspec.kernels.activation import SILU, Activation

PLAIN_THETA = 10000.0


@dataclass(slots=True, frozen=True)
class FallbackShape:
    """The sizes of a model that runs through transformers."""

    linear_parameters: int = 0
    expert_parameters: int = 0
    other_parameters: int = 0
    has_odd_widths: bool = False  # Some of the model's activations do not fill whole vectors, and so are padded.


@dataclass(slots=True, frozen=True)
class Rope:
    """A rotary position embedding.

    Each frequency rotates two of a head's leading dimensions. A layer with no frequencies has no position embedding.
    """

    frequencies: tuple[float, ...] = ()  # transformers calls these inv_freq.
    scale: float = 1.0  # The cosines and the sines are multiplied by this factor.

    @classmethod
    def plain(cls, head_size: int, theta: float = PLAIN_THETA) -> "Rope":
        """Return an unscaled RoPE on the whole of a head, for the models that rayspec makes itself."""
        frequencies = tuple(theta ** (-2 * index / head_size) for index in range(head_size // 2))
        return cls(frequencies)


@dataclass(slots=True, frozen=True)
class Attention:
    """The shape of one layer's attention, before it is divided among the ranks."""

    heads: int
    kv_heads: int
    head_size: int
    rope: Rope = Rope()
    window: int | None = None  # This is the length of the sliding window. Full attention has None.
    scale: float = 0.0  # The scores are multiplied by this factor. Zero stands for 1 / sqrt(head_size).
    cap: float = 0.0  # If the soft cap is not zero, a score becomes cap * tanh(score / cap).
    gated: bool = False  # Each head's output is multiplied by the sigmoid of a projection of the layer's input.
    keys_are_values: bool = False  # k_proj gives the values too.
    source: int | None = None  # A layer without keys and values of its own reads those of this earlier layer.

    @property
    def shares_kv(self) -> bool:
        """Whether the layer reads an earlier layer's KV cache, and has none of its own."""
        return self.source is not None

    def num_parameters(self, hidden_size: int) -> int:
        num_heads = 2 * self.heads  # q_proj and o_proj each have every head.
        if self.gated:
            num_heads += self.heads
        if not self.shares_kv:
            num_heads += 2 * self.kv_heads
        return hidden_size * self.head_size * num_heads


@dataclass(slots=True, frozen=True)
class DeltaNet:
    """The shape of a recurrent layer with the gated delta rule.

    `heads` counts the value heads, and `kv_heads` the key heads. Each key head serves adjacent value heads, as a KV
    head serves adjacent query heads in attention.
    """

    heads: int
    kv_heads: int
    key_size: int
    value_size: int

    def num_parameters(self, hidden_size: int) -> int:
        queries_and_keys = 2 * self.kv_heads * self.key_size
        values_gate_and_output = 3 * self.heads * self.value_size
        step_sizes_and_decays = 2 * self.heads
        return hidden_size * (queries_and_keys + values_gate_and_output + step_sizes_and_decays)


@dataclass(slots=True, frozen=True)
class LayerSpec:
    """The shape of one decoder layer."""

    mixer: Attention | DeltaNet  # The mixer is the part of the layer that passes information between positions.
    mlp_size: int  # This is the MLP's intermediate size. It is zero if the layer has only experts.
    sparse: bool = False  # The layer has experts.


@dataclass(slots=True, frozen=True)
class Experts:
    """The shape of a mixture of experts, which is the same in every layer that has one."""

    count: int
    choices: int  # The router chooses this many experts for each token.
    intermediate_size: int
    normalise: bool = True  # The chosen experts' weights are scaled so that they sum to one.


@dataclass(slots=True, frozen=True)
class Quantization:
    """How a checkpoint's config says that its matrices are quantised."""

    layout: str  # This is awq, gptq, gptq_v2, fp8, compressed-tensors, mxfp4 or gguf.
    group_size: int  # This many inputs share a scale. -1 means that all inputs do.
    bits: int = 4
    block_rows: int = 1  # This many outputs share a scale.
    is_integer: bool = True  # Some matrices have integer codes, up to a factor, and so can multiply int8 activations.
    stored_bytes: int = 0  # A GGUF file's tensors take this many bytes. Each has a type of its own.


@dataclass(slots=True, frozen=True)
class Eagle:
    """The part of a model's shape that only an EAGLE-3 head has. The options have the names of the config's keys."""

    prefix: str  # The names of the tensors of the head's one layer begin with this prefix.
    draft_vocab_size: int = 0
    fc_norm: bool = False  # Each auxiliary hidden state has a norm of its own before fc.
    norm_before_fc: bool = False  # The auxiliary hidden states have one norm together before fc.
    norm_before_residual: bool = False  # The residual stream starts from the normed hidden state.
    norm_output: bool = False  # The next draft step reads the normed output. The output head always does.


@dataclass(slots=True, frozen=True)
class Block:
    """The part of a model's shape that only a block drafter, DFlash or DSpark, has."""

    rows: int  # The drafter's one pass has this many rows: the request's last token, and then mask tokens.
    mask_token: int
    first_row: int  # This is the first row that gives a draft token.
    causal: tuple[bool, ...]  # Each layer has an entry. In a layer that is not causal, all the rows see each other.
    markov_rank: int = 0  # This is the rank of the bias that each draft token gives the next token's logits.
    confidence_inputs: int = 0  # This is the input size of the confidence head, or zero if there is no such head.

    @property
    def tokens(self) -> int:
        """The number of draft tokens that one pass gives."""
        return self.rows - self.first_row


@dataclass(slots=True, frozen=True)
class ModelSpec:
    """All that a process needs to know to load a model, or to plan its memory."""

    source: str  # This is a hub name or an absolute path.
    revision: str | None  # A hub model is pinned to this commit, so that every node loads the same weights.
    dtype: str  # This is bfloat16, float16 or float32.
    family: str  # This is a key of `FAMILIES`. It is empty if transformers' own model runs, on our kernels.
    stack: tuple[LayerSpec, ...]
    hidden_size: int
    vocab_size: int
    max_positions: int
    norm_epsilon: float
    activation: Activation = SILU
    tied_embeddings: bool = False
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # What a mixer or an MLP adds to the residual stream is multiplied by this factor.
    logit_scale: float = 1.0
    logit_cap: float = 0.0  # If the soft cap is not zero, a logit becomes cap * tanh(logit / cap).
    layer_input_size: int = 0  # Each layer has a further embedding of this size, as in Gemma 4.
    experts: Experts | None = None
    quantization: Quantization | None = None
    quantized_kv: str | None = None  # If the KV cache holds integers, this is their type: int8 or int16.
    mtp_layers: int = 0  # The model's own checkpoint holds a draft head with this many layers.
    multimodal: bool = False  # The checkpoint has parts besides the text decoder, which are not loaded.
    fallback_shape: FallbackShape = FallbackShape()
    config_digest: str = ""
    source_format: str = "huggingface"  # This is the key in `SOURCES` of the class that reads the model's files.

    # These files hold later weights, oldest first. A tensor comes from the last file that has it.
    updates: tuple[str, ...] = ()
    superseded: bool = False  # The updates have every tensor, so the model's own files are not read.

    # The remaining fields are set only for a draft head, which reads its target's hidden states.
    target: "ModelSpec | None" = None
    aux_layers: tuple[int, ...] = ()  # The inputs of these layers of the target are the auxiliary hidden states.
    eagle: Eagle | None = None
    block: Block | None = None

    @property
    def fallback(self) -> bool:
        """Whether the model has no native family, and so runs through transformers."""
        return not self.family

    @property
    def layers(self) -> int:
        return len(self.stack)

    @property
    def attention_layers(self) -> dict[int, Attention]:
        """The attention of each layer that is not recurrent, by the layer's index."""
        return {index: layer.mixer for index, layer in enumerate(self.stack) if isinstance(layer.mixer, Attention)}

    @property
    def attention(self) -> Attention:
        """The attention of the first layer that is not recurrent."""
        return next(layer.mixer for layer in self.stack if isinstance(layer.mixer, Attention))

    @property
    def window(self) -> int:
        """The longest sliding window, or zero if no layer has a sliding window."""
        return max(attention.window or 0 for attention in self.attention_layers.values())

    @property
    def recurrent(self) -> bool:
        return any(isinstance(layer.mixer, DeltaNet) for layer in self.stack)

    @property
    def kv_dtype(self) -> str:
        """The type of the KV cache, as a key of `KV_CACHE_TYPES`.

        Both 16-bit dtypes get float16, which has three more bits of precision than bfloat16.
        """
        if self.quantized_kv:
            return self.quantized_kv
        if self.dtype == "float32":
            return "float32"
        return "float16"

    @property
    def element_bytes(self) -> int:
        """The bytes of one unquantised weight."""
        if self.dtype == "float32":
            return 4
        return 2

    @property
    def embedding_parameters(self) -> int:
        """The number of parameters in the embedding, the output head and the per-layer embeddings."""
        per_token = self.hidden_size + self.layers * self.layer_input_size
        if not self.tied_embeddings:
            per_token += self.hidden_size
        return self.vocab_size * per_token

    def expert_parameters(self, active: bool = False) -> int:
        """Count the parameters of all the experts or, if `active`, of the experts that one token uses."""
        if self.experts is None:
            return 0

        experts_per_layer = self.experts.count
        if active:
            experts_per_layer = self.experts.choices

        num_sparse_layers = len([layer for layer in self.stack if layer.sparse])
        per_expert = 3 * self.hidden_size * self.experts.intermediate_size
        return num_sparse_layers * experts_per_layer * per_expert

    def layer_parameters(self, active: bool = False) -> int:
        """Count the parameters of all the layers. With `active`, only the experts that one token uses are counted."""
        num_parameters = self.expert_parameters(active)
        for layer in self.stack:
            num_parameters += layer.mixer.num_parameters(self.hidden_size)
            num_parameters += 3 * self.hidden_size * (layer.mlp_size + self.layer_input_size)
        return num_parameters
