"""The ways to run a workload: where its tensors are, and what wraps its model."""

import contextlib
import importlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmark.generation import TransformersGenerator
from benchmark.peers.exported import Exported, Runner, Runtime
from benchmark.precisions import FLOATS, GROUP_SIZE, Precision
from benchmark.workloads import Inputs, Setup, Size, Workload

# The device comes last, since claiming it ends training on CUDA tensors in that process.
LABELS = {
    "eager": "eager",
    "inductor": "Inductor",
    "inductor-graphs": "Inductor, reduce-overhead",
    "zentorch": "zentorch",
    "onnx": "ONNX Runtime",
    "openvino": "OpenVINO",
    "llama.cpp": "llama.cpp",
    "compile": 'backend="ort"',
    "load_onnx": "load_onnx",
    "device": '"ort" device',
    "jit": "jit",
}
OURS = ("compile", "load_onnx", "device", "jit")
PEERS = tuple(name for name in LABELS if name not in OURS)
INDUCTOR = ("inductor", "inductor-graphs")
COMPILERS = (*INDUCTOR, "zentorch", "compile")
# These take the model as a file, which is converted from the float32 weights.
CONVERTED = ("onnx", "openvino", "llama.cpp", "load_onnx")
# Each of these is the device with one option off its default, on the workloads that it bears on.
OTHER_SIDES = {
    "replays=fixed": ("llama_chat",),
    "thin_products=library": ("llama_chat",),
    "weights=plain": ("bert_infer", "resnet_infer"),
    "epilogues=library": ("resnet_infer",),
    "results=direct": ("resnet_train",),
    "attention=cudnn": ("bert_padded_train", "gpt2_train", "bert_train"),
    "recurrences=loop": ("lstm_train",),
}


def label_of(contender: str) -> str:
    return LABELS.get(contender) or f"{LABELS['device']}, {contender}"


@dataclass(frozen=True)
class Machine:
    native: str  # where eager PyTorch's tensors are
    executor: str
    size: Size
    is_dry: bool = False

    @staticmethod
    def at_hand() -> "Machine":
        return GPU if torch.cuda.is_available() else CPU

    @property
    def precision(self) -> Precision:
        """The one that is raced unless others are chosen."""
        return "bfloat16" if self.size == "full" else "float32"

    def has_room_for(self, gpu_gib: float) -> bool:
        if self.native != "cuda":
            return True
        return bool(gpu_gib * 2**30 <= 0.9 * torch.cuda.get_device_properties(0).total_memory)


GPU = Machine("cuda", "cuda", "full")
CPU = Machine("cpu", "cpu", "small")
EMULATED = Machine("cpu", "cuda-host", "tiny")
DRY = Machine("cpu", "cuda-host", "full", is_dry=True)


def _quantize_weights(model: Any, precision: Precision) -> None:
    """For PyTorch and its compilers: with torchao, which quantizes only linear layers."""
    from torchao import quantization

    if precision == "int8":
        config = quantization.Int8WeightOnlyConfig(set_inductor_config=False, version=2)
    else:
        int4 = torch.int4  # type: ignore[attr-defined]
        config = quantization.IntxWeightOnlyConfig(int4, quantization.PerGroup(GROUP_SIZE))
    quantization.quantize_(model, config)


def _quantize(model: Any, workload: Workload, precision: Any, device: str) -> None:
    import torch_ort

    def calibrate(model: Any) -> None:
        for inputs in workload.calibration():
            model(*(x.to(device) for x in inputs))

    torch_ort.quantize(model, precision, calibrate)


def _load_on_the_device(exported: Path, workload: Workload, precision: Precision) -> Runner:
    """The file that ONNX Runtime is raced on."""
    import torch_ort
    from benchmark.peers.onnx_runtime import file_for

    module = torch_ort.load_onnx(file_for(exported, workload, precision)).to("ort").eval()

    def run(inputs: Inputs) -> Inputs:
        results = module(*inputs)
        return results if isinstance(results, tuple) else [results]

    return run


def _converted(model: Any, contender: str, workload: Workload, precision: Precision) -> Any:
    if contender == "llama.cpp":
        from benchmark.peers.llama import LlamaGenerator

        return LlamaGenerator(model, precision)
    runtime: Runtime
    if contender == "onnx":
        from benchmark.peers.onnx_runtime import load as runtime
    elif contender == "openvino":
        from benchmark.peers.open_vino import load as runtime
    else:
        runtime = _load_on_the_device
    return Exported(model, runtime, workload, precision).run


def _compiled(model: Any, workload: Workload, **settings: Any) -> Any:
    if not workload.generates:
        return torch.compile(model, **settings)
    model.compile(**settings)  # `generate` would bypass a wrapper
    return model


def _jitted(model: Any, workload: Workload) -> Any:
    """With a static cache, `generate` replays its decoding step by itself."""
    import torch_ort

    jitted = torch_ort.jit(model)
    return TransformersGenerator(jitted, is_static=True) if workload.generates else jitted


@contextlib.contextmanager
def set_up(
    contender: str, workload: Workload, machine: Machine, precision: Precision
) -> Iterator[Setup]:
    """Every compiler freezes the weights in inference."""
    device, freezes = machine.native, not workload.trains
    options: dict[str, Any] = {"executor": machine.executor, "freeze": freezes}
    choice = {"run": "dry"} if machine.is_dry else {}
    if contender in OTHER_SIDES:
        option, value = contender.split("=")
        contender, choice = "device", {option: value}
    # In a dry run, the ops around a compiled graph must not compute either.
    if contender in ("device", "jit", "load_onnx") or machine.is_dry:
        import torch_ort.eager

        torch_ort.set_device(0, machine.executor, choice)
        device, options = "ort", {}
    if contender == "zentorch":
        importlib.import_module("zentorch")  # registers the backend
    compilers: dict[str, dict[str, Any]] = {
        "inductor": {},
        "inductor-graphs": {"mode": "reduce-overhead"},
        "zentorch": {"backend": "zentorch"},
        "compile": {"backend": "ort", "options": options},
    }

    def wrap(model: Any) -> Any:
        if contender in CONVERTED:
            return _converted(model, contender, workload, precision)
        if precision not in FLOATS and contender in OURS:
            _quantize(model, workload, precision, device)
        elif precision not in FLOATS:
            _quantize_weights(model, precision)
        if contender == "jit":
            return _jitted(model, workload)
        if contender in compilers:
            return _compiled(model, workload, **compilers[contender])
        return model

    half = precision == "bfloat16" and contender not in CONVERTED
    torch.compiler.reset()
    with torch._inductor.config.patch(freezing=freezes and contender in (*INDUCTOR, "zentorch")):
        yield Setup(device, machine.size, wrap, half)
