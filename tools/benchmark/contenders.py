"""The ways to run a workload: where its tensors are, and what wraps its model."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from benchmark.workloads import WORKLOADS, Setup, Size, Workload, Wrap

# The device comes last, since claiming it ends training on CUDA tensors in that process.
LABELS = {
    "eager": "eager",
    "inductor": "Inductor",
    "inductor-graphs": "Inductor, reduce-overhead",
    "onnx": "ONNX Runtime session",
    "compile": 'backend="ort"',
    "device": '"ort" device',
}
OURS = ("compile", "device")
# Each of these is the device with one option off its default, on the workloads that it bears on.
OTHER_SIDES = {
    "replays=fixed": ("llama_chat",),
    "thin_products=library": ("llama_chat",),
    "weights=plain": ("bert_infer", "resnet_infer"),
    "epilogues=library": ("resnet_infer",),
    "results=direct": ("resnet_train",),
    "masked_attention=cudnn": ("bert_padded_train",),
    "recurrences=cudnn": ("lstm_train",),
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

    def has_room_for(self, gpu_gib: float) -> bool:
        if self.native != "cuda":
            return True
        return bool(gpu_gib * 2**30 <= 0.9 * torch.cuda.get_device_properties(0).total_memory)

    def can_run(self, contender: str, workload: Workload) -> bool:
        if contender in OTHER_SIDES:
            return any(WORKLOADS[name] is workload for name in OTHER_SIDES[contender])
        if contender == "onnx":
            return self.native == "cpu" and workload.exports
        return contender != "inductor-graphs" or self.native == "cuda"


GPU = Machine("cuda", "cuda", "full")
CPU = Machine("cpu", "cpu", "small")
EMULATED = Machine("cpu", "cuda-host", "tiny")
DRY = Machine("cpu", "cuda-host", "full", is_dry=True)


class Exported(torch.nn.Module):
    """Exports its model at the first call, and from then on runs a stock InferenceSession."""

    def __init__(self, model: Any, has_new_lengths: bool) -> None:
        super().__init__()
        self.model, self.has_new_lengths = model, has_new_lengths
        self.session: Any = None

    def forward(self, inputs: list[torch.Tensor]) -> Any:
        arguments, keywords = tree_unflatten(inputs, self.call)
        results, self.structure = tree_flatten(self.model(*arguments, **keywords))
        return results

    def run(self, *arguments: torch.Tensor, **keywords: torch.Tensor) -> Any:
        import onnxruntime

        inputs, self.call = tree_flatten((arguments, keywords))
        if self.session is None:
            axes = {1: torch.export.Dim.DYNAMIC} if self.has_new_lengths else {}
            program = torch.onnx.export(
                self.eval(), (inputs,), dynamic_shapes=([axes] * len(inputs),), verbose=False
            )
            assert program is not None
            self.forward(inputs)
            self.session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
            self.names = [each.name for each in self.session.get_inputs()]
        feeds = {name: x.numpy() for name, x in zip(self.names, inputs, strict=True)}
        return tree_unflatten(map(torch.from_numpy, self.session.run(None, feeds)), self.structure)


@contextlib.contextmanager
def set_up(contender: str, workload: Workload, machine: Machine, half: bool) -> Iterator[Setup]:
    """Both compilers freeze the weights in inference."""
    device, freezes = machine.native, not workload.trains
    options: dict[str, Any] = {"executor": machine.executor, "freeze": freezes}
    choice = {"run": "dry"} if machine.is_dry else {}
    if contender in OTHER_SIDES:
        option, value = contender.split("=")
        contender, choice = "device", {option: value}
    # In a dry run, the ops around a compiled graph must not compute either.
    if contender == "device" or machine.is_dry:
        import torch_ort.eager

        torch_ort.set_device(0, machine.executor, choice)
        device, options = "ort", {}
    wrappers: dict[str, Wrap] = {
        "eager": lambda model: model,
        "inductor": torch.compile,
        "inductor-graphs": functools.partial(torch.compile, mode="reduce-overhead"),
        "onnx": lambda model: Exported(model, workload.new_steps > 0).run,
        "compile": functools.partial(torch.compile, backend="ort", options=options),
        "device": lambda model: model,
    }
    torch.compiler.reset()
    with torch._inductor.config.patch(freezing=freezes and contender.startswith("inductor")):
        yield Setup(device, machine.size, wrappers[contender], half)
