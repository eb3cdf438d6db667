"""Arranges weights in the layouts that the C kernels read. panels.h, k_blocks.h and quant_blocks.h explain them."""

import ctypes
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from rayspec.kernels.block_matrix import BlockMatrix
from rayspec.kernels.cpu.arguments import weight_fields
from rayspec.kernels.quantized import Quantized
from rayspec.kernels.weight import ArrangedGroups, Packing, Weight
from rayspec.kernels.weight_types import (
    BFLOAT16,
    BFLOAT16_A16,
    PACKED_BFLOAT16,
    PACKED_BFLOAT16_A16,
    TYPE_IDS,
    CpuLayout,
    ScaleType,
    WeightType,
)

# Each of these types has a form in 12 bits, which gives the same results.
_PACKED_FORMS = {BFLOAT16: PACKED_BFLOAT16, BFLOAT16_A16: PACKED_BFLOAT16_A16}

# A matrix is packed only if at most this fraction of its weights are outliers, since each outlier takes 8 bytes.
_MAX_OUTLIER_FRACTION = 0.01


@dataclass(slots=True, frozen=True, kw_only=True)
class WeightArranger:
    """Copies matrices into the layouts of one build of the C library, whose vector width decides their sizes."""

    library: ctypes.CDLL
    zeros: Callable[[tuple[int, ...], torch.dtype], Tensor]  # See `Kernels.zeros`.
    call: Callable[..., None]  # See `NativeKernels.call`.
    packs: bool

    def arrange(self, matrix: Tensor, weight_type: WeightType) -> Weight:
        """Arrange a matrix whose type has no groups. The weight has that type, or the type's packed form."""
        matrix = matrix.contiguous()

        if self.packs and weight_type in _PACKED_FORMS:
            packing = self._plan_packing(matrix)
            if packing is not None:
                return self._store_in_k_blocks(matrix, _PACKED_FORMS[weight_type], packing)

        if weight_type.cpu_layout is CpuLayout.K_BLOCKS:
            return self._store_in_k_blocks(matrix, weight_type, packing=None)
        return self._store_in_panels(matrix, weight_type)

    def arrange_quantized(self, matrix: Quantized) -> ArrangedGroups:
        """Arrange a matrix with equal groups in one plane: its codes are [panels, inputs, bytes of a step].

        The scales are [panels, groups, panel width]. So are the zero points, each stored as the offset -zero * scale.
        """
        weight_type = matrix.weight_type

        codes = self._split_into_panels(matrix.values)
        if weight_type.bits == 4:
            # A byte holds two output channels that are half a panel apart.
            low, high = codes.chunk(2, dim=2)
            codes = low | high << 4

        scales = self._split_into_panels(matrix.scales)
        if weight_type.scale_type is ScaleType.GROUP:
            scales = scales.float()

        data = self._copy_to_arena(codes)
        stored_scales = self._copy_to_arena(scales)
        offsets = None
        if matrix.zeros is not None:
            offsets = self._copy_to_arena(-scales * self._split_into_panels(matrix.zeros))
        return ArrangedGroups(data=data, scales=stored_scales, zeros=offsets)

    def arrange_blocks(self, matrix: BlockMatrix, weight: Weight) -> Weight:
        """Arrange a matrix of a block type, as bytes [panels, bytes of a panel]."""
        matrix = matrix.map(Tensor.contiguous)
        factors = (matrix.scales, matrix.offsets, matrix.group_scales, matrix.group_minimums)
        bytes_per_output = weight.width * matrix.weight_type.bits // 8
        bytes_per_output += sum(factor[0].nbytes for factor in factors if factor is not None)

        panel_width = self.library.get_panel_width()
        num_panels = -(-weight.outputs // panel_width)
        panels = self.zeros((num_panels, panel_width * bytes_per_output), torch.uint8)
        weight = dataclasses.replace(weight, data=panels)
        self.call("store_quant_blocks", *weight_fields(weight, integer_dot_inputs=1), matrix.codes, *factors)
        return weight

    def _store_in_panels(self, matrix: Tensor, weight_type: WeightType) -> Weight:
        type_id = TYPE_IDS[weight_type.name]
        outputs, inputs = matrix.shape

        inputs_per_step = self.library.get_inputs_per_step(type_id)
        padding = -inputs % inputs_per_step
        if padding:
            matrix = functional.pad(matrix, (0, padding))
        num_steps = matrix.shape[1] // inputs_per_step

        planes = self._allocate_planes(weight_type, outputs, num_steps).view(matrix.dtype)
        plane_bytes = planes[0].nbytes
        self.call("store_panels", matrix, planes, type_id, outputs, num_steps, plane_bytes)
        return Weight(weight_type=weight_type, data=planes, outputs=outputs, inputs=inputs)

    def _store_in_k_blocks(self, matrix: Tensor, weight_type: WeightType, packing: Packing | None) -> Weight:
        outputs, inputs = matrix.shape
        planes = self._allocate_planes(weight_type, outputs, inputs)
        weight = Weight(weight_type=weight_type, data=planes, outputs=outputs, inputs=inputs, packing=packing)
        self.call("store_k_blocks", *weight_fields(weight, integer_dot_inputs=1), matrix)
        return weight

    def _allocate_planes(self, weight_type: WeightType, outputs: int, num_steps: int) -> Tensor:
        """Return zeroed bytes [planes, bytes of a plane]."""
        type_id = TYPE_IDS[weight_type.name]
        num_planes = self.library.get_num_planes(type_id)
        plane_bytes = self.library.get_plane_bytes(type_id, outputs, num_steps)
        return self.zeros((num_planes, plane_bytes), torch.uint8)

    def _plan_packing(self, matrix: Tensor) -> Packing | None:
        """Make the panels' headers and the space for their outliers. Return None if there are too many outliers."""
        outputs, inputs = matrix.shape
        num_panels = -(-outputs // self.library.get_panel_width())
        headers = torch.empty(num_panels, 2, dtype=torch.int32)
        self.call("choose_windows", matrix, headers, outputs, inputs)

        # Each panel's list has its outliers, and one more entry that ends the list.
        list_lengths = headers[:, 0].long()
        num_entries = int(list_lengths.sum())
        if num_entries - num_panels > _MAX_OUTLIER_FRACTION * matrix.numel():
            return None

        list_starts = list_lengths.cumsum(0) - list_lengths
        headers[:, 0] = list_starts
        return Packing(headers=headers, outliers=self.zeros((num_entries, 2), torch.int32))

    def _split_into_panels(self, matrix: Tensor) -> Tensor:
        """Turn [outputs, columns] into [panels, columns, panel width]. The last panel is padded with zeros."""
        panel_width = self.library.get_panel_width()
        outputs, columns = matrix.shape
        padded = functional.pad(matrix, (0, 0, 0, -outputs % panel_width))
        return padded.view(-1, panel_width, columns).transpose(1, 2)

    def _copy_to_arena(self, tensor: Tensor) -> Tensor:
        return self.zeros(tensor.shape, tensor.dtype).copy_(tensor)
