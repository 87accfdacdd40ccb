"""What the CUDA executor would do in a steady step, which needs no GPU to find out.

The workloads run on cuda-host at their small sizes, in float32.
"""

import re
import subprocess
import sys
from pathlib import Path

from triton import knobs

import torch_ort.eager
from benchmark.workloads import WORKLOADS, Setup


def resource_use(cache: Path) -> list[tuple[str, int, int]]:
    """Each kernel that NVRTC made: its source, registers, and bytes of stack, spills included."""
    kernels = []
    for path in cache.rglob("*.cu"):
        source = path.read_text(encoding="utf-8")
        if source.startswith("// NVRTC"):
            command = [knobs.nvidia.cuobjdump.path, "-res-usage", str(path.with_suffix(".bin"))]
            report = subprocess.check_output(command, text=True)
            [(registers, stack)] = re.findall(r"REG:(\d+) STACK:(\d+)", report)
            kernels.append((source, int(registers), int(stack)))
    return kernels


def describe(workload: str, cache: Path) -> list[str]:
    torch_ort.set_device(0, "cuda-host", {"nvrtc": "sm_90"})
    step = WORKLOADS[workload].build(Setup("ort", "small"))
    for _ in range(2):
        torch_ort.reset_stats()
        step.run().cpu()
    stats, kernels = torch_ort.stats(), resource_use(cache)
    figures = (
        stats["ops_recorded"],
        stats["kernel_launches"],
        stats["library_calls"],
        round(stats["kernel_bytes"] / 2**20),
        len(kernels),
        max(registers for _, registers, _ in kernels),
        max(stack for _, _, stack in kernels),
    )
    return [f"{figure:,}" for figure in figures]


if __name__ == "__main__":
    print(*describe(sys.argv[1], Path(sys.argv[2])))
