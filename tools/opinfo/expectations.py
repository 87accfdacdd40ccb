"""What cannot be compared with the CPU, and what is known to fail."""

from typing import NamedTuple

UNINITIALIZED = {
    "empty",
    "empty_like",
    "empty_permuted",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
}

# Ops that may name any of several equal elements, with the position and the default of `dim`.
ANY_OF_EQUALS = {
    "argsort": (1, -1),
    "kthvalue": (2, -1),
    "median": (1, None),
    "mode": (1, -1),
    "nanmedian": (1, None),
    "sort": (1, -1),
    "topk": (2, -1),
}


class KnownFailure(NamedTuple):
    entry: str
    tests: str  # names without "test_", separated by spaces
    dtypes: str | None  # likewise; None for all
    cause: str


CPU_CANNOT_RESIZE = "The CPU's kernel raises for an empty `out`, which the device resizes."

# Each must fail. One that passes is reported as a failure.
KNOWN_FAILURES = [
    KnownFailure("normal", "forms", None, CPU_CANNOT_RESIZE),
    KnownFailure("normal.number_mean", "forms", None, CPU_CANNOT_RESIZE),
    KnownFailure(
        "nn.functional.avg_pool3d",
        "forms",
        "float64",
        "The CPU's kernel ignores the strides of `out`.",
    ),
]

# On the cpu executor.
KNOWN_CPU_FAILURES = [
    KnownFailure(
        "linalg.householder_product",
        "gradients",
        "float32",
        "One ill-conditioned sample is 9e-6 off. Over random ones, the error is that of the CPU.",
    ),
]

NO_CUDA_KERNEL = "PyTorch has no CUDA kernel for it."
OTHER_STRIDES = "PyTorch's CUDA kernel lays its result out in another way."
OTHER_SIGNS = "PyTorch's CUDA kernel picks other signs for the singular vectors."
ONE_DRIVER = "PyTorch's CUDA kernel has only the driver `gels`."

# On the cuda executor, these fall back to a kernel that does not do as the CPU's does.
KNOWN_GPU_FAILURES = [
    KnownFailure(entry, "values", "float32", cause)
    for cause, entries in {
        NO_CUDA_KERNEL: "histogram histogramdd",
        OTHER_STRIDES: "fft.hfftn fft.rfft2 fft.rfftn linalg.eig",
        OTHER_SIGNS: "svd linalg.svd",
        ONE_DRIVER: "linalg.lstsq linalg.lstsq.grad_oriented",
    }.items()
    for entry in entries.split()
]
