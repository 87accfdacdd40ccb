"""The float32 entries of PyTorch's OpInfo database. A sample's tensors are the model's inputs."""

from typing import Any

import torch
from opinfo.expectations import UNINITIALIZED
from opinfo.samples import call_of, spread, tensors_in
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from export_zoo.subject import Subject

SAMPLES = 2
ENTRIES = {op.full_name: op for op in op_db if torch.float32 in op.supported_dtypes("cpu")}


class _Watch(TorchDispatchMode):
    draws = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_seeded = torch.Tag.nondeterministic_seeded in func.tags
        self.draws |= is_seeded and "attention" not in func.name()
        return func(*args, **(kwargs or {}))


class _Module(torch.nn.Module):
    """Both exporters get a module in eval mode, in which a dropout that is asked for is meant."""

    def __init__(self, function: Any) -> None:
        super().__init__()
        self.function = function

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.function(*tensors)


def _subject(op: Any, sample: Any) -> Subject | None:
    call = call_of(sample)

    def function(*tensors: torch.Tensor) -> Any:
        given = iter(tensors)
        args, kwargs = tree_map_only(torch.Tensor, lambda _: next(given), call)
        return op(*args, **kwargs)

    inputs = tensors_in(call)
    if any(x.layout != torch.strided for x in inputs):
        return None
    inputs = [x.clone(memory_format=torch.contiguous_format) for x in inputs]
    try:
        with _Watch() as watch:
            results = tensors_in(function(*map(torch.clone, inputs)))
    except (RuntimeError, IndexError, AssertionError):
        # as_strided reaches outside its copied input, and jiterator needs a GPU.
        return None
    if not any(x.layout == torch.strided and x.numel() for x in results):
        return None
    has_values = not watch.draws and op.name not in UNINITIALIZED
    return Subject(_Module(function).eval(), [(tuple(inputs), {})], has_values=has_values)


def subjects_of(name: str) -> list[Subject]:
    """Evenly spaced among the samples that have a dense result with elements."""
    torch.manual_seed(0)
    op = ENTRIES[name]
    subjects = (_subject(op, each) for each in spread(op.sample_inputs("cpu", torch.float32), 40))
    return list(spread(filter(None, subjects), SAMPLES))
