"""Runs every check that needs a GPU, and prints a table. It downloads nothing.

Run it from the root of a built checkout: PYTHONPATH=. python tools/check_gpu.py
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable

import torch
from timing import median_seconds

import torch_ort.eager

PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-k", "gpu or cuda and not host"]
PYTEST += ["--ignore", "test/test_libraries.py"]  # which needs downloads and more packages
MODELS = "test/test_models.py"
SANITIZED = ["test/test_first_expression.py", "test/test_fusion.py", "test/test_checks.py", MODELS]
BANDWIDTH_TARGET = 0.8

Outcome = tuple[bool, str]


def run(command: list[str], **settings: str) -> Outcome:
    result = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    output = result.stdout.strip() or result.stderr.strip()
    if result.returncode != 0:
        print(output[-4000:])
    return result.returncode == 0, output.rpartition("\n")[2]


def op_suite() -> Outcome:
    """Without tools/opsuite, whose set-up needs a network."""
    options = ["--executor", "cuda", "--dtype", "float32", "--test", "values", "--samples", "3"]
    command = [sys.executable, "-m", "op_suite", *options]
    return run(command, TORCH_TEST_DEVICES="torch_ort/device_plugin.py", PYTHONPATH=".:tools:test")


def sanitizer() -> Outcome:
    tool = shutil.which("compute-sanitizer")
    if tool is None:
        return False, "compute-sanitizer, from the CUDA Toolkit, is not on the PATH"
    return run([tool, "--error-exitcode=1", "--report-api-errors=no", *PYTEST, *SANITIZED])


def bytes_per_second(work: Callable[[], object], moved: int) -> float:
    repeats = 50

    def lap() -> None:
        for _ in range(repeats):
            work()
        torch.cuda.synchronize()

    lap()
    return moved * repeats / median_seconds(lap, 5)


def bandwidth() -> Outcome:
    source = torch.rand(16384, 8192, device="cuda") + 0.5
    target = torch.empty_like(source)
    a, b, c = (source.roll(shift, 1).to("ort") for shift in range(3))

    def fused() -> object:
        result = ((a + b) / c).argmax(-1)
        torch.ops.torch_ort.flush(0)  # launches it without waiting
        return result

    copying = bytes_per_second(lambda: target.copy_(source), 2 * source.nbytes)
    reading = bytes_per_second(fused, 3 * source.nbytes)
    detail = f"{reading / 1e12:.2f} TB/s, {reading / copying:.0%} of a copy's {copying / 1e12:.2f}"
    return reading >= BANDWIDTH_TARGET * copying, detail


CHECKS: dict[str, Callable[[], Outcome]] = {
    "ops, fusion, replay, compile": lambda: run([*PYTEST, "-n8", "--ignore", MODELS]),
    "models, float32 and bfloat16": lambda: run([*PYTEST, "-n4", MODELS]),
    "op suite, float32": op_suite,
    "add-div-argmax bandwidth": bandwidth,
    "compute-sanitizer": sanitizer,
}


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("These checks need a GPU, and PyTorch sees none.")
    print(f"{torch.cuda.get_device_name()}, executor {torch_ort.executor()}")
    all_passed = True
    for name, check in CHECKS.items():
        passed, detail = check()
        all_passed &= passed
        print(f"{name:<30}{'ok' if passed else 'FAILED':<8}{detail}", flush=True)
    sys.exit(not all_passed)


if __name__ == "__main__":
    main()
