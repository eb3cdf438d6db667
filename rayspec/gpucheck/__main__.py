import sys

import torch

from rayspec.gpucheck.interpreter import use_interpreter
from rayspec.gpucheck.report import Report

_SECONDS = 360  # after which a GPU starts nothing more, so that the whole takes under 8 minutes


def main() -> int:
    if sys.argv[1:]:
        sys.exit("python -m rayspec.gpucheck takes no arguments. It checks and times the kernels on the first GPU.")
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cpu":
        use_interpreter()
    from rayspec.gpucheck import kernel_checks, model_checks, timings

    report, skipped = Report(device), 0

    def is_late() -> bool:
        return device.type == "cuda" and report.seconds > _SECONDS

    def measure() -> None:
        for line in timings.run(device):
            report.write(line)
            if is_late():
                return report.write("The other timings were skipped for lack of time.")
        return None

    for name, check in *kernel_checks.checks(device), *model_checks.checks(device), ("the timings ran", measure):
        if is_late():
            skipped += 1
            report.write(f"skipped {name}: out of time. Run this again, as the compiled kernels are kept.")
        else:
            report.run(name, check)
    report.write(f"{report.failures} failed{f', {skipped} skipped' * bool(skipped)}, in {report.seconds:.0f} s")
    if report.path:
        print(f"The report is in {report.path}.")
    return int(report.failures + skipped > 0)


sys.exit(main())
