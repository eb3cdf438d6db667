"""Tiny random checkpoints in the real layout."""

import io
import json
from pathlib import Path

import sentencepiece
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

END = 2
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CORPUS = [
    "the quick brown fox jumps over the lazy dog, and then it counts 1, 2, 3, 4, 5",
    'def fib(n): return {"name": "value", "items": [true, false, null]}',
    "naïve café, 你好世界, привет мир, 🙂🙂",
]


def tokenizer(corpus=CORPUS):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=331,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(corpus, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", chat_template=CHAT_TEMPLATE)


def model(seed=0, family="llama", **overrides):
    """9 heads over 3 KV heads, as in SmolLM2-135M, and widths that fill no vector evenly."""
    shape = {
        "vocab_size": 331,
        "hidden_size": 72,
        "intermediate_size": 101,
        "num_hidden_layers": 2,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "head_dim": 24,
        "max_position_embeddings": 512,
        "bos_token_id": 1,
        "eos_token_id": END,
        "tie_word_embeddings": False,
    }
    torch.manual_seed(seed)
    built = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **shape | overrides)).eval()
    for name, parameter in built.named_parameters():
        scale = 0.3 if "norm" in name or "bias" in name else 1.0 if "embed" in name else 0.12
        parameter.data = torch.randn_like(parameter) * (0.35 if "lm_head" in name else scale) + ("norm" in name)
        if name.endswith(("sinks", "A_log", "scale")):
            parameter.data = parameter.data * 4 + name.endswith("scale")
    for name, buffer in built.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.6, 1.4)
    return built


def blurred(built, amount=0.08):
    """A good drafter: the same model, with noise on its weights."""
    for parameter in built.parameters():
        parameter.data += torch.randn_like(parameter) * parameter.std() * amount
    return built


def padded(built, rows):
    """The same model with large extra embedding rows, which would win if they were not masked."""
    known = built.config.vocab_size
    built.resize_token_embeddings(known + rows, mean_resizing=False)
    built.lm_head.weight.data[known:] = torch.randn(rows, built.config.hidden_size) * 5
    return built


def save(built, folder, dtype=torch.bfloat16, with_tokenizer=None, **options):
    built.to(dtype).save_pretrained(folder, **options)
    (with_tokenizer or tokenizer()).save_pretrained(folder)
    return str(folder)


def save_with_sentencepiece(folder, **settings):
    """A model whose only tokenizer file is `tokenizer.model`, unless there are settings to save beside it."""
    trained = io.BytesIO()
    text = [*CORPUS, *["Hello world"] * 9]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text),
        model_writer=trained,
        model_type="bpe",
        vocab_size=331,
        byte_fallback=True,
        minloglevel=2,
    )
    model().save_pretrained(folder)
    (Path(folder) / "tokenizer.model").write_bytes(trained.getvalue())
    if settings:
        (Path(folder) / "tokenizer_config.json").write_text(json.dumps(settings))
    return str(folder)


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))
