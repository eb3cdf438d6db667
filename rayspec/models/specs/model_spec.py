"""A model's shape, as plain data that needs neither torch nor transformers."""

from dataclasses import dataclass

from rayspec.kernels.activation import SILU, Activation
from rayspec.protocol import RECENT_ROWS, padded_value_width

PLAIN_THETA = 10000.0


@dataclass(slots=True, frozen=True)
class FallbackShape:
    """The sizes of a model that runs through transformers."""

    linear_parameters: int = 0
    expert_parameters: int = 0
    other_parameters: int = 0
    has_odd_widths: bool = False  # Some of its activations do not fill whole vectors, and so are padded.


@dataclass(slots=True, frozen=True)
class Rope:
    """Each frequency rotates two of a head's leading dimensions. With none, nothing rotates."""

    frequencies: tuple[float, ...] = ()
    scale: float = 1.0

    @classmethod
    def plain(cls, head_size: int, theta: float = PLAIN_THETA) -> "Rope":
        """For the models that rayspec makes itself: unscaled, on the whole of a head."""
        return cls(tuple(theta ** (-2 * index / head_size) for index in range(head_size // 2)))


@dataclass(slots=True, frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_size: int
    rope: Rope = Rope()
    window: int | None = None
    scale: float = 0.0  # this and `cap` are as in `AttentionParameters`
    cap: float = 0.0
    gated: bool = False  # each head's output is multiplied by a sigmoid of the layer's input
    keys_are_values: bool = False  # one matrix gives both
    source: int | None = None  # the earlier layer whose keys and values it reads, if it has none of its own

    def parameters(self, hidden: int) -> int:
        return hidden * self.head_size * ((2 + self.gated) * self.heads + 2 * self.kv_heads * (self.source is None))

    def cached_values(self, kv_heads: int) -> int:
        """The numbers that this many KV heads store for each token."""
        return kv_heads * (self.head_size + padded_value_width(self.head_size)) * (self.source is None)


@dataclass(slots=True, frozen=True)
class DeltaNet:
    """A recurrent layer with the gated delta rule. Each key head serves adjacent value heads, as a KV head does."""

    heads: int
    kv_heads: int
    key_size: int
    value_size: int

    def parameters(self, hidden: int) -> int:
        return hidden * (2 * self.kv_heads * self.key_size + self.heads * (3 * self.value_size + 2))

    def state_values(self, heads: int, kv_heads: int) -> int:
        """The numbers that this many heads store for each sequence. See `RecurrentState`."""
        channels = 2 * kv_heads * self.key_size + heads * self.value_size
        return heads * self.key_size * self.value_size + 2 * RECENT_ROWS * (channels + heads)


@dataclass(slots=True, frozen=True)
class LayerSpec:
    mixer: Attention | DeltaNet
    mlp_size: int  # zero if it has only experts
    sparse: bool = False  # it has experts


@dataclass(slots=True, frozen=True)
class Experts:
    count: int
    choices: int  # for each token
    intermediate_size: int
    normalise: bool = True


@dataclass(slots=True, frozen=True)
class Quantization:
    layout: str  # awq, gptq, gptq_v2, fp8, compressed-tensors or mxfp4
    group_size: int  # of inputs; -1: one group for all
    bits: int = 4
    block_rows: int = 1  # the outputs that share a scale


@dataclass(slots=True, frozen=True)
class Eagle:
    """The part of a model's shape that only an EAGLE-3 head has."""

    prefix: str  # of its layer's tensors
    draft_vocab_size: int = 0
    norms_each_feature: bool = False
    norms_all_features: bool = False
    norms_residual: bool = False
    norms_state: bool = False  # before the next step reads it; the output head always reads it normed


@dataclass(slots=True, frozen=True)
class Block:
    """The part of a model's shape that only a block drafter has: DFlash or DSpark."""

    rows: int  # of its one pass: the request's last token, and then masks
    mask_token: int
    first_row: int  # that gives a draft token
    causal: tuple[bool, ...]  # for each layer; if not, all the rows see each other
    markov_rank: int = 0  # of the bias that each draft token gives the next
    confidence_inputs: int = 0  # the width of the confidence head, if it has one

    @property
    def tokens(self) -> int:
        return self.rows - self.first_row


@dataclass(slots=True, frozen=True)
class ModelSpec:
    source: str  # a hub name or an absolute folder
    revision: str | None  # the hub commit, so that every node loads the same weights
    dtype: str  # bfloat16, float16 or float32
    family: str  # a key of `FAMILIES`; empty if transformers' own model runs, on our attention and matmul
    stack: tuple[LayerSpec, ...]
    hidden_size: int
    vocab_size: int
    max_positions: int
    norm_epsilon: float
    activation: Activation = SILU
    tied_embeddings: bool = False
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # of what each part of a layer adds to the residual stream
    logit_scale: float = 1.0
    logit_cap: float = 0.0  # see `Kernels.rescale`
    layer_input_size: int = 0  # the width of a further embedding that each layer has
    experts: Experts | None = None
    quantization: Quantization | None = None
    mtp_layers: int = 0  # of a draft head that its own checkpoint holds
    multimodal: bool = False  # its checkpoint also has other parts, which are not loaded
    fallback_shape: FallbackShape = FallbackShape()
    config_digest: str = ""
    updates: tuple[str, ...] = ()  # files of later weights, oldest first; a tensor comes from the last that has it
    superseded: bool = False  # they have all its tensors, so its own files are not read
    # A draft head reads its target's hidden states.
    target: "ModelSpec | None" = None
    aux_layers: tuple[int, ...] = ()  # the target's layers whose inputs are its features
    eagle: Eagle | None = None
    block: Block | None = None

    @property
    def fallback(self) -> bool:
        return not self.family

    @property
    def layers(self) -> int:
        return len(self.stack)

    @property
    def attention(self) -> Attention:
        """The first attention layer."""
        return next(each.mixer for each in self.stack if isinstance(each.mixer, Attention))

    @property
    def window(self) -> int:
        """The longest sliding window, or zero if no layer has one."""
        return max(each.mixer.window or 0 for each in self.stack if isinstance(each.mixer, Attention))

    @property
    def recurrent(self) -> bool:
        return any(isinstance(each.mixer, DeltaNet) for each in self.stack)

    @property
    def kv_dtype(self) -> str:
        """The KV cache's dtype. Both 16-bit types use float16, which has three more bits of precision than bfloat16."""
        return "float32" if self.dtype == "float32" else "float16"

    @property
    def element_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def embedding_parameters(self) -> int:
        width = self.hidden_size * (1 if self.tied_embeddings else 2) + self.layers * self.layer_input_size
        return self.vocab_size * width

    def expert_parameters(self, active: bool = False) -> int:
        """Count the parameters of all the experts, or if `active`, of those that one token uses."""
        if not (experts := self.experts):
            return 0
        count = sum(each.sparse for each in self.stack) * (experts.choices if active else experts.count)
        return 3 * self.hidden_size * experts.intermediate_size * count

    def layer_parameters(self, active: bool = False) -> int:
        """Count the parameters of all the layers. See `expert_parameters`."""
        hidden, mixers = self.hidden_size, sum(each.mixer.parameters(self.hidden_size) for each in self.stack)
        inner = sum(each.mlp_size + self.layer_input_size for each in self.stack)
        return mixers + 3 * hidden * inner + self.expert_parameters(active)
