"""Random LoRA adapters, saved and run by PEFT."""

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from rayspec.models.lora.peft import PeftAdapter


def save_adapter(base, folder, seed=0, size=0.05, **config):
    """By default it changes every linear layer but the head."""
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    linear = [name for name, each in model.named_modules() if type(each) is torch.nn.Linear and name != "lm_head"]
    torch.manual_seed(seed)
    adapted = get_peft_model(model, LoraConfig(**{"r": 6, "lora_alpha": 12, "target_modules": linear} | config))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, size)
    adapted.save_pretrained(folder)
    return str(folder)


def peft_logits(base, adapter, tokens):
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), adapter)
    with torch.no_grad():
        return model.eval()(torch.tensor([tokens])).logits[0]


def factors_file(adapter, matrices):
    """What an engine would keep of an adapter."""
    save_file(PeftAdapter(adapter).factors(matrices, "the model"), path := f"{adapter}/factors")
    return path
