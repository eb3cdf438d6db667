import sys
import time

import torch

from rayspec.gpucheck.interpreter import use_interpreter


def main() -> int:
    if sys.argv[1:]:
        sys.exit("python -m rayspec.gpucheck takes no arguments. It checks and times the kernels on the first GPU.")
    began, on_gpu = time.perf_counter(), torch.cuda.is_available()
    if not on_gpu:
        use_interpreter()
    from rayspec.gpucheck import checks, timings

    device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
    print(
        torch.cuda.get_device_name()
        if on_gpu
        else "No GPU: Triton's interpreter runs toy sizes, and its times mean nothing."
    )
    failures = 0
    for name, problem in checks.run(device):
        print(f"{'FAILED' if problem else 'ok':6} {name}{f': {problem}' if problem else ''}", flush=True)
        failures += bool(problem)
    for line in timings.run(device):
        print(line, flush=True)
    print(f"{failures} failed, in {time.perf_counter() - began:.0f} s")
    return int(failures > 0)


sys.exit(main())
