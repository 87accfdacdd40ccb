"""What eager PyTorch answers in float32, and how much arithmetic a step takes."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmark.answers import BFLOAT16, FLOAT32, Run
from benchmark.catalog import CATALOG
from benchmark.job import Job
from benchmark.precisions import Precision
from benchmark.workloads import WORKLOADS, Setup, Size

NUDGES = {"float32": FLOAT32.nudge, "bfloat16": BFLOAT16.nudge}


@dataclass(frozen=True)
class Baseline:
    answer: NDArray[np.float32] | None  # training has none
    flops: float  # of the products and convolutions in a step
    # The error that nudging the weights by a precision's rounding error causes. A deep network of
    # random weights can make percents of that.
    noise: dict[Precision, float] = field(default_factory=dict)

    def error_of(self, answer: torch.Tensor) -> float:
        """As a share of the norm of float32's answer."""
        expected = torch.tensor(self.answer)
        if answer.shape != expected.shape:
            return math.inf
        return float((answer.float() - expected).norm() / expected.norm())


def _convolution_backward_flops(
    gradient: Sequence[int], _input: object, weight: Sequence[int], *rest: Any, **_: object
) -> int:
    """PyTorch's own formula counts a grouped convolution's weight gradient as a dense one."""
    wanted = sum(rest[-1][:2])
    return 2 * math.prod(gradient) * math.prod(weight[1:]) * int(wanted)


def compute(name: str, size: Size, precisions: Sequence[Precision] = ()) -> Iterator[Baseline]:
    step = CATALOG[name].build(Setup("cpu", size))
    answer = None if step.answer is None else step.answer().float().numpy()
    formulas = {torch.ops.aten.convolution_backward: _convolution_backward_flops}
    # The counter has no formulas for the CPU's fused attention and LSTM.
    with (
        sdpa_kernel(SDPBackend.MATH),
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        FlopCounterMode(display=False, custom_mapping=formulas) as counter,
    ):
        step.run()
    baseline = Baseline(answer, counter.get_total_flops())
    if name in WORKLOADS and answer is not None:
        for precision in (each for each in precisions if each in NUDGES):
            nudged = Run(WORKLOADS[name], Setup("cpu", size), NUDGES[precision]).step
            assert nudged.answer is not None
            baseline.noise[precision] = baseline.error_of(nudged.answer())
    yield baseline


def baseline_of(name: str, size: Size, precisions: Sequence[Precision], seconds: float) -> Baseline:
    with contextlib.closing(Job(functools.partial(compute, name, size, precisions))) as job:
        baseline: Baseline = job.receive(seconds)
    return baseline
