"""Prints the results, and writes them to a file that a user can send us."""

import logging
import platform
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import torch

from rayspec.kernels.parity import one_line
from rayspec.protocol.version import __version__

logger = logging.getLogger("rayspec")

# A check is a name, and a function that returns the problem that it finds, or None.
Check = tuple[str, Callable[[], str | None]]


class Report:
    def __init__(self, device: torch.device) -> None:
        self.failures = 0
        self.path: Path | None = Path(time.strftime("rayspec-gpucheck-%Y%m%d-%H%M%S.txt"))
        self._began = time.perf_counter()
        self.write(f"rayspec {__version__} gpucheck, report version 1")
        self.write(f"Python {platform.python_version()}, torch {torch.__version__}, triton {version('triton')}")
        if device.type != "cuda":
            self.write("No GPU: Triton's interpreter runs toy sizes, and its times mean nothing.")
            return
        card = torch.cuda.get_device_properties(device)
        size = f"{card.multi_processor_count} SMs, {card.total_memory / 1e9:.0f} GB"
        self.write(
            f"{torch.cuda.device_count()} x {card.name}: sm_{card.major}{card.minor}, {size}, CUDA {torch.version.cuda}"
        )

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._began

    def run(self, name: str, check: Callable[[], str | None]) -> None:
        began = self.seconds
        torch.manual_seed(0)
        try:
            problem = check()
        except Exception as error:  # The other checks should still run.
            logger.exception("The check raised an error")
            problem = one_line(error, 1000)

        name += f" ({self.seconds - began:.0f} s)"
        if problem:
            self.failures += 1
            self.write(f"FAILED {name}: {problem}")
        else:
            self.write(f"ok     {name}")

    def write(self, line: str) -> None:
        """Add a line at once, so that the report survives a crash."""
        print(line, flush=True)
        if self.path:
            try:
                with self.path.open("a", encoding="utf-8") as file:
                    print(line, file=file)
            except OSError as error:
                logger.warning("The report cannot be written here (%s). Copy this output instead.", error)
                self.path = None
