"""A model's shape, as plain data that needs neither torch nor transformers."""

from dataclasses import dataclass

from rayspec.protocol import padded_value_width


@dataclass(slots=True, frozen=True)
class ModelSpec:
    source: str  # a hub name or an absolute folder
    revision: str | None  # the hub commit, so that every node loads the same weights
    dtype: str  # bfloat16, float16 or float32
    layers: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    max_positions: int
    norm_epsilon: float
    rope_frequencies: tuple[float, ...]
    rope_scale: float = 1.0
    tied_embeddings: bool = False

    @property
    def kv_dtype(self) -> str:
        """float16 for both 16-bit types: it has three more bits of precision than bfloat16."""
        return "float32" if self.dtype == "float32" else "float16"

    @property
    def element_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def parameters(self) -> int:
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        embeddings = self.vocab_size * (1 if self.tied_embeddings else 2)
        return self.hidden_size * (self.layers * (attention + 3 * self.intermediate_size) + embeddings)

    def kv_bytes_per_token(self, kv_heads: int) -> int:
        return self.layers * kv_heads * (self.head_size + padded_value_width(self.head_size)) * self.element_bytes
