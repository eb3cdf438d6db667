"""What a stand-in for an engine needs, so that a batch or an evaluation can be resumed on it."""

from types import SimpleNamespace

# This target has float32 weights, so `auto` can mean nothing else.
TOPOLOGY = SimpleNamespace(
    target=SimpleNamespace(
        spec=SimpleNamespace(quantization=None, dtype="float32"), device="cpu", activations="float32"
    ),
    draft=None,
)
