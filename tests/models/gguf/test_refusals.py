"""A file that cannot run is refused with its cause, before anything loads."""

from pathlib import Path
from random import Random

import gguf
import numpy
import pytest

from rayspec import ConfigError, ModelError
from rayspec.config.settings import build_config
from rayspec.frontend.pairing import read_pair
from rayspec.models.loading.description import describe
from tests.support import gguf_files
from tests.support.gguf_files import Type, edited, recorded


def read_target(model, **settings):
    return read_pair(build_config({"target": {"model": str(model), **settings}}))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"general.architecture": "mamba"}, "architecture 'mamba'.*safetensors"),
        ({"general.type": "adapter"}, "GGUF 'adapter'.*PEFT"),
        ({"llama.expert_count": 8}, "llama model with experts"),
        ({"llama.rope.dimension_count": 8}, "RoPE on a part"),
        ({"llama.block_count": 1 << 30}, "damaged.*1073741824 layers"),
        ({"llama.attention.head_count": None}, r"lacks the key llama\.attention\.head_count"),
        ({"tokenizer.ggml.pre": "brand-new"}, r"pre-tokenizer 'brand-new'.*target\.tokenizer"),
        ({"tokenizer.ggml.pre": None}, r"pre-tokenizer None.*target\.tokenizer"),
        ({"tokenizer.ggml.model": "t5"}, r"kind 't5'.*target\.tokenizer"),
    ],
)
def test_metadata_that_cannot_run(tmp_path, changes, message):
    with pytest.raises(ModelError, match=message):
        read_target(edited(recorded("mistral"), tmp_path / "model.gguf", changes))


def test_another_tokenizer_stands_in_for_an_unknown_one(tmp_path, models):
    model = edited(recorded("mistral"), tmp_path / "model.gguf", {"tokenizer.ggml.pre": "brand-new"})
    assert (
        read_target(model, tokenizer=models.target).vocabulary.tokenizer
        == read_target(models.target).vocabulary.tokenizer
    )
    with pytest.raises(ModelError, match="has no tokenizer"):
        read_target(model, tokenizer=str(tmp_path))


def test_a_quantised_file_is_not_quantised_again():
    with pytest.raises(ConfigError, match="quantised already"):
        read_target(recorded("qwen3"), quantize="int4")


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("blk.0.ffn_up.weight", (numpy.zeros((64, 110), numpy.uint8), Type.Q3_K), "type Q3_K.*Q4_K_M"),
        ("blk.0.new_idea.weight", (numpy.zeros(4, numpy.float32), Type.F32), "'blk.0.new_idea.weight'.*does not use"),
    ],
)
def test_a_tensor_that_cannot_run(tmp_path, name, tensor, message):
    metadata, tensors = gguf_files.read(recorded("mistral"))
    with pytest.raises(ModelError, match=message):
        describe(gguf_files.write(tmp_path / "model.gguf", metadata, tensors | {name: tensor}))


def test_a_type_that_only_a_fork_of_llama_cpp_knows(tmp_path):
    (tmp_path / "model.gguf").write_bytes(Path(recorded("mistral")).read_bytes())
    *_, type_id, _ = gguf.GGUFReader(tmp_path / "model.gguf", "r+").tensors[0].field.parts
    type_id[0] = 139
    with pytest.raises(ModelError, match="type number 139"):
        describe(str(tmp_path / "model.gguf"))


def test_a_big_endian_file(tmp_path):
    path = tmp_path / "model.gguf"
    gguf_files.write(path, *gguf_files.read(recorded("mistral")), endianess=gguf.GGUFEndian.BIG)
    with pytest.raises(ModelError, match="big-endian"):
        describe(str(path))


def test_a_file_that_is_cut_anywhere(tmp_path):
    whole = Path(recorded("qwen3_5")).read_bytes()
    for length in *range(40), *range(40, len(whole), 499), len(whole) - 40:
        (tmp_path / "model.gguf").write_bytes(whole[:length])
        with pytest.raises(ModelError, match="damaged, truncated or no GGUF file"):
            describe(str(tmp_path / "model.gguf"))


@pytest.mark.parametrize("trials", [25, pytest.param(400, marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", ["llama3", "gemma4_moe", "qwen3_5_moe", "phi4_mini"])
def test_a_header_with_random_damage_is_read_or_refused(tmp_path, family, trials):
    reader = gguf.GGUFReader(recorded(family))
    whole = Path(recorded(family)).read_bytes()
    # Most of a header is its vocabulary. So damage begins at some field's key or value, and not at any byte.
    places = []
    for field in *reader.fields.values(), *(tensor.field for tensor in reader.tensors):
        sizes = [part.nbytes for part in field.parts[:8]]
        places += [field.offset + sum(sizes[:index]) for index in range(len(sizes))]

    random = Random(trials)
    num_refused = 0
    for trial in range(trials):
        damaged = bytearray(whole)
        damaged[random.choice(places) + random.randrange(4)] = random.choice([0, 1, 127, 255, random.randrange(256)])
        path = tmp_path / f"{trial}.gguf"
        path.write_bytes(damaged)
        try:
            read_target(path)
        except ModelError:
            num_refused += 1
    assert 0 < num_refused < trials
