"""What export does with each call of a PyTorch function while it traces."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ort._diagnostics.explain import user_line
from torch_ort._export import control_flow, detection
from torch_ort._export.layers import LAYERS
from torch_ort._fx.attention import multi_head_attention
from torch_ort._private import (
    DisableTorchFunction,
    is_transformed,
    module_of,
    op_name,
    pack_padded_sequence,
    tree_map_only,
    without_dispatch_modes,
    write_count,
)
from torch_ort._support.thread_patches import replaced
from torch_ort._tracing.decisions import Decisions
from torch_ort._tracing.markers import Stored, onnx_node
from torch_ort._tracing.steering import Steering

_CPU = torch.device("cpu")
_ATTENTION = F.scaled_dot_product_attention
_CALL_SCRIPT = torch.ScriptMethod.__call__
_READS = {
    Tensor.item,
    Tensor.tolist,
    Tensor.__bool__,
    Tensor.__int__,
    Tensor.__float__,
    Tensor.__index__,
}
# The names of the chance of dropping and of the switch, after the input.
_DROPOUTS: dict[Any, tuple[str, ...]] = {
    **dict.fromkeys((F.dropout, F.dropout1d, F.dropout2d, F.dropout3d), ("p", "training")),
    **dict.fromkeys((F.alpha_dropout, F.feature_alpha_dropout), ("p", "training")),
    torch.dropout: ("p", "train"),
}


def _refuse_packing(*_: Any) -> Any:
    raise NotImplementedError(
        f"the packed sequence at {user_line()} cannot be exported; pass the padded one"
    )


def _drops(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if func is _ATTENTION:
        return bool(args[4] if len(args) > 4 else kwargs.get("dropout_p"))
    names = _DROPOUTS.get(func, ())
    given = dict(zip(names, args[1:], strict=False)) | kwargs
    return bool(names) and all(given.get(name) for name in names)


class _Caller(torch.nn.Module):
    """A module that has another's state, and calls a function."""

    def __init__(self, owner: torch.nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.owner, self.forward = owner, function


class ExportSteering(Steering):
    """Each real tensor that the code touches is traced as a stand-in, and is never copied."""

    def __init__(self, module: torch.nn.Module, opset: int, decisions: Decisions) -> None:
        super().__init__(decisions)
        self._replacements = {
            **LAYERS,
            pack_padded_sequence: _refuse_packing,
            Tensor.cuda: lambda x, *_, **__: x,
            # By name, since torchvision need not be installed.
            "torchvision::nms": detection.nms,
            # From opset 22 on, ONNX Runtime has no kernel for RoiAlign.
            "torchvision::roi_align": detection.roi_align
            if opset < 22
            else detection.sample_regions,
        }
        self._may_drop = not any(each.training for each in module.modules())
        self._names = {id(x): n for n, x in (*module.named_parameters(), *module.named_buffers())}
        self.stored: list[Stored] = []
        self._indices: dict[int, tuple[int, Tensor]] = {}
        self._stand_ins: dict[int, Tensor] = {}
        self._updated: set[int] = set()  # the ids of real tensors, from earlier calls

    def _patches(self) -> Iterator[contextlib.AbstractContextManager[Any]]:
        yield from super()._patches()
        yield replaced(torch.ScriptMethod, "__call__", lambda *x, **y: self._script(*x, **y))
        yield detection.without_branches()

    def _script(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        """TorchScript reads its weights in C++, so they are swapped for their stand-ins."""
        caller = _Caller(module_of(method), functools.partial(_CALL_SCRIPT, method))
        state = {name: self.current(x) for name, x in caller.state_dict(keep_vars=True).items()}
        args, kwargs = tree_map_only(Tensor, self.current, (args, kwargs))
        with (
            self.decisions.recording(False),  # TorchScript cannot compute with a dynamic size
            torch.jit.optimized_execution(False),
            # While exporting, PyTorch calls the method's Python source, and passes `self` twice.
            replaced(torch.compiler, "is_exporting", lambda: False),
        ):
            return torch.func.functional_call(caller, state, args, kwargs, tie_weights=False)

    def updated(self) -> list[Tensor]:
        """The real tensors that the code may write to when it is not traced. A batch norm leaves
        no sign on its statistics, so every vector counts."""
        self.restart()
        return [self._indices[key][1] for key in self._updated]

    def restart(self) -> None:
        self._updated.update(
            key
            for key, x in self._stand_ins.items()
            if write_count(x) or x.dim() == 1 or id(x) in self._successors
        )
        self._stand_ins.clear()

    def operand(self, x: Any) -> Any:
        if isinstance(x, torch.device):
            return x if x.type == "meta" else _CPU
        if torch.nn.parameter.is_lazy(x):
            raise ValueError(f"the lazy module at {user_line()} has no weights yet; call it first")
        if type(x) not in (Tensor, torch.nn.Parameter) or x.layout != torch.strided:
            return x
        if is_transformed(x):
            raise NotImplementedError(
                f"the code at {user_line()} uses torch.func, which cannot be exported"
            )
        if id(x) not in self._stand_ins:
            self._stand_ins[id(x)] = self._stand_in(x)
        return self._stand_ins[id(x)]

    def _stand_in(self, x: Tensor) -> Tensor:
        with without_dispatch_modes(), DisableTorchFunction():
            data = torch.view_as_real(x.detach().resolve_conj()) if x.is_complex() else x.detach()
            is_learned = x.requires_grad
            is_frozen = isinstance(x, torch.nn.Parameter) and not is_learned
        if id(x) not in self._indices:
            self._indices[id(x)] = len(self.stored), x  # which keeps its id from being reused
            name = self._names.get(id(x), "constant")
            self.stored.append(Stored(name, data, is_learned, is_frozen))
        order = sorted(range(data.dim()), key=data.stride().__getitem__, reverse=True)
        like = torch.empty([data.size(axis) for axis in order], dtype=data.dtype, device=_CPU)
        if not data.is_contiguous():
            like = like.permute([order.index(axis) for axis in range(data.dim())])
        elif order != sorted(order):
            like = like.view(data.shape)
        [traced] = onnx_node("Stored", [], [like], index=self._indices[id(x)][0])
        return torch.view_as_complex(traced) if x.is_complex() else traced

    def _is_recorded(self, func: Any) -> bool:
        return (op_name(func) or func) not in self._replacements and super()._is_recorded(func)

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self._may_drop and _drops(func, args, kwargs):
            raise ValueError(
                f"the dropout at {user_line()} would be random in the model; "
                "call eval() on the module first"
            )
        if func in _READS and (real := self._unchanged(args[0])) is not None:
            with without_dispatch_modes(), DisableTorchFunction():
                return func(real)
        if isinstance(kwargs.get("device"), str) and kwargs["device"] != "meta":
            kwargs["device"] = _CPU
        if func is Tensor.to and len(args) > 1 and isinstance(args[1], str):
            args = (args[0], _CPU, *args[2:])
        if whole := self._nested(func):
            with self:
                return whole(*args, **kwargs)
        layer = self._replacements.get(op_name(func) or func)
        result = layer(*args, **kwargs) if layer else NotImplemented
        return super().call(func, args, kwargs) if result is NotImplemented else result

    def _unchanged(self, traced: Tensor) -> Tensor | None:
        """The real tensor that this one stands for, unless the code has written to it."""
        for key, stand_in in self._stand_ins.items():
            if stand_in is traced and write_count(traced) == 0:
                return self._indices[key][1]
        return None

    @staticmethod
    def _nested(func: Any) -> Callable[..., Any] | None:
        """These call other functions, which are steered too."""
        if func is torch.ops.higher_order.cond:
            return control_flow.cond
        if func is torch.ops.higher_order.while_loop:
            return control_flow.while_loop
        return multi_head_attention if func is F.multi_head_attention_forward else None
