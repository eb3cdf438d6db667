"""The tensors that checkpoints hold besides a model's weights. transformers ignores them too."""

import re

DECODER_PARTS = ("model.", "lm_head.")  # Any other top-level module, such as a value head, cannot affect the logits.

_LEFTOVERS = re.compile(
    r"""(^|\.)(
        rotary_emb\w*\.\w+ | inv_freq | position_ids          # Tables of positions, which the config decides.
        | (attn|attention)\.bias | masked_bias | causal_mask  # Masks, which older models stored.
        | (input|output|q|k|v|kv|prob)_(scale|scale_ub|global_scale|zero_point)  # Activations are not quantised.
        | weight_shape                                        # The config has the shapes too.
        | _extra_state                                        # Transformer Engine's state from training.
    )$""",
    re.VERBOSE,
)


def is_leftover(name: str) -> bool:
    return bool(_LEFTOVERS.search(name))
