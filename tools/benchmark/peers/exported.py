"""Stands in for a model with a runtime that takes PyTorch's ONNX export of it."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from benchmark.cache import cached, fingerprint
from benchmark.precisions import Precision
from benchmark.workloads import Workload

Runner = Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]]
# Is given the float32 file.
Runtime = Callable[[Path, Workload, Precision], Runner]


class Exported(torch.nn.Module):
    """Exports its model at the first call of `run`, and from then on calls the runtime."""

    def __init__(
        self, model: Any, runtime: Runtime, workload: Workload, precision: Precision
    ) -> None:
        super().__init__()
        self.model, self.runtime = model, runtime
        self.workload, self.precision = workload, precision
        self.runner: Runner | None = None

    def forward(self, inputs: list[torch.Tensor]) -> Any:
        arguments, keywords = tree_unflatten(inputs, self.call)
        results, self.structure = tree_flatten(self.model(*arguments, **keywords))
        return results

    def run(self, *arguments: torch.Tensor, **keywords: torch.Tensor) -> Any:
        inputs, self.call = tree_flatten((arguments, keywords))
        if self.runner is None:
            path = self._export([x.cpu() for x in inputs])
            self.runner = self.runtime(path, self.workload, self.precision)
        return tree_unflatten(self.runner(inputs), self.structure)

    def _export(self, inputs: list[torch.Tensor]) -> Path:
        self.cpu().eval()
        for module in self.modules():
            # The export of PyTorch's fused attention checks for NaNs, which slows the peers.
            if choose := getattr(module, "set_attn_implementation", None):
                choose("eager")
        axes = {1: torch.export.Dim.DYNAMIC} if self.workload.new_steps else {}

        def write(path: Path) -> None:
            shapes = ([axes] * len(inputs),)
            torch.onnx.export(
                self, (inputs,), path, dynamic_shapes=shapes, external_data=False, verbose=False
            )

        # The answers are in the key, since they reflect settings that the weights do not.
        tensors = fingerprint([*self.state_dict().values(), *inputs, *self.forward(inputs)])
        code = inspect.getsource(getattr(self.model, "forward", self.model))
        packages = "torch", "onnxscript", "transformers"
        return cached("model.onnx", write, packages, tensors, code, axes)
