"""Gives another library's op, on the device, the autocast that it has on cpu or cuda."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_ort._native import ops
from torch_ort._private import (
    OpOverload,
    TorchDispatchMode,
    schema_of,
    tree_leaves,
    tree_map_only,
    without_device_autocast,
    without_dispatch_modes,
)

Dtypes = tuple[torch.dtype, ...]
_libraries: dict[str, torch.library.Library] = {}


@dataclass(frozen=True)
class _Casts:
    arguments: Dtypes
    results: tuple[torch.dtype | None, ...]  # None for one that stays as the op made it


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def _cast(tree: Any, dtypes: Sequence[torch.dtype | None]) -> Any:
    remaining = iter(dtypes)

    def cast(x: torch.Tensor) -> torch.Tensor:
        dtype = next(remaining, None)
        return x.to(dtype) if dtype is not None and x.is_floating_point() else x

    return tree_map_only(torch.Tensor, cast, tree)


class _Probe(TorchDispatchMode):
    """Stands in for the op's kernel. It returns a dtype that no autocast rule would cast to."""

    MARK = torch.complex128

    def __init__(self, op: OpOverload) -> None:
        super().__init__()
        self._op = op
        self.seen: Dtypes = ()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not self._op:
            tensors = _tensors(args)
            if tensors and tensors[0].dtype == self.MARK and "dtype" in (kwargs or {}):
                return tensors[0].real.to(kwargs["dtype"])  # without a warning about the rest
            return func(*args, **(kwargs or {}))
        tensors = _tensors((args, kwargs))
        self.seen = tuple(x.dtype for x in tensors)
        mark = tensors[0].new_empty(0, dtype=self.MARK)
        kinds = {"Tensor": mark, "Optional[Tensor]": mark, "List[Tensor]": [], "bool": False}
        results = tuple(kinds.get(str(each.type), 0) for each in schema_of(func).returns)
        return results[0] if len(results) == 1 else results or None


def _observe(op: OpOverload, call: Any, native: str, dtype: torch.dtype) -> _Casts:
    """Runs the library's own rule on tensors without elements."""
    with without_dispatch_modes(), torch.no_grad(), torch.autocast(native, dtype):
        args, kwargs = tree_map_only(
            torch.Tensor, lambda x: torch.empty((0,) * x.dim(), dtype=x.dtype, device=native), call
        )
        with _Probe(op) as probe:
            results = _tensors(op(*args, **kwargs))
    return _Casts(probe.seen, tuple(None if x.dtype == probe.MARK else x.dtype for x in results))


def _autocast(op: OpOverload, known: dict[Any, _Casts], *args: Any, **kwargs: Any) -> Any:
    tensors = _tensors((args, kwargs))
    index = next((x.device.index for x in tensors if x.device.type == "ort"), 0)
    dtype = torch.get_autocast_dtype("ort")
    key = (index, dtype, *(x.dtype for x in tensors))
    with without_device_autocast():
        if key not in known:
            with without_dispatch_modes():
                native = ops.memory_device(index).type
            known[key] = _observe(op, (args, kwargs), native, dtype)
        args, kwargs = _cast((args, kwargs), known[key].arguments)
        return _cast(op(*args, **kwargs), known[key].results)


def adopt(qualified_name: str, overload: str) -> None:
    """backend/device/autocast.cpp calls this when it first meets such an op."""
    namespace, name = qualified_name.split("::")
    op = getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")
    if namespace not in _libraries:
        _libraries[namespace] = torch.library.Library(namespace, "IMPL")
    kernel = functools.partial(_autocast, op, {})
    _libraries[namespace].impl(op, kernel, "AutocastPrivateUse1", allow_override=True)
