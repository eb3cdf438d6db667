"""`python -m rayspec.gpucheck` checks and times the kernels on the first GPU, or in Triton's interpreter."""

import sys
from functools import partial

import torch

from rayspec.gpucheck.interpreter import use_interpreter
from rayspec.gpucheck.report import Report

# On a GPU, nothing starts after this many seconds, so that the whole run takes under 8 minutes.
_LAST_START_SECONDS = 360


def main() -> int:
    if sys.argv[1:]:
        sys.exit("python -m rayspec.gpucheck takes no arguments. It checks and times the kernels on the first GPU.")

    device = torch.device("cuda", 0)
    if not torch.cuda.is_available():
        device = torch.device("cpu")
        use_interpreter()
    # These modules import triton, which must come after `use_interpreter`.
    from rayspec.gpucheck import kernel_checks, model_checks

    report = Report(device)
    checks = [*kernel_checks.checks(device), *model_checks.checks(device)]
    checks.append(("the timings ran", partial(_write_timings, report, device)))

    num_skipped = 0
    for name, check in checks:
        if _is_out_of_time(report, device):
            num_skipped += 1
            report.write(f"skipped {name}: out of time. Run this again, as the compiled kernels are kept.")
        else:
            report.run(name, check)

    summary = f"{report.failures} failed"
    if num_skipped:
        summary += f", {num_skipped} skipped"
    report.write(f"{summary}, in {report.seconds:.0f} s")
    if report.path:
        print(f"The report is in {report.path}.")
    return 1 if report.failures or num_skipped else 0


def _write_timings(report: Report, device: torch.device) -> None:
    from rayspec.gpucheck import timings

    for line in timings.run(device):
        report.write(line)
        if _is_out_of_time(report, device):
            report.write("The other timings were skipped for lack of time.")
            return


def _is_out_of_time(report: Report, device: torch.device) -> bool:
    return device.type == "cuda" and report.seconds > _LAST_START_SECONDS


sys.exit(main())
