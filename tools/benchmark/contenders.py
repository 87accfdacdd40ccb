"""The ways to run a workload: where its tensors are, and what wraps its model."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

Wrap = Callable[[Any], Any]


class Exported(torch.nn.Module):
    """Exports its model at the first call, and from then on runs a stock InferenceSession."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.session: Any = None

    def forward(self, *inputs: torch.Tensor) -> Any:
        results, self.structure = tree_flatten(self.model(*inputs))
        return results

    def run(self, *inputs: torch.Tensor) -> Any:
        import onnxruntime

        if self.session is None:
            program = torch.onnx.export(self.eval(), inputs, verbose=False)
            assert program is not None
            self.forward(*inputs)
            self.session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
        names = [each.name for each in self.session.get_inputs()]
        feeds = {name: x.numpy() for name, x in zip(names, tree_leaves(inputs), strict=True)}
        return tree_unflatten(map(torch.from_numpy, self.session.run(None, feeds)), self.structure)


def set_up(contender: str, native: str) -> tuple[str, Wrap]:
    """The device and the wrapper."""
    if contender == "device":
        import torch_ort.eager  # noqa: F401
    wrappers: dict[str, Wrap] = {
        "eager": lambda model: model,
        "inductor": torch.compile,
        "inductor-graphs": functools.partial(torch.compile, mode="reduce-overhead"),
        "device": lambda model: model,
        "compile": functools.partial(torch.compile, backend="ort"),
        "onnx": lambda model: Exported(model).run,
    }
    return "ort" if contender == "device" else native, wrappers[contender]
