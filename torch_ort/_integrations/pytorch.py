"""The choices that PyTorch makes from its accelerator, which a claim would change for the worse."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from torch_ort._private import FAST_PATH_DEVICE_CHECK, InductorBackend, choosing_loss_precision
from torch_ort._support.patching import around


def _uses_the_device(module: fx.GraphModule) -> bool:
    values = (node.meta.get("example_value") for node in module.graph.nodes)
    return any(isinstance(x, torch.Tensor) and x.device.type == "ort" for x in values)


def _choose_as_for_the_cpu(
    choose: Any,
    options: Any,
    /,
    num_batches: int,
    in_features: int,
    num_classes: int,
    dtype: torch.dtype,
    device: torch.device | None = None,
    prob_target: bool = False,
) -> Any:
    """On a device that PyTorch does not know, it would sum a loss in the input's half type."""
    if device is not None and device.type == "ort":
        device = torch.device("cpu")
    return choose(options, num_batches, in_features, num_classes, dtype, device, prob_target)


def _takes_fast_path(check: Any, x: torch.Tensor | None) -> Any:
    """`nn.MultiheadAttention` takes nested tensors only on its fast path, so that is open to them
    and to its weights. A dense batch stays on the other path, whose ops have rules."""
    if x is not None and x.device.type == "ort":
        return x.is_nested or x.dim() < 3
    return check(x)


def register(backend: Callable[[fx.GraphModule, Sequence[Any]], Any]) -> None:
    """`backend` compiles in Inductor's place the graphs that use the device."""
    for owner, name in choosing_loss_precision():
        around(owner, name)(_choose_as_for_the_cpu)
    around(torch.nn.modules.activation, FAST_PATH_DEVICE_CHECK)(_takes_fast_path)

    @around(InductorBackend, "__call__")
    def compile_graph(
        inductor: Any, settings: Any, /, model_: fx.GraphModule, inputs_: Any, **keywords: Any
    ) -> Any:
        if _uses_the_device(model_):
            return backend(model_, inputs_)
        return inductor(settings, model_, inputs_, **keywords)
