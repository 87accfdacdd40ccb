"""Traces a graph again, with each complex tensor as its real and its imaginary part."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from torch_ort._fx.segment import example_of, tensors_of
from torch_ort._private import tree_leaves, tree_map
from torch_ort._tracing.markers import onnx_node, template
from torch_ort._tracing.refusals import refusal
from torch_ort._tracing.tracer import to_graph

aten = torch.ops.aten


@dataclass
class Parts:
    re: Any
    im: Any

    def map(self, function: Callable[[Any], Any]) -> "Parts":
        return Parts(function(self.re), function(self.im))


def _parts(x: Any) -> Parts:
    if isinstance(x, Parts):
        return x
    return Parts(x, torch.zeros_like(x)) if isinstance(x, Tensor) else Parts(x.real, x.imag)


def _is_complex(x: Any) -> bool:
    return isinstance(x, Parts | complex)


def _product(times: Callable[[Any, Any], Any], a: Any, b: Any) -> Parts:
    if not _is_complex(a):
        return _parts(b).map(lambda part: times(a, part))
    if not _is_complex(b):
        return _parts(a).map(lambda part: times(part, b))
    x, y = _parts(a), _parts(b)
    return Parts(times(x.re, y.re) - times(x.im, y.im), times(x.re, y.im) + times(x.im, y.re))


def _divide(a: Any, b: Any) -> Parts:
    if not _is_complex(b):
        return _parts(a).map(lambda part: part / b)
    y = _parts(b)
    length = torch.hypot(y.re, y.im) if isinstance(b, Parts) else abs(b)  # its square may overflow
    return _product(operator.mul, a, Parts(y.re / length, -y.im / length)).map(lambda x: x / length)


def _add(a: Any, b: Any, alpha: Any = 1) -> Parts:
    x, y = _parts(a), _parts(b) if alpha == 1 else _product(operator.mul, _parts(b), alpha)
    return Parts(x.re + y.re, x.im + y.im)


def _polar(length: Tensor, angle: Tensor) -> Parts:
    return Parts(length * angle.cos(), length * angle.sin())


def _conjugate(x: Parts) -> Parts:
    return Parts(x.re, -x.im)


def _transform(x: Parts | Tensor, axis: int, is_halved: bool = False) -> Parts:
    """An unscaled forward transform along one axis."""
    signal = (torch.stack([x.re, x.im], -1) if isinstance(x, Parts) else x[..., None]).movedim(
        axis, -2
    )
    *batch, length, width = signal.shape
    rows, bins = math.prod(batch), length // 2 + 1 if is_halved else length
    operands = [signal.reshape(rows, length, width), None, torch.full((), 1)]
    like = template([rows, bins, 2], signal.dtype)
    [pairs] = onnx_node("DFT", operands, [like], onesided=int(is_halved))
    return Parts(*pairs.reshape(*batch, bins, 2).movedim(-2, axis).unbind(-1))


def _scaled(x: Parts, sizes: Sequence[Any], normalization: int) -> Parts:
    count = math.prod(sizes)
    return x.map(lambda part: part / count ** (normalization / 2)) if normalization else x


def _fft_c2c(x: Parts, dims: list[int], normalization: int, forward: bool) -> Parts:
    x = x if forward else _conjugate(x)
    for axis in dims:
        x = _transform(x, axis)
    return _scaled(x if forward else _conjugate(x), [x.re.size(i) for i in dims], normalization)


def _fft_r2c(x: Tensor, dims: list[int], normalization: int, onesided: bool) -> Parts:
    spectrum = _fft_c2c(_transform(x, dims[-1], onesided), dims[:-1], 0, True)
    return _scaled(spectrum, [x.size(axis) for axis in dims], normalization)


def _fft_c2r(x: Parts, dims: list[int], normalization: int, length: Any) -> Any:
    axis, half = dims[-1], _fft_c2c(x, dims[:-1], 0, False)
    steps = torch.arange(length)
    sources = torch.minimum(steps, length - steps)
    signs = torch.where(sources == steps, 1, -1).reshape(-1, *[1] * (half.re.dim() - axis - 1))
    whole = Parts(half.re.index_select(axis, sources), half.im.index_select(axis, sources) * signs)
    signal = _fft_c2c(whole, [axis], 0, False)
    return _scaled(signal, [signal.re.size(i) for i in dims], normalization).re


def _power(x: Parts, exponent: Any) -> Any:
    if isinstance(exponent, complex):
        return NotImplemented
    if exponent == 2:
        return _product(operator.mul, x, x)
    return _polar(torch.hypot(x.re, x.im) ** exponent, torch.atan2(x.im, x.re) * exponent)


def _convert(x: Any, dtype: torch.dtype | None = None, **_: Any) -> Any:
    z = _parts(x)
    if dtype is None or dtype.is_complex:
        return z.map(lambda part: part.to(dtype.to_real())) if dtype else z
    return (z.re != 0) | (z.im != 0) if dtype == torch.bool else z.re.to(dtype)


def _copy(x: Any, source: Any, *_: Any) -> Any:
    if not isinstance(x, Parts):
        return aten.copy(x, source.re)
    return Parts(aten.copy(x.re, _parts(source).re), aten.copy(x.im, _parts(source).im))


def _pad(x: Parts, pad: Any, value: Any = 0) -> Parts:
    fill = _parts(value)
    return Parts(aten.constant_pad_nd(x.re, pad, fill.re), aten.constant_pad_nd(x.im, pad, fill.im))


_FORMULAS: dict[Any, Callable[..., Any]] = {
    aten.view_as_complex: lambda x: Parts(*x.unbind(-1)),
    aten.view_as_real: lambda x: torch.stack([x.re, x.im], -1),
    aten.complex: lambda re, im: Parts(*torch.broadcast_tensors(re, im)),
    aten.polar: _polar,
    aten._to_copy: _convert,
    aten.copy: _copy,
    aten.constant_pad_nd: _pad,
    aten._conj: _conjugate,
    aten._conj_physical: _conjugate,
    aten.conj_physical: _conjugate,
    aten._neg_view: operator.neg,
    aten.add: _add,
    aten.sub: lambda a, b, alpha=1: _add(a, b, -alpha),
    aten.rsub: lambda a, b, alpha=1: _add(b, a, -alpha),
    aten.mul: lambda a, b: _product(operator.mul, a, b),
    aten.mm: lambda a, b: _product(torch.mm, a, b),
    aten.bmm: lambda a, b: _product(torch.bmm, a, b),
    aten.div: _divide,
    aten.reciprocal: lambda x: _divide(1, x),
    aten.abs: lambda x: torch.hypot(x.re, x.im),
    aten.angle: lambda x: torch.atan2(x.im, x.re),
    aten.exp: lambda x: _polar(x.re.exp(), x.im),
    aten.log: lambda x: Parts(torch.hypot(x.re, x.im).log(), torch.atan2(x.im, x.re)),
    aten.pow.Tensor_Scalar: _power,
    aten.where: lambda c, a, b: Parts(*(torch.where(c, *xs) for xs in _by_part(a, b))),
    aten.cat: lambda xs, dim=0: Parts(*(torch.cat(each, dim) for each in _by_part(*xs))),
    aten._fft_c2c: _fft_c2c,
    aten._fft_r2c: _fft_r2c,
    aten._fft_c2r: _fft_c2r,
}
# These, and all views, do the same to each part.
_PART_BY_PART = {
    *(aten.clone, aten.neg, aten.sum, aten.mean, aten.cumsum, aten.flip, aten.roll),
    *(aten.index, aten.index_select, aten.gather, aten._unsafe_view, aten.lift_fresh_copy),
    *(aten.slice_scatter, aten.select_scatter, aten.tril, aten.triu),
    *(aten.zeros, aten.zeros_like, aten.new_zeros, aten.empty, aten.empty_like),
}


def _by_part(*operands: Any) -> tuple[list[Any], list[Any]]:
    return [_parts(x).re for x in operands], [_parts(x).im for x in operands]


def _part_by_part(op: Any, args: Any, kwargs: Any) -> Any:
    def run(part: str) -> Any:
        def pick(x: Any) -> Any:
            if isinstance(x, torch.dtype):
                return x.to_real()
            return getattr(x, part) if isinstance(x, Parts) else x

        return op(*tree_map(pick, args), **tree_map(pick, dict(kwargs)))

    re, im = run("re"), run("im")
    return Parts(re, im) if isinstance(re, Tensor) else [*map(Parts, re, im)]


class _InParts(fx.Interpreter):
    line = ""  # of the user's code, from which the running node comes

    def run_node(self, node: fx.Node) -> Any:
        self.line = node.meta.get("stack_trace", "")
        if node.op == "get_attr":
            x = super().run_node(node)
            return Parts(*torch.view_as_real(x).unbind(-1)) if x.is_complex() else x
        tensors = [x for each in (node, *node.all_input_nodes) for x in tensors_of(each)]
        op: Any = node.target
        is_real = not any(x.is_complex() or x.is_neg() for x in tensors)
        if is_real or op is operator.getitem or node.op != "call_function":
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        family, result = op.overloadpacket, NotImplemented
        if not tensors_of(node):
            return op(*(x.re if isinstance(x, Parts) else x for x in args))
        if formula := _FORMULAS.get(op, _FORMULAS.get(family)):
            result = formula(*args, **kwargs)
        elif not any(x.is_complex() for x in tensors):
            result = op(*args, **kwargs)
        elif family in _PART_BY_PART or (op.is_view and op is not aten.view.dtype):
            result = _part_by_part(op, args, kwargs)
        if result is NotImplemented:
            raise refusal(node, "it has no formula in real numbers")
        example = example_of(node)
        if isinstance(result, Parts):  # a part may have been left narrower, or unbroadcast
            return result.map(
                lambda x: x.to(example.dtype.to_real()).expand(example.shape).contiguous()
            )
        return result


def in_real_numbers(
    inputs: list[fx.Node], outputs: list[fx.Node]
) -> tuple[list[fx.Node], list[fx.Node]]:
    graph = outputs[0].graph
    if not any(x.is_complex() for node in graph.nodes for x in tensors_of(node)):
        return inputs, outputs
    graph.eliminate_dead_code()
    assert graph.owning_module is not None
    interpreter = _InParts(graph.owning_module)
    interpreter.extra_traceback = False
    graph = to_graph(
        lambda tensors: interpreter.run(*tensors, enable_io_processing=False),
        [example_of(node) for node in inputs],
        lambda: interpreter.line,
    )
    return graph.find_nodes(op="placeholder"), tree_leaves(graph.output_node().args)
