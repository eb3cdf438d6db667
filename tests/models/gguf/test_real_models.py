"""Real models, converted and quantised by llama.cpp's own tools."""

import gguf
import pytest
import torch
from huggingface_hub import snapshot_download

from rayspec.kernels.cpu.native import NativeKernels
from rayspec.models.loading.build import decoder_from, load_decoder
from rayspec.models.loading.description import describe
from rayspec.models.specs.plan import ModelPlan
from rayspec.models.weights.checkpoint import Checkpoint
from tests.support import llama_cpp
from tests.support.gguf_files import AWKWARD_TEXTS
from tests.support.ranks import logits_of

pytestmark = [pytest.mark.slow, llama_cpp.needs_llama_cpp]
PROMPT = "A hash table maps keys to values. It hashes each key to find the bucket in which"


class DequantisedTensors:
    """The original checkpoint's tensors, with the values that the `gguf` package decodes from a file."""

    def __init__(self, original, path):
        self._original = Checkpoint.of(original)
        self._head_size = original.attention.head_size
        self._names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, original.layers)
        self._tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}

    def __contains__(self, name):
        return name in self._original

    def read(self, name, shape, *parts):
        name = name.replace("shared_mlp.output_linear", "mlp.down_proj")
        halves = [name.replace("shared_mlp.input_linear", f"mlp.{half}_proj") for half in ("gate", "up")]
        values = torch.cat([self._decode(each) for each in dict.fromkeys(halves)])
        if "q_proj" in name or "k_proj" in name:
            values = values.unflatten(0, (-1, self._head_size // 2, 2)).transpose(1, 2).reshape(shape)
        return values[tuple(slice(None) if part is None else slice(part.start, part.stop) for part in parts)]

    def require_all_read(self, harmless, under):
        pass

    def _decode(self, name):
        tensor = self._tensors[self._names.get_name(name, try_suffixes=[".weight"])]
        return torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))


@pytest.mark.parametrize(
    ("model", "recipe"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "Q4_K_M"),
        ("ibm-granite/granite-4.0-350m", "IQ4_XS"),
        ("HuggingFaceTB/SmolLM3-3B", "Q4_K_M"),
    ],
)
def test_a_real_file_has_llama_cpps_ids_and_the_logits_of_its_weights(model, recipe, tmp_path):
    folder = snapshot_download(model, allow_patterns=["*.json", "*.jinja", "*.txt", "model*.safetensors"])
    converted = llama_cpp.convert(folder, tmp_path / "bf16.gguf", "--outtype", "bf16")
    path = llama_cpp.quantize(converted, tmp_path / "quantised.gguf", recipe)
    (tmp_path / "bf16.gguf").unlink()

    found = describe(path, "float32")
    original = describe(model, "float32")
    tokenizer = found.source.load_tokenizer()
    for text in AWKWARD_TEXTS:
        assert tokenizer.encode(text) == llama_cpp.tokenize(path, text)
    chat = [{"role": "user", "content": PROMPT}]
    assert tokenizer.apply_chat_template(chat) == original.source.load_tokenizer().apply_chat_template(chat)
    assert set(found.end_tokens) >= set(original.end_tokens)

    def plan_of(spec):
        return ModelPlan(spec, "cpu", 2, len(tokenizer), 64)

    tokens = tokenizer.encode(PROMPT)
    ours = logits_of(load_decoder(plan_of(found.spec), NativeKernels(2), 4), tokens, 64)
    dense = decoder_from(DequantisedTensors(original.spec, path), plan_of(original.spec), NativeKernels(2), 4)
    torch.testing.assert_close(ours, logits_of(dense, tokens, 64), atol=1e-3, rtol=0)
