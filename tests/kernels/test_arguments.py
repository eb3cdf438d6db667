"""Python's calls of the C kernels agree with the structs that those kernels take."""

import re
from pathlib import Path

import pytest
import torch

from rayspec.kernels.conversions import round_to_blocks
from rayspec.kernels.cpu import native
from rayspec.kernels.cpu.native import NativeKernels
from rayspec.kernels.parity import disagreements
from rayspec.kernels.trial_inputs import Trial
from rayspec.kernels.weight_types import Q8_0
from rayspec.models.distributed.shared_memory import SharedMemoryRanks

SOURCES = sorted(Path(native.__file__).parent.glob("*.[ch]"))
EXPORT = re.compile(r"^EXPORT_KERNEL\((\w+), (\w+)\);", re.MULTILINE)


def field_types(struct, code):
    """List a struct's fields as "pointer", "i64" or "double". A nested struct is replaced by its own fields."""
    body = re.search(rf"typedef struct \{{([^}}]*)\}} {struct};", code)[1]
    types = []
    for type_name, names in re.findall(r"(?:const )?(\w+) ([^;]+);", body):
        for name in names.split(","):
            if "*" in name:
                types.append("pointer")
            elif type_name in ("i64", "double"):
                types.append(type_name)
            else:
                types.extend(field_types(type_name, code))
    return types


def declared_arguments():
    """Map each kernel's name to the types of its arguments in C."""
    code = {source: re.sub(r"//.*", "", source.read_text()) for source in SOURCES}
    headers = "".join(text for source, text in code.items() if source.suffix == ".h")
    declared = {}
    for text in code.values():
        for kernel, struct in EXPORT.findall(text):
            declared[kernel] = field_types(struct, text + headers)
    return declared


def c_type(argument):
    if isinstance(argument, float):
        return "double"
    if isinstance(argument, int):
        return "i64"
    return "pointer"


def test_every_kernel_is_called_with_the_types_of_its_fields():
    calls = set()

    class NotingKernels(NativeKernels):
        def call(self, kernel, *arguments):
            calls.add((kernel, tuple(map(c_type, arguments))))
            super().call(kernel, *arguments)

    kernels = NotingKernels(1, packs=True)
    disagreements(kernels, Trial(torch.bfloat16, context=50))
    kernels.embed(kernels.weight(torch.ones(3, 4)), torch.tensor([2], dtype=torch.int32), 0, torch.empty(1, 4))
    kernels.weight(round_to_blocks(torch.ones(3, 4), Q8_0))
    kernels.copy(torch.ones(2, 4), torch.empty(2, 4))
    memory = kernels.zeros((kernels.member_bytes,), torch.uint8)
    ranks = SharedMemoryRanks(0, 1, kernels=kernels, memory=memory, seconds=10)
    ranks.sum(torch.ones(4))
    ranks.broadcast(b"message")

    assert calls == {(kernel, tuple(types)) for kernel, types in declared_arguments().items()}


@pytest.mark.parametrize("count", [4, 6, 24])
def test_a_call_with_the_wrong_number_of_arguments_is_refused(count):
    with pytest.raises(TypeError, match=f"rescale takes 5 arguments, and was given {count}"):
        NativeKernels(1).call("rescale", *[0] * count)
