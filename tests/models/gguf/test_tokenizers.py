"""A GGUF file's tokenizer, chat template, end tokens and sampling defaults."""

from pathlib import Path

import pytest
import sentencepiece
from gguf import TokenType

from rayspec.models.hub.gguf.header import read_header
from rayspec.models.hub.gguf.tokenizer import tokenizer_of
from rayspec.models.loading.description import describe
from tests.support import gguf_files, llama_cpp, tiny
from tests.support.gguf_files import AWKWARD_TEXTS, edited, recorded

CHAT = [{"role": "user", "content": "Hi"}]


def tokenizer_with(tmp_path, changes):
    return describe(edited(recorded("mistral"), tmp_path / "model.gguf", changes)).source.load_tokenizer()


def test_a_byte_level_tokenizer_is_the_one_that_was_converted():
    original = tiny.tokenizer()
    rebuilt = describe(recorded("mistral")).source.load_tokenizer()
    for text in AWKWARD_TEXTS:
        assert rebuilt.encode(text) == original.encode(text)
        assert rebuilt.decode(rebuilt.encode(text)) == text
    assert rebuilt.apply_chat_template(CHAT) == original.apply_chat_template(CHAT)


def test_a_sentencepiece_tokenizer_gives_that_librarys_ids(tmp_path):
    folder = tiny.save_with_sentencepiece(tmp_path / "original")
    original = sentencepiece.SentencePieceProcessor(f"{folder}/tokenizer.model")
    ids = range(len(original))
    types = [TokenType.UNKNOWN, TokenType.CONTROL, TokenType.CONTROL]
    types += [TokenType.BYTE if original.is_byte(index) else TokenType.NORMAL for index in ids[3:]]
    changes = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [original.id_to_piece(index) for index in ids],
        "tokenizer.ggml.scores": [original.get_score(index) for index in ids],
        "tokenizer.ggml.token_type": [*map(int, types)],
        "tokenizer.ggml.add_bos_token": None,
    }
    rebuilt = tokenizer_with(tmp_path, changes)
    for text in *tiny.CORPUS, "Hello, wörld ☃ the the then":
        assert rebuilt.encode(text) == original.encode(text, add_bos=True)
        assert rebuilt.decode(rebuilt.encode(text), skip_special_tokens=True) == text


@pytest.mark.parametrize("template", ["{{ messages[0].content }}", "{{ bos_token }}{{ messages[0].content }}"])
def test_a_chat_begins_with_one_bos_token_whether_or_not_the_template_writes_it(tmp_path, template):
    tokenizer = tokenizer_with(tmp_path, {"tokenizer.ggml.add_bos_token": True, "tokenizer.chat_template": template})
    assert tokenizer.apply_chat_template(CHAT)["input_ids"] == tokenizer.encode("Hi")
    assert tokenizer.encode("Hi")[0] == tokenizer.bos_token_id


def test_named_templates_and_sampling_defaults_are_read(tmp_path):
    changes = {"tokenizer.chat_template.tool_use": "tools", "general.sampling.temp": 0.7, "general.sampling.top_k": 20}
    found = describe(edited(recorded("mistral"), tmp_path / "model.gguf", changes))
    assert found.source.load_tokenizer().chat_template == {"default": tiny.CHAT_TEMPLATE, "tool_use": "tools"}
    assert found.sampling_defaults == {"temperature": 0.7, "top_k": 20}


@pytest.mark.parametrize(
    ("added", "ending"),
    [(["<|end|>", "<|user|>"], ["<|end|>"]), (["<|end|>", "<|return|>", "<|call|>"], ["<|return|>", "<|call|>"])],
)
def test_end_tokens_are_known_by_their_text_and_padding_is_no_token(tmp_path, added, ending):
    metadata, _ = gguf_files.read(recorded("mistral"))
    changes = {
        "tokenizer.ggml.tokens": [*metadata["tokenizer.ggml.tokens"][0], *added, "[PAD]"],
        "tokenizer.ggml.token_type": [*metadata["tokenizer.ggml.token_type"][0], *[3] * len(added), 5],
    }
    found = describe(edited(recorded("mistral"), tmp_path / "model.gguf", changes))
    tokenizer = found.source.load_tokenizer()
    assert tokenizer.convert_ids_to_tokens(list(found.end_tokens)) == ["<|endoftext|>", "<|im_end|>", *ending]
    assert len(tokenizer) == 331 + len(added)


@pytest.mark.slow
@llama_cpp.needs_llama_cpp
@pytest.mark.parametrize("name", ["gpt-2", "llama-bpe", "llama-spm", "phi-3", "qwen2", "qwen35", "refact", "gemma-4"])
def test_the_vocabularies_of_llama_cpps_own_tests_give_its_ids(name):
    path = llama_cpp.CHECKOUT / f"models/ggml-vocab-{name}.gguf"
    tokenizer = tokenizer_of(read_header(path))
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    for text, line in zip(texts, Path(f"{path}.out").read_text().splitlines(), strict=False):
        assert tokenizer.encode(text, add_special_tokens=False) == [*map(int, line.split())]
    text = " ".join(AWKWARD_TEXTS)
    assert tokenizer.encode(text) == llama_cpp.tokenize(path, text)
