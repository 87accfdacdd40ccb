"""Quantized layers. Each is a subclass of the layer that it was, and has `codes` and `scales` in
place of its weight."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_ort._quantization import ops
from torch_ort._quantization.rounding import INT4_BLOCK
from torch_ort._quantization.stand_in import StandIn, refuse_change

CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
_STORED = "codes", "scales"


class Quantized(nn.Module):
    float_class: type[nn.Module]
    codes: Tensor
    scales: Tensor
    like: Tensor  # it is empty, and follows the model's dtype where the scales have another
    scheme: str
    weight_shape: tuple[int, ...]
    tied_to: "Quantized | None"  # the layer that has its codes, which is no submodule of this one

    @property
    def weight(self) -> Tensor:
        owner = self.tied_to or self
        if torch.compiler.is_compiling() or type(owner.codes) is not Tensor:
            return self.dequantize()
        like = torch.empty(self.weight_shape, dtype=owner.typed().dtype, device="meta")
        return StandIn.of(self.dequantize, like, owner.codes.device)

    def to_float(self) -> None:
        """Turns back into the layer that it was, with a weight of its own."""
        weight = nn.Parameter(self.dequantize().contiguous())
        for name, _ in list(self.named_buffers(recurse=False, remove_duplicate=False)):
            if name in ("codes", "scales", "like", "input_scale", "input_zero"):
                delattr(self, name)
        del self.scheme, self.weight_shape, self.tied_to
        self.__class__ = self.float_class  # type: ignore[assignment]
        self.register_parameter("weight", weight)

    def typed(self) -> Tensor:
        """A tensor with the dtype and the device that the float weight would have."""
        return self.like if self.scheme == "int4" else self.scales

    def coded(self) -> ops.CodedWeight:
        owner = self.tied_to or self
        if self.scheme == "int4":
            return ops.CodedWeight(owner.codes, owner.scales, None, "uint4", INT4_BLOCK)
        return ops.CodedWeight(owner.codes.flatten(1), owner.scales, None, "int8", 0)

    def dequantize(self) -> Tensor:
        rows = self.coded().dequantize().to((self.tied_to or self).typed().dtype)
        return self.from_rows(rows)

    def from_rows(self, rows: Tensor) -> Tensor:
        return rows[:, : self.weight_shape[1]]

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [super().extra_repr(), self.scheme]))

    def __setattr__(self, name: str, value: Any) -> None:
        refuse_change() if name == "weight" else super().__setattr__(name, value)

    # The owner of a tied weight may have been replaced, or not have been copied into this model.
    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        if self.tied_to:
            self.tied_to._apply(fn, recurse=False)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if owner := self.tied_to:
            saved = (
                x.untyped_storage() for name, x in destination.items() if name.endswith("codes")
            )
            if not any(x is owner.codes.untyped_storage() for x in saved):
                destination.update({prefix + name: getattr(owner, name) for name in _STORED})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any, **named: Any) -> None:
        if self.tied_to and all(prefix + name in state_dict for name in _STORED):
            self.tied_to.load_state_dict(
                {x: state_dict.pop(prefix + x) for x in _STORED}, strict=False
            )
        super()._load_from_state_dict(state_dict, prefix, *rest, **named)

    def __reduce_ex__(self, _protocol: Any) -> Any:
        return _empty_layer, (self.float_class,), self.__getstate__()


class _Product(Quantized):
    bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        weight = self.coded()
        if input.size(-1) != self.features():
            raise RuntimeError(
                f"a quantized layer takes {self.features()} features, "
                f"but its input has the sizes {list(input.shape)}"
            )
        return ops.linear(input, weight, self.bias, may_round=True)

    def features(self) -> int:
        return self.weight_shape[1]


class _TransposedProduct(_Product):
    """Transformers' `Conv1D`, as in GPT-2."""

    def features(self) -> int:
        return self.weight_shape[0]

    def from_rows(self, rows: Tensor) -> Tensor:
        return rows[:, : self.features()].t()


class _Lookup(Quantized):
    def forward(self, input: Tensor) -> Tensor:
        codes, scales, *_ = self.coded()
        return F.embedding(input, codes) * F.embedding(input, scales)


class _Convolution(Quantized):
    input_scale: Tensor
    input_zero: Tensor
    bias: Tensor | None
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    def forward(self, input: Tensor) -> Tensor:
        axes, window = len(self.stride), (self.stride, self.padding, self.dilation)
        if input.dim() == axes + 1:
            return _Convolution.forward(self, input[None])[0]
        if torch.is_grad_enabled() and input.requires_grad:  # integers would have no gradient
            return torch.convolution(input, self.dequantize(), self.bias, *window, False, [0], 1)
        owner, scale = self.tied_to or self, self.input_scale.float()
        steps = ((input.float() * scale.reciprocal()).round() + self.input_zero).clamp(0, 255)
        x = steps.int().to(torch.uint8)  # straight from floats, it would go through int64
        sums = ops.integer_convolution(x, owner.codes, self.input_zero, *window)
        y = sums * (owner.scales * scale).view(-1, *[1] * axes)
        y = y if self.bias is None else y + self.bias.view(-1, *[1] * axes)
        return y.to(ops.result_dtype(input))

    def from_rows(self, rows: Tensor) -> Tensor:
        return rows.view(self.weight_shape)


def is_transposed(kind: type) -> bool:
    return (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")


def base_of(kind: type) -> Any:
    """The class of PyTorch's or Transformers' that says what a layer does with its weight."""
    known = nn.Linear, nn.Embedding, *CONVOLUTIONS
    return next((x for x in kind.__mro__ if x in known or is_transposed(x)), None)


@functools.cache
def quantized_class(kind: type[nn.Module]) -> type[Quantized]:
    """In a subclass, such as an embedding with a scale, `super().forward` becomes ours."""
    base = base_of(kind)
    forwards: dict[Any, type] = {nn.Linear: _Product, nn.Embedding: _Lookup}
    forward = _Convolution if base in CONVOLUTIONS else forwards.get(base, _TransposedProduct)
    bases = (forward, kind) if kind is base else (kind, quantized_class(base))
    return type(f"Quantized{kind.__name__}", bases, {"float_class": kind, "__module__": __name__})


def _empty_layer(kind: Any) -> Quantized:
    return object.__new__(quantized_class(kind))
