"""A model in a format that is no Hugging Face folder needs nothing but its `ModelSource`."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoConfig, PreTrainedTokenizerFast

from rayspec import ModelError
from rayspec.config.settings import build_config
from rayspec.frontend.pairing import read_pair
from rayspec.models.hub import sources
from rayspec.models.hub.digests import model_digest
from rayspec.models.hub.sources.source import ModelSource
from rayspec.models.hub.weight_files import TorchFile
from rayspec.models.loading.description import describe
from rayspec.speculation.proposers import PROPOSERS
from tests.models.test_decoder import logits
from tests.support import tiny


@dataclass(frozen=True)
class BundleSource(ModelSource):
    """A model is NAME.bundle, which has its config and its tokenizer, and NAME.tensors."""

    format = "bundle"

    @classmethod
    def recognises(cls, model):
        return model.endswith(".bundle")

    @classmethod
    def locate(cls, model, revision):
        return cls.reopen(model, revision)

    @classmethod
    def reopen(cls, name, revision):
        return cls(name, revision, Path(name).parent)

    def read_config(self):
        return self._read("config")

    def load_hf_config(self):
        return AutoConfig.for_model(**self.read_config())

    def read_generation_config(self):
        return {"eos_token_id": tiny.END, "top_k": 7}

    def load_tokenizer(self):
        return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(self._read("tokenizer")))

    def serialized_tokenizer(self):
        return None

    def weight_files(self, *, progress=False, check=None):
        return [TorchFile(Path(self.name).with_suffix(".tensors"))]

    def tensor_names(self):
        return self.weight_files()[0].names()

    def transformers_folder(self):
        raise ModelError("transformers cannot load a bundle.")

    def _read(self, key):
        return json.loads(Path(self.name).read_text())[key]


@pytest.fixture
def folder(tmp_path):
    return tiny.save(tiny.model(), tmp_path / "folder", torch.float32)


@pytest.fixture
def bundle(tmp_path, folder, monkeypatch):
    monkeypatch.setattr(sources, "SOURCES", {BundleSource.format: BundleSource} | sources.SOURCES)

    source = describe(folder).source
    path = tmp_path / "model.bundle"
    path.write_text(json.dumps({"config": source.read_config(), "tokenizer": source.serialized_tokenizer().decode()}))

    (file,) = source.weight_files()
    torch.save({name: file.read(name) for name in file.names()}, path.with_suffix(".tensors"))
    return str(path)


def test_another_source_gives_the_same_logits(folder, bundle):
    assert describe(bundle).spec.source_format == "bundle"
    assert torch.equal(logits(bundle), logits(folder))


def test_another_source_gives_the_tokenizer_and_the_defaults(folder, bundle):
    pair = read_pair(build_config({"target": {"model": bundle}}))
    assert pair.tokenizer.get_vocab() == tiny.tokenizer().get_vocab()
    assert pair.vocabulary.end_tokens == (tiny.END,)
    assert pair.sampling_defaults == {"top_k": 7}


def test_models_from_different_sources_can_be_paired(folder, bundle):
    for target, draft in [(folder, bundle), (bundle, folder)]:
        pair = read_pair(build_config({"target": {"model": target}, "draft": {"model": draft}}))
        assert pair.models.drafter.proposer == PROPOSERS["draft_model"]


def test_the_digest_covers_another_sources_weights(bundle):
    spec = describe(bundle).spec
    digest = model_digest(spec)
    torch.save({}, Path(bundle).with_suffix(".tensors"))
    assert model_digest(spec) != digest


def test_tokenizers_are_the_same_only_if_both_are_known_to_be(tmp_path, folder, bundle):
    source = describe(folder).source
    same = describe(tiny.save(tiny.model(seed=1), tmp_path / "same")).source
    other_tokenizer = tiny.tokenizer(tiny.CORPUS[:1])
    other = describe(tiny.save(tiny.model(), tmp_path / "other", with_tokenizer=other_tokenizer)).source
    unknown = describe(bundle).source

    assert source.has_same_tokenizer_as(same)
    assert not source.has_same_tokenizer_as(other)
    assert not unknown.has_same_tokenizer_as(unknown)


def test_tensors_are_listed_without_torch_or_transformers(folder):
    program = (
        "import sys\n"
        "from rayspec.models.hub.sources import locate_source\n"
        "assert 'model.norm.weight' in locate_source(sys.argv[1]).tensor_names()\n"
        "assert not {'torch', 'transformers'} & set(sys.modules)\n"
    )
    subprocess.run([sys.executable, "-c", program, folder], check=True, timeout=60)
