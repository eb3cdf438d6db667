"""The tiny GGUF files that llama.cpp made, and variants of them that the `gguf` package writes."""

from pathlib import Path

import gguf
import numpy

RECORDED = Path(__file__).parents[1] / "models/gguf/recorded"
FAMILIES = sorted(path.stem for path in RECORDED.glob("*.gguf"))
TOKENS = [7 * position % 300 + 3 for position in range(40)]
KEPT_ROWS = 3  # The logits of this many last tokens are recorded.

Type = gguf.GGMLQuantizationType
# A block has float16 numbers at these bytes. All its other bytes can have any value.
_FLOAT16_OFFSETS = {"Q4_1": (0, 2), "Q5_1": (0, 2), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,), "MXFP4": ()}


def recorded(family):
    return str(RECORDED / f"{family}.gguf")


def read(path):
    """Return a file's metadata, as a value and its types for each key, and its tensors, as data and a type."""
    reader = gguf.GGUFReader(path)
    fields = {key: field for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    metadata = {key: (field.contents(), *field.types) for key, field in fields.items()}
    return metadata, {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}


def write(path, metadata, tensors, **options):
    architecture, _ = metadata["general.architecture"]
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, entry in metadata.items():
        if key != "general.architecture":
            writer.add_key_value(key, *entry)
    for name, (data, tensor_type) in tensors.items():
        writer.add_tensor(name, numpy.array(data), raw_dtype=tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def edited(source, path, changes):
    """Copy a file with other values for some keys. A key whose value is None is left out."""
    metadata, tensors = read(source)
    for key, value in changes.items():
        metadata.pop(key, None)
        if isinstance(value, list):
            metadata[key] = (value, gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.get_type(value[0]))
        elif value is not None:
            metadata[key] = (value, gguf.GGUFValueType.get_type(value))
    return write(path, metadata, tensors)


def dequantised(source, path):
    """Copy a file with all its tensors in float32, as the `gguf` package decodes them."""
    metadata, tensors = read(source)
    return write(path, metadata, {name: (gguf.dequantize(*tensor), Type.F32) for name, tensor in tensors.items()})


def retyped(source, path, type_of):
    """Copy a file, with the type that `type_of` gives for the name of each quantised tensor."""
    metadata, tensors = read(source)
    for name, (data, tensor_type) in tensors.items():
        if tensor_type != Type.F32:
            new_type = Type[type_of(name)]
            tensors[name] = (gguf.quantize(gguf.dequantize(data, tensor_type), new_type), new_type)
    return write(path, metadata, tensors)


def random_blocks(type_name, outputs, inputs, random):
    """Return a matrix of random bytes, whose weights are about 1 / sqrt(inputs). The package cannot make K types."""
    tensor_type = Type[type_name]
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[tensor_type]
    blocks = random.integers(256, size=(outputs, inputs // block_size, block_bytes), dtype=numpy.uint8)
    if type_name == "MXFP4":
        blocks[..., 0] = random.integers(120, 123, size=blocks.shape[:2])

    def set_scales(size):
        for offset in _FLOAT16_OFFSETS.get(type_name, (0,)):
            scales = (random.uniform(-size, size, (*blocks.shape[:2], 1))).astype(numpy.float16)
            blocks[..., offset : offset + 2] = scales.view(numpy.uint8)

    set_scales(1)
    set_scales(inputs**-0.5 / gguf.dequantize(blocks.reshape(outputs, -1), tensor_type).std())
    return blocks.reshape(outputs, -1), tensor_type


def wide_llama(path, type_of, seed=0):
    """Write a Llama that is wide enough for blocks of 256, with the type that `type_of` gives for each matrix."""
    metadata, tensors = read(recorded("mistral"))
    # transformers would take the name "mistral" for the model's type.
    metadata["general.name"] = ("wide", gguf.GGUFValueType.STRING)
    sizes = {
        "embedding_length": 256,
        "feed_forward_length": 512,
        "attention.key_length": 64,
        "rope.dimension_count": 64,
    }
    for key, size in sizes.items():
        metadata[f"llama.{key}"] = (size, gguf.GGUFValueType.UINT32)

    shapes = {
        **dict.fromkeys(["token_embd", "output"], (331, 256)),
        **dict.fromkeys(["attn_q", "attn_output"], (256, 256)),
        **dict.fromkeys(["attn_k", "attn_v"], (128, 256)),
        **dict.fromkeys(["ffn_gate", "ffn_up"], (512, 256)),
        "ffn_down": (256, 512),
    }
    random = numpy.random.default_rng(seed)
    for name in tensors:
        module = name.split(".")[-2]
        if module in shapes:
            tensors[name] = random_blocks(type_of(name), *shapes[module], random)
        else:
            tensors[name] = (random.uniform(0.7, 1.3, 256).astype(numpy.float32), Type.F32)
    return write(path, metadata, tensors)


def like_q4_k_m(name):
    """Return a matrix's type in a recipe that mixes types, as Q4_K_M does."""
    has_more_bits = name == "output.weight" or name in ("blk.0.attn_v.weight", "blk.1.ffn_down.weight")
    return "Q6_K" if has_more_bits else "Q4_K"


AWKWARD_TEXTS = [
    "a\n\n1. one",
    "def f():\n    1\n\t\t22 333 4444\r\n",
    "  two spaces,   three, and one at the end ",
    "I'LL say it's what they'd've DON'T",
    "naïve cafe\u0301, 你好世界, привет, नमस्ते, مرحبا",
    "👩‍👩‍👧 🙂🙂 \u00a0\u2003\u200b",
    "<|im_start|>user\n x<|im_end|><|endoftext|><|end|>\n<|end_of_text|><think> <tool_call>",
    "camelCaseHTTPServer ½ ² 3.14159e-10 $1,000,000 a/b/c\n///\n",
    "\n" * 40 + " " * 70 + "x",
]
