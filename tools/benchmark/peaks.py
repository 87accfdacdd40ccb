"""The processor's peak rates, measured by loops of one instruction that are compiled for it."""

import shutil
import subprocess
from pathlib import Path

import torch

from benchmark.cache import cached
from benchmark.precisions import Unit

SOURCE = Path(__file__).with_suffix(".cpp")
COMPILER = "g++", "-std=c++17", "-O2", "-march=native", "-ffp-contract=fast", "-pthread"


def peak_rate(unit: Unit) -> float | None:
    """Operations or bytes a second, on PyTorch's number of threads.

    None if the processor lacks the unit, or there is no compiler.
    """
    if not shutil.which(COMPILER[0]):
        return None

    def write(path: Path) -> None:
        subprocess.run([*COMPILER, SOURCE, "-o", path], check=True)

    # The predefined macros name the compiler's version and the processor's instruction sets.
    target = subprocess.check_output([*COMPILER, "-dM", "-E", "-x", "c++", "-"], input=b"")
    program = cached("peaks", write, [], SOURCE.read_bytes(), target)
    return float(subprocess.check_output([program, unit, str(torch.get_num_threads())])) or None
