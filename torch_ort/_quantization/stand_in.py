"""The `weight` of a quantized layer, for code that looks at it or computes with it."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from torch_ort._private import DisableTorchFunction, schema_of, tensor_without_memory, tree_map_only

aten = torch.ops.aten
_VIEWS = (
    aten.alias,
    aten.detach,
    aten.permute,
    aten.select,
    aten.slice,
    aten.t,
    aten.transpose,
    aten.view,
)


def refuse_change(*_: Any) -> NoReturn:
    raise RuntimeError(
        "the weight of a quantized layer cannot be changed. "
        "Change it, or merge an adapter into it, before torch_ort.quantize()"
    )


class StandIn(Tensor):
    """It has the float weight's sizes and dtype. An op that reads it gets it dequantized."""

    compute: Callable[[], Tensor]
    data = property(lambda self: self, refuse_change)

    @staticmethod
    def of(compute: Callable[[], Tensor], like: Tensor, device: torch.device) -> "StandIn":
        stand_in: StandIn = tensor_without_memory(StandIn, like, device)
        stand_in.compute = compute
        return stand_in

    def tolist(self) -> Any:
        return self.compute().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.compute().numpy(force=force)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.compute())

    @classmethod
    def __torch_function__(
        cls, function: Any, _types: Any, positional: Any = (), named: Any = None
    ) -> Any:
        """Having this keeps `nn.TransformerEncoderLayer` off its path for float weights."""
        with DisableTorchFunction():
            return function(*positional, **(named or {}))

    @classmethod
    def __torch_dispatch__(
        cls, op: Any, _types: Any, positional: Any = (), named: Any = None
    ) -> Any:
        named, formals = named or {}, schema_of(op).arguments
        given = dict(zip((x.name for x in formals), positional, strict=False)) | named
        for formal in formals:
            if formal.alias_info and formal.alias_info.is_write:
                tree_map_only(StandIn, refuse_change, given.get(formal.name))
        if op.overloadpacket in _VIEWS:  # which must refuse writes too
            whole, rest = positional[0], positional[1:]
            like = op(torch.empty(whole.shape, dtype=whole.dtype, device="meta"), *rest, **named)
            return cls.of(
                lambda: op(whole.compute().contiguous(), *rest, **named), like, whole.device
            )
        positional, named = tree_map_only(StandIn, lambda x: x.compute(), (positional, named))
        return op(*positional, **named)
