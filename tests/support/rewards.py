"""Rewards for tests: a function, and tiny process reward models with a plain computation of each."""

import json
import zlib
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from tests.support import tiny


def arbitrary(problem, steps):
    return zlib.crc32(json.dumps([problem, steps]).encode()) / 2**32


class TinyRewardModel:
    def __init__(self, layout, folder):
        self.layout = layout
        self.folder = Path(folder)
        self.tokenizer = tiny.tokenizer(tiny.CORPUS[::-1][:2])  # not the target's
        self.tokenizer.add_special_tokens({"bos_token": "<|endoftext|>", "extra_special_tokens": ["<extra_0>"]})
        self.body = tiny.model(3, "qwen2", vocab_size=340, max_position_embeddings=1024)
        if layout == "skywork":
            prefix = "v_head.summary"
            architecture = "Qwen2ForPrmModel"
            self.head = nn.Linear(72, 1)
        else:
            prefix = "score"
            architecture = "Qwen2ForProcessRewardModel"
            self.head = nn.Sequential(nn.Linear(72, 72), nn.ReLU(), nn.Linear(72, 2))
        for parameter in self.head.parameters():
            parameter.data *= 3
        tiny.save(self.body, folder, torch.float32, self.tokenizer)
        weights = self.folder / "model.safetensors"
        config = self.folder / "config.json"
        tensors = load_file(weights) | self.head.state_dict(prefix=f"{prefix}.")
        remote = {"architectures": [architecture], "auto_map": {"AutoConfig": "configuration_qwen2_rm.Qwen2RMConfig"}}
        config.write_text(json.dumps(json.loads(config.read_text()) | remote))
        if layout == "skywork":
            torch.save(tensors, self.folder / "pytorch_model.bin")
            weights.unlink()
        else:
            save_file({name: each.clone() for name, each in tensors.items() if name != "lm_head.weight"}, weights)

    @torch.no_grad()
    def __call__(self, problem, steps, delimiter="\n\n"):
        encode = self.tokenizer.encode
        if self.layout == "skywork":
            tokens = encode(self.tokenizer.bos_token + problem + "\n")
            for step in steps:
                tokens += encode(step) + encode(delimiter)[-1:]
            return float(self.head(self.body.model(torch.tensor([tokens])).last_hidden_state)[0, -1].sigmoid())
        messages = [
            {"role": "system", "content": "Please reason step by step, and put your final answer within \\boxed{}."},
            {"role": "user", "content": problem},
            {"role": "assistant", "content": "<extra_0>".join(steps) + "<extra_0>"},
        ]
        tokens = torch.tensor([encode(self.tokenizer.apply_chat_template(messages, tokenize=False))])
        chances = self.head(self.body.model(tokens).last_hidden_state).softmax(-1)
        return float(chances[tokens == encode("<extra_0>")[0]][-1, 1])
