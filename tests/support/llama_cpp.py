"""Runs llama.cpp's own tools. RAYSPEC_TEST_LLAMA_CPP names a checkout of it, which has been built in `build`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(os.environ.get("RAYSPEC_TEST_LLAMA_CPP", "/nowhere"))
needs_llama_cpp = pytest.mark.skipif(not CHECKOUT.is_dir(), reason="RAYSPEC_TEST_LLAMA_CPP names no built llama.cpp")

# The converter knows real tokenizers by a hash, and expects a kind for each family. A tiny model has neither.
_WITH_TINY_TOKENIZER = """
import conversion.base as base
base.TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
prepare_metadata = base.TextModel.prepare_metadata
def with_tiny_tokenizer(self, vocab_only):
    self.set_vocab = self._set_vocab_gpt2
    prepare_metadata(self, vocab_only)
base.TextModel.prepare_metadata = with_tiny_tokenizer
"""


def _run(*command, **options):
    finished = subprocess.run([*map(str, command)], capture_output=True, timeout=900, **options)
    assert finished.returncode == 0, finished.stderr.decode(errors="replace")[-3000:]
    return finished.stdout


def convert(folder, path, *options, is_tiny=False):
    script = "import sys; sys.path.insert(0, 'gguf-py')\n"
    if is_tiny:
        script += _WITH_TINY_TOKENIZER
    script += "import convert_hf_to_gguf; convert_hf_to_gguf.main()"
    _run(sys.executable, "-c", script, folder, "--outfile", path, *options, cwd=CHECKOUT)
    return str(path)


def quantize(source, path, recipe):
    _run(CHECKOUT / "build/bin/llama-quantize", source, path, recipe)
    return str(path)


def tokenize(path, text):
    """Return the ids of a text, with any BOS token. The texts of special tokens count as those tokens."""
    command = [CHECKOUT / "build/bin/llama-tokenize", "-m", path, "--stdin", "--ids", "--no-escape", "--log-disable"]
    return json.loads(_run(*command, input=text.encode()))
