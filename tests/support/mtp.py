"""Tiny Qwen3.5 checkpoints with an MTP head, which transformers computes from its own layers."""

import copy
import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpLayer

from tests.support import tiny
from tests.support.families import SHAPES

_NAMES = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "mtp_block": "layers.0",
    "post_norm": "norm",
}


def add_mtp_head(folder, target):
    """Add a random head to a checkpoint, and return it. The checkpoint becomes multimodal, as published ones are."""
    body = target.model
    config = copy.deepcopy(target.config)
    head = MtpLayer(config, type(body.layers[1]), type(body.norm), 1).eval().requires_grad_(False)
    for each in head.parameters():
        each.copy_(torch.randn_like(each) * (0.3 if each.dim() == 1 else each.shape[-1] ** -0.5))
    path = Path(folder) / "model.safetensors"
    text = json.loads((Path(folder) / "config.json").read_text())
    tensors = {name.replace("model.", "model.language_model."): each.clone() for name, each in load_file(path).items()}
    for name, each in head.state_dict().items():
        part, _, rest = name.partition(".")
        tensors[f"mtp.{_NAMES[part]}.{rest}"] = each
    save_file(tensors | {"model.visual.merger.norm.weight": torch.ones(3)}, Path(folder) / "new")
    (Path(folder) / "new").replace(path)
    whole = {"model_type": text["model_type"].removesuffix("_text"), "tie_word_embeddings": False}
    (Path(folder) / "config.json").write_text(json.dumps(whole | {"text_config": text | {"mtp_num_hidden_layers": 1}}))
    return head


class WithMtp:
    """Saves a tiny checkpoint with an MTP head."""

    def __init__(self, folder, name="qwen3_5"):
        self.folder = tiny.save(tiny.model(**SHAPES[name]), folder, torch.float32)
        self.target = AutoModelForCausalLM.from_pretrained(self.folder, attn_implementation="eager")
        self.head = add_mtp_head(self.folder, self.target)

    @torch.no_grad()
    def expected(self, tokens, drafted):
        """The logits that each of the `drafted` tokens came from."""
        body = self.target.model
        results = []
        states = body(torch.tensor([tokens[:-1]])).last_hidden_state.bfloat16().float()
        for count in range(len(drafted)):
            embedded = body.embed_tokens(torch.tensor([tokens[1:] + drafted[:count]]))
            positions = torch.arange(embedded.shape[1])[None]
            mask = torch.full((1, 1, *[embedded.shape[1]] * 2), -torch.inf).triu(1)
            last = self.head(embedded, states, body.rotary_emb(embedded, positions[None]), mask, positions, None)[
                :, -1:
            ]
            results.append(self.target.lm_head(last[0, 0]))
            states = torch.cat([states, last], dim=1)
        return torch.stack(results)
