"""Tables, plots and the CPU's name, for the commands that report measurements."""

import platform
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil
from rich import box
from rich.console import Console
from rich.table import Table

from rayspec.errors import ConfigError
from rayspec.files.access import require_replaceable
from rayspec.files.cpu_info import cpu_features, cpu_field


def print_rows(columns: Sequence[tuple[str, str, str]], rows: Sequence[Mapping[str, Any]]) -> None:
    """Print a Markdown table. A column is a heading, a key and a format. Columns without any value are left out."""
    filled_keys = {key for row in rows for key, value in row.items() if value is not None}
    shown = [(heading, key, form) for heading, key, form in columns if key in filled_keys]
    table = Table(*(heading for heading, *_ in shown), box=box.MARKDOWN)
    for row in rows:
        table.add_row(*("" if row.get(key) is None else form.format(row[key]) for _, key, form in shown))
    Console(width=400, markup=False, highlight=False).print(table)


def require_plot_path(path: Path, mark: str) -> None:
    if path.suffix.lower() not in (".png", ".svg"):
        raise ConfigError(f"Cannot plot to {path}. Give a name that ends in .png or .svg.")
    require_replaceable(path, mark)


def save_plot(figure: Any, path: Path, mark: str) -> None:
    from matplotlib import rc_context

    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, dpi=110, metadata={"Title": mark})


def cpu_name() -> str:
    """Describe this CPU, as in "AMD EPYC, family 26, AVX-512, 2 cores"."""
    parts = [cpu_field("model name") or platform.processor()]

    family = cpu_field("cpu family")
    if family:
        parts.append(f"family {family}")

    features = cpu_features()
    if "avx512f" in features:
        parts.append("AVX-512")
    elif "avx2" in features:
        parts.append("AVX2")
    else:
        parts.append(platform.machine())

    parts.append(f"{psutil.cpu_count()} cores")
    return ", ".join(parts)
