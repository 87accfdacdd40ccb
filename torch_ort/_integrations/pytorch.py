"""The choices that PyTorch makes from its accelerator, which a claim would change for the worse."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from torch_ort._integrations.patching import after_import, around

_is_offered = False


def offer() -> None:
    """Lets libraries choose the device. Until then, it is used only where a program names it."""
    global _is_offered
    _is_offered = True


def is_offered() -> bool:
    return _is_offered


def default_collectives() -> str:
    return "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"


def _keep_a_default_backend(c10d: Any) -> None:
    @around(c10d.BackendConfig, "__init__")
    def _(initialize: Any, config: Any, backend: Any) -> None:
        initialize(config, default_collectives() if backend == c10d.Backend.UNDEFINED else backend)


def _uses_the_device(module: fx.GraphModule) -> bool:
    values = (node.meta.get("example_value") for node in module.graph.nodes)
    return any(isinstance(x, torch.Tensor) and x.device.type == "ort" for x in values)


def _stand_in_for_inductor(
    inductor: Any, settings: Any, module: fx.GraphModule, inputs: Sequence[Any], **keywords: Any
) -> Any:
    if not _uses_the_device(module):
        return inductor(settings, module, inputs, **keywords)
    from torch_ort.compiler import Compiler  # which takes seconds

    return Compiler()(module, inputs)


def register() -> None:
    around(torch.accelerator, "is_available")(lambda is_available: _is_offered and is_available())
    around(torch._TorchCompileInductorWrapper, "__call__")(_stand_in_for_inductor)
    after_import("torch.distributed.distributed_c10d", _keep_a_default_backend)
