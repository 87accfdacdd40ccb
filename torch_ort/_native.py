"""Loads the C++ library. Loading it claims nothing, and leaves plain PyTorch as it was."""

import functools
import importlib.util
import os
import pkgutil
from importlib.resources import files
from pathlib import Path

import torch

REBUILD = "pip install --no-build-isolation --force-reinstall --no-deps --no-cache-dir <its source>"


def _onnxruntime_library() -> Path:
    spec = importlib.util.find_spec("onnxruntime")
    if spec is not None and spec.origin is not None:
        for library in Path(spec.origin).parent.glob("capi/libonnxruntime.so.*"):
            return library
    raise ImportError(
        "torch_ort needs the library in ONNX Runtime's wheel: pip install onnxruntime"
    )


def _load() -> None:
    folder = files("torch_ort") / "lib"
    if not (folder / "libtorch_ort.so").is_file():
        raise ImportError("torch_ort's C++ library is not built; in a checkout, run tools/setup")
    built_for = (folder / "torch_version.txt").read_text(encoding="utf-8").strip()
    # The part after "+" names the CUDA build, which does not change PyTorch's ABI.
    if built_for.partition("+")[0] != torch.__version__.partition("+")[0]:
        raise ImportError(
            f"torch_ort was built for PyTorch {built_for}, but this is {torch.__version__}. "
            f"Go back with: pip install torch=={built_for.partition('+')[0]}\n"
            f"Or install a wheel for this version, or build it again with: {REBUILD}"
        )
    torch.ops.load_library(str(folder / "libtorch_ort.so"))
    torch.ops.torch_ort.set_onnxruntime_library(str(_onnxruntime_library()))


_load()
ops = torch.ops.torch_ort
classes = torch.classes.torch_ort


@functools.cache
def find_provider_plugins() -> None:
    """ONNX Runtime's plug-ins are packages whose names start alike."""
    for package in pkgutil.iter_modules():
        if package.name.startswith("onnxruntime_ep_"):
            ops.add_provider_library(importlib.import_module(package.name).get_library_path())


if "TORCH_ORT_EXECUTOR" in os.environ:
    find_provider_plugins()


def traits_on(device: torch.device, executor: str = "") -> dict[str, bool]:
    """Those of the executor that runs this device's graphs. runtime/executor.h explains them."""
    default = ops.executor(device.index) if device.type == "ort" else device.type
    return dict(ops.traits_of(executor or default))
