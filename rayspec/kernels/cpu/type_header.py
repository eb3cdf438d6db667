"""Writes the table of weight types as a C header, so that Python and C share one definition."""

import enum

from rayspec.kernels.weight_types import TYPE_IDS, WEIGHT_TYPES, ActivationType, CpuLayout, ScaleType, WeightType

TYPE_HEADER_NAME = "weight_type_table.h"  # weight_types.h includes the header by this name.


def type_header() -> str:
    """Return the text of the header. weight_types.h shows an example."""
    rows = list(WEIGHT_TYPES.values())
    type_ids = [f"{_constant(row)} = {TYPE_IDS[row.name]}" for row in rows]
    traits = [f"[{_constant(row)}] = {{{_traits(row)}}}," for row in rows]
    panel_types = [f"X({_constant(row)}, {row.name})" for row in rows if row.cpu_layout is CpuLayout.PANELS]
    block_types = [f"X({_constant(row)})" for row in rows if row.is_block_type]

    lines = [
        _c_enum(ActivationType, prefix="ACTIVATIONS"),
        _c_enum(ScaleType, prefix="SCALES"),
        _c_enum(CpuLayout, prefix="LAYOUT"),
        f"enum WeightType {{ {', '.join(type_ids)}, NUM_WEIGHT_TYPES }};",
        f"#define WEIGHT_TRAITS_ROWS {' '.join(traits)}",
        f"#define FOR_EACH_PANEL_TYPE(X) {' '.join(panel_types)}",
        f"#define FOR_EACH_BLOCK_TYPE(X) {' '.join(block_types)}",
    ]
    return "\n".join(lines) + "\n"


def _constant(row: WeightType) -> str:
    return f"TYPE_{row.name.upper()}"


def _traits(row: WeightType) -> str:
    """Return the initialisers of one `WeightTraits` struct."""
    fields = {
        "bits": row.bits,
        "activation_type": row.activation_type,
        "scale_type": row.scale_type,
        "is_grouped": row.is_grouped,
        "has_zero_points": row.has_zero_points,
        "layout": row.cpu_layout,
    }
    if row.is_block_type:
        fields["zero_code"] = row.zero_code
        fields["max_code"] = row.max_code
        fields["has_minimums"] = row.has_minimums
        fields["scales_per_group"] = row.scales_per_group
        fields["has_levels"] = bool(row.levels)

    initialisers = [f".{name} = {int(value)}" for name, value in fields.items()]
    if row.levels:
        staged_levels = ", ".join(str(level + row.zero_code) for level in row.levels)
        initialisers.append(f".levels = {{{staged_levels}}}")
    return ", ".join(initialisers)


def _c_enum(members: type[enum.IntEnum], prefix: str) -> str:
    constants = ", ".join(f"{prefix}_{member.name} = {member.value}" for member in members)
    return f"enum {members.__name__} {{ {constants} }};"
