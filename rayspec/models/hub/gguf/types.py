"""The types of GGUF tensors that can run."""

from rayspec.errors import ModelError

FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}  # The values are torch's names.
# `weights/formats/gguf.py` has a decoder for each of these.
QUANTIZED_TYPES = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4")
SUPPORTED_TYPES = (*QUANTIZED_TYPES, *FLOAT_TYPES)


def unsupported_type_error(model: str, type_name: str) -> ModelError:
    return ModelError(
        f"{model} has tensors of the type {type_name}, which rayspec cannot multiply. Use a file of 4 bits or more, "
        f"such as Q4_K_M. The types that can run are {', '.join(SUPPORTED_TYPES)}."
    )
