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


def resource_use(cache: Path) -> list[tuple[int, int]]:
    """The registers and the bytes of stack, spills included, of each kernel that NVRTC made."""
    sources = [path for path in cache.rglob("*.cu") if path.read_bytes().startswith(b"// NVRTC")]
    commands = (
        [knobs.nvidia.cuobjdump.path, "-res-usage", str(path.with_suffix(".bin"))]
        for path in sources
    )
    reports = "".join(subprocess.check_output(command, text=True) for command in commands)
    return [(int(a), int(b)) for a, b in re.findall(r"REG:(\d+) STACK:(\d+)", reports)]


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
        max(registers for registers, _ in kernels),
        max(stack for _, stack in kernels),
    )
    return [f"{figure:,}" for figure in figures]


if __name__ == "__main__":
    print(*describe(sys.argv[1], Path(sys.argv[2])))
