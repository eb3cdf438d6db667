"""Tiny block drafters in each published layout. transformers has their layers, in Muse Glimmer's drafter."""

import json

import torch
from safetensors.torch import save_file
from transformers import MuseGlimmerAssistantConfig, MuseGlimmerAssistantModel

H = 72
VOCABULARY = 331
RANK = 5
MASK = 330
_LAYERS = {
    "hidden_size": H,
    "intermediate_size": 50,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    "layer_types": ["full_attention"] * 2,
}
_COMMON = _LAYERS | {"model_type": "qwen3", "vocab_size": VOCABULARY, "num_target_layers": 8, "sliding_window": None}
_DFLASH = _COMMON | {"architectures": ["DFlashDraftModel"]}
_OPTIONS = {"block_size": 5, "mask_token_id": MASK, "target_layer_ids": [0, 3, 6]}
_DSPARK = {"markov_rank": RANK, "markov_head_type": "vanilla", "enable_confidence_head": True}
_SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 12}
# Each config, and what its makers mean by it.
LAYOUTS = {
    "zlab": (_DFLASH | {"block_size": 5, "dflash_config": {"mask_token_id": MASK}}, {"first": 1, "taps": [1, 5]}),
    "zlab_sliding": (_DFLASH | _SLIDING | {"dflash_config": _OPTIONS}, {"first": 1, "window": 12}),
    "deepspec": (
        _COMMON | _OPTIONS | _DSPARK | {"architectures": ["Qwen3DSparkModel"], "confidence_head_with_markov": True},
        {"own": True, "markov": True, "confidence": H + RANK},
    ),
    "deepspec_dflash": (
        _COMMON | _OPTIONS | {"architectures": ["Qwen3DSparkModel"], "markov_rank": 0, "target_layer_ids": [-1, 4]},
        {"own": True, "taps": [-1, 4]},
    ),
    "specforge": (
        _COMMON | {"architectures": ["DSparkDraftModel"], "dflash_config": _OPTIONS | _DSPARK},
        {"markov": True, "confidence": H},
    ),
}


class BlockDrafter:
    """Saves a drafter with random weights, and computes what it should draft."""

    def __init__(self, folder, layout):
        config, self.meaning = LAYOUTS[layout]
        self.folder = str(folder)
        self.aux_layers = self.meaning.get("taps", _OPTIONS["target_layer_ids"])
        layers = _LAYERS | {"layer_types": config["layer_types"], "target_layer_ids": self.aux_layers}
        self.body = MuseGlimmerAssistantModel(MuseGlimmerAssistantConfig(**layers)).eval().requires_grad_(False)
        for each in self.body.parameters():
            each.copy_(torch.randn_like(each) * (0.3 if each.dim() == 1 else each.shape[1] ** -0.5) + (each.dim() == 1))
        renamed = {"encoder.fc.weight": "fc.weight", "encoder.output_norm_enc.weight": "hidden_norm.weight"}
        self.weights = {renamed.get(name, name): each for name, each in self.body.state_dict().items()}
        optional = {
            "own": {"embed_tokens.weight": (VOCABULARY, H), "lm_head.weight": (VOCABULARY, H)},
            "markov": {f"markov_head.markov_w{n}.weight": (VOCABULARY, RANK) for n in (1, 2)},
            "confidence": {
                "confidence_head.proj.weight": (1, self.meaning.get("confidence")),
                "confidence_head.proj.bias": (1,),
            },
        }
        for key in optional.keys() & self.meaning.keys():
            self.weights |= {
                name: torch.randn(shape) * (0.6 if key == "markov" else 0.2) for name, shape in optional[key].items()
            }
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        save_file(self.weights, folder / "model.safetensors")

    @torch.no_grad()
    def expected(self, target, tokens, drafted):
        """The logits that each of the `drafted` tokens came from, and their confidences if it has a head for those."""
        weights = self.weights
        count = len(tokens) - 1
        hidden = target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        embedding = weights.get("embed_tokens.weight", target.get_input_embeddings().weight)
        back = (count + torch.arange(5))[:, None] - torch.arange(count + 5)
        causal = torch.where((back >= 0) & (back < self.meaning.get("window", 0)), 0, -torch.inf)
        masks = {"full_attention": torch.zeros(1, 1, *back.shape), "sliding_attention": causal[None, None]}
        features = torch.cat([hidden[layer + 1] for layer in self.aux_layers], -1)
        states = self.body(
            embedding[[tokens[-1]] + [MASK] * 4][None], features, masks, use_cache=False
        ).last_hidden_state
        states = states[0, self.meaning.get("first", 0) :][: len(drafted)]
        logits = states @ weights.get("lm_head.weight", target.lm_head.weight).T
        if "markov" not in self.meaning:
            return logits, None
        before = weights["markov_head.markov_w1.weight"][[tokens[-1], *drafted[:-1]]]
        both = torch.cat([states, before], 1)[:, : self.meaning["confidence"]]
        odds = both @ weights["confidence_head.proj.weight"][0] + weights["confidence_head.proj.bias"]
        return logits + before @ weights["markov_head.markov_w2.weight"].T, odds.sigmoid()
