"""Phi-3 and Phi-4: Llama, with fused matrices, and RoPE on a part of each head."""

from rayspec.models.families.llama import Family, replace_attention
from rayspec.models.layers.layer import Sublayer
from rayspec.models.specs.hf_config import HfConfig
from rayspec.models.specs.model_spec import Attention, LayerSpec, ModelSpec
from rayspec.models.specs.rope import get_rope
from rayspec.models.specs.sharding import head_channels
from rayspec.models.weights.projection import Projection


class Phi3(Family):
    @classmethod
    def describe_layer(cls, config: HfConfig, spec: ModelSpec, layer_index: int) -> LayerSpec:
        rope = get_rope(config, spec, spec.attention.head_size, partial_rotary=True)
        return replace_attention(spec.stack[layer_index], rope=rope)

    def query_projections(self, prefix: str, attention: Attention, input_size: int) -> list[Projection]:
        heads = self.shard.heads(attention).heads
        return [_part_of_qkv(prefix, attention, input_size, heads, heads_before=0)]

    def key_value_projections(self, prefix: str, attention: Attention, input_size: int) -> list[Projection]:
        kv_heads = self.shard.heads(attention).kv_heads
        keys = _part_of_qkv(prefix, attention, input_size, kv_heads, heads_before=attention.heads)
        values = _part_of_qkv(prefix, attention, input_size, kv_heads, attention.heads + attention.kv_heads)
        return [keys, values]

    def load_feed_forward(self, prefix: str, layer_index: int) -> Sublayer:
        projections = self.fused_mlp_projections(
            gate_up_name=f"{prefix}.mlp.gate_up_proj",
            down_name=f"{prefix}.mlp.down_proj",
            intermediate_size=self.spec.stack[layer_index].mlp_size,
        )
        return self.load_mlp(projections)


def _part_of_qkv(prefix: str, attention: Attention, input_size: int, heads: range, heads_before: int) -> Projection:
    """Describe some heads of qkv_proj, which has all the query heads, then the key heads, and then the value heads."""
    output_size = (attention.heads + 2 * attention.kv_heads) * attention.head_size
    rows = head_channels(heads, attention.head_size, offset=heads_before * attention.head_size)
    return Projection(f"{prefix}.qkv_proj", output_size, input_size, rows=rows)
