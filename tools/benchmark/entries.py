"""Which contenders take part in a row, and why one that should is absent."""

from importlib import metadata

import torch
from packaging.version import Version

from benchmark.catalog import CATALOG
from benchmark.contenders import COMPILERS, OTHER_SIDES, OURS, Machine
from benchmark.precisions import FLOATS, Precision
from benchmark.record import Absence

PACKAGES = {
    "onnx": ["onnxruntime", "onnxscript"],
    "load_onnx": ["onnxruntime", "onnxscript"],
    "openvino": ["openvino", "nncf", "onnxscript"],
    "llama.cpp": ["llama-cpp-python", "gguf"],
    "zentorch": ["zentorch"],
}
# A release of zentorch has the version of the PyTorch that it was built for.
NEWEST_ZENTORCH = "2.14"


def installed(package: str) -> str | None:
    """Its version."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def enters(contender: str, name: str, precision: Precision, machine: Machine) -> bool:
    """Whether the contender is made for such work."""
    if contender in OTHER_SIDES:
        return name in OTHER_SIDES[contender]
    workload, is_cpu = CATALOG[name], machine.executor == "cpu"
    return {
        "inductor-graphs": machine.native == "cuda",
        "zentorch": is_cpu and not workload.trains,
        "onnx": is_cpu and workload.exports and precision != "bfloat16",
        "openvino": is_cpu and workload.exports,
        "llama.cpp": is_cpu and workload.generates,
        "load_onnx": is_cpu and workload.exports and precision not in FLOATS,
        "jit": workload.repeats_sizes,
    }.get(contender, True)


def is_slow_to_race(contender: str, name: str, precision: Precision) -> bool:
    """Compiling a language model is slow, and PyTorch widens torchao's weights at each call."""
    if contender in COMPILERS and CATALOG[name].generates:
        return True
    return precision not in FLOATS and contender in ("eager", *COMPILERS) and contender not in OURS


def _zentorch_has_no_build() -> bool:
    own, theirs = Version(torch.__version__).release[:2], installed("zentorch")
    return Version(theirs).release[:2] != own if theirs else own > Version(NEWEST_ZENTORCH).release


def absence(contender: str, name: str, precision: Precision) -> Absence | None:
    if contender == "zentorch" and _zentorch_has_no_build():
        return Absence("no build for this PyTorch")
    if not all(map(installed, PACKAGES.get(contender, []))):
        return Absence("not installed")
    uses_torchao = precision not in FLOATS and contender in ("eager", *COMPILERS)
    if uses_torchao and contender not in OURS and CATALOG[name].is_convolutional:
        return Absence("missing")
    return None
