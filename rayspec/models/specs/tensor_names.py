"""The names of a checkpoint's tensors, which are those that transformers gives them."""

import re

EMBEDDING = "model.embed_tokens"
LM_HEAD = "lm_head"
EMBEDDING_WEIGHT = f"{EMBEDDING}.weight"
LM_HEAD_WEIGHT = f"{LM_HEAD}.weight"
MTP_PREFIX = "mtp."

# Any other top-level module, such as a value head, cannot affect the logits.
DECODER_PREFIXES = ("model.", "lm_head.")

_IGNORED_TENSORS = re.compile(
    r"""(^|\.)(
        rotary_emb\w*\.\w+ | inv_freq | position_ids          # The config decides the tables of positions.
        | (attn|attention)\.bias | masked_bias | causal_mask  # Older models stored their attention masks.
        | (input|output|q|k|v|kv|prob)_(scale|scale_ub|global_scale|zero_point)  # Activations are not quantised.
        | weight_shape                                        # The config has the shapes too.
        | _extra_state                                        # Transformer Engine keeps this from training.
    )$""",
    re.VERBOSE,
)


def is_ignored_tensor(name: str) -> bool:
    """Return whether checkpoints hold this tensor besides their weights. transformers ignores such tensors too."""
    return _IGNORED_TENSORS.search(name) is not None
