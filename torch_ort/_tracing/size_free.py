"""Formulas that hold at every size, for the functions whose own would tie a trace to the example's.

Those read a size as a plain number, or switch algorithms at some size. A formula is used only for a
call that has a dynamic size, and returns NotImplemented for one that it leaves to PyTorch.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_ort._private import tree_leaves, without_dispatch_modes

_FEW_COORDINATES = 8


def _is_dynamic(*sizes: Any) -> bool:
    return any(isinstance(size, torch.SymInt) for size in sizes)


def _hints(sizes: Sequence[Any]) -> list[Any]:
    """The example's sizes, with None for one that depends on values."""
    return [n.node.hint if isinstance(n, torch.SymInt) else n for n in sizes]


def _positions(count: Any) -> Tensor:
    return torch.arange(count, dtype=torch.float64)


def _made(x: Tensor, dtype: Any = None, requires_grad: bool = False, **_: Any) -> Tensor:
    """`x` with the options that every factory function takes."""
    x = x.to(dtype or torch.get_default_dtype())
    return x.requires_grad_() if requires_grad else x


def _evenly_spaced(start: Any, end: Any, steps: Any, dtype: torch.dtype) -> Tensor:
    """Each half counts from its own end, so that both ends are exact."""
    first, last = (
        (x if isinstance(x, Tensor) else torch.scalar_tensor(x, dtype=torch.float64))
        .to(dtype)
        .double()
        for x in (start, end)
    )
    count, ahead = torch.scalar_tensor(steps, dtype=torch.float64), _positions(steps)
    step, behind = (last - first) / (count - 1).clamp(min=1), count - 1 - ahead
    is_early = (ahead < behind) | (ahead == 0)
    return torch.where(is_early, first + step * ahead, last - step * behind)


def _linspace(start: Any, end: Any, steps: Any, dtype: Any = None, **options: Any) -> Any:
    dtype = dtype or torch.get_default_dtype()
    if not _is_dynamic(steps) or dtype.is_complex:
        return NotImplemented
    return _made(_evenly_spaced(start, end, steps, dtype), dtype, **options)


def _logspace(start: Any, end: Any, steps: Any, base: float = 10.0, **options: Any) -> Any:
    if not _is_dynamic(steps):
        return NotImplemented
    return _made(base ** _evenly_spaced(start, end, steps, torch.float64), **options)


def _window(curve: Callable[..., Tensor], *names: str) -> Callable[..., Any]:
    """`curve` takes positions from 0 to 1, and the parameters that have these names."""

    def window(window_length: Any, periodic: bool = True, *given: float, **options: Any) -> Any:
        if not _is_dynamic(window_length):
            return NotImplemented
        named = {name: options.pop(name) for name in names if name in options}
        count = torch.scalar_tensor(window_length, dtype=torch.float64)
        values = curve(_positions(window_length) / (count - int(not periodic)), *given, **named)
        return _made(torch.where(count == 1, 1.0, values), **options)

    return window


def _hamming(x: Tensor, alpha: float = 0.54, beta: float = 0.46) -> Tensor:
    return alpha - beta * torch.cos(2 * math.pi * x)


def _blackman(x: Tensor) -> Tensor:
    return _hamming(x, 0.42, 0.5) + 0.08 * torch.cos(4 * math.pi * x)


def _fftfreq(n: Any, d: Any = 1.0, **options: Any) -> Any:
    if not _is_dynamic(n):
        return NotImplemented
    return _made(((torch.arange(n) + n // 2) % n - n // 2).double() / n / d, **options)


def _rfftfreq(n: Any, d: Any = 1.0, **options: Any) -> Any:
    return _made(_positions(n // 2 + 1) / n / d, **options) if _is_dynamic(n) else NotImplemented


def _triangle(is_lower: bool, row: Any, col: Any, offset: Any = 0, **options: Any) -> Any:
    if not _is_dynamic(row, col, offset):
        return NotImplemented
    diagonals = torch.arange(col) - torch.arange(row)[:, None]
    is_inside = diagonals <= offset if is_lower else diagonals >= offset
    return is_inside.nonzero().t().to(options.get("dtype") or torch.int64)


def _affine_grid(theta: Tensor, size: Sequence[Any], align_corners: bool | None = None) -> Any:
    if not _is_dynamic(*size) or theta.shape[1:] != (len(size) - 2, len(size) - 1):
        return NotImplemented
    grid = theta[:, :, -1].reshape(-1, *[1] * (len(size) - 2), len(size) - 2)
    for axis, length in enumerate(reversed(size[2:])):
        # A single pixel is at 0 either way.
        span = torch.scalar_tensor(length, dtype=torch.float64) - int(bool(align_corners))
        line = ((2 * _positions(length) + 1 - length) / span.clamp(min=1)).to(theta.dtype)
        column = theta[:, :, axis].reshape(-1, *[1] * (len(size) - 2), len(size) - 2)
        grid = grid + column * line.view(-1, *[1] * (axis + 1))
    return grid


def _cdist(
    x1: Tensor,
    x2: Tensor,
    p: float = 2.0,
    compute_mode: str = "use_mm_for_euclid_dist_if_necessary",
) -> Any:
    """Above 25 rows PyTorch switches to a matrix product, which saves memory and loses digits. In
    float64 the product has enough of them for any number of rows."""
    if p != 2 or not compute_mode.endswith("if_necessary") or min(x1.dim(), x2.dim()) < 2:
        return NotImplemented
    if not _is_dynamic(x1.size(-2), x2.size(-2)):
        return NotImplemented
    is_narrow = statically_known_true(x1.size(-1) <= _FEW_COORDINATES)
    if is_narrow or (x1.dtype, x2.dtype) != (torch.float32, torch.float32):
        return torch.cdist(x1, x2, p, "donot_use_mm_for_euclid_dist")
    return torch.cdist(x1.double(), x2.double(), p, "use_mm_for_euclid_dist").float()


def _multi_dot(tensors: Sequence[Tensor]) -> Any:
    """PyTorch orders the products by their cost. This takes the order for the example's sizes."""
    if len(tensors) < 2 or any(x.dim() != 2 for x in tensors[1:-1]):
        return NotImplemented
    inner = [x.size(0) for x in tensors[1:]]
    sizes = [math.prod(tensors[0].shape[:-1]), *inner, math.prod(tensors[-1].shape[1:])]
    hints = [n or 1 for n in _hints(sizes)]

    @functools.cache
    def cheapest(start: int, end: int) -> tuple[int, int]:
        """The cost of multiplying `tensors[start:end]`, and where the last product splits them."""
        costs = (
            (cheapest(start, i)[0] + cheapest(i, end)[0] + hints[start] * hints[i] * hints[end], i)
            for i in range(start + 1, end)
        )
        return min(costs, default=(0, start))

    def product(start: int, end: int) -> Tensor:
        split = cheapest(start, end)[1]
        return tensors[start] if split == start else product(start, split) @ product(split, end)

    return product(0, len(tensors))


def _reshape(input: Tensor, *given: Any, **named: Any) -> Any:
    """PyTorch compares sizes to find out whether it must copy. This asks only of the example's."""
    shape = tree_leaves((given, named))
    sizes, strides, wanted = map(_hints, (input.shape, input.stride(), shape))
    if not all(isinstance(n, int) for n in (*sizes, *strides, *wanted)):
        return NotImplemented
    with without_dispatch_modes(), contextlib.suppress(RuntimeError, ValueError):
        torch.empty_strided(sizes, strides, device="meta").view(wanted)
        return NotImplemented
    return input.clone(memory_format=torch.contiguous_format).view(shape)


def _kron(input: Tensor, other: Tensor) -> Tensor:
    rank = max(input.dim(), other.dim())
    a, b = ([1] * (rank - x.dim()) + [*x.shape] for x in (input, other))
    blocks = input.reshape([k for n in a for k in (n, 1)])
    within = other.reshape([k for n in b for k in (1, n)])
    return (blocks * within).reshape([m * n for m, n in zip(a, b, strict=True)])


def _vander(x: Tensor, N: Any = None, increasing: bool = False) -> Any:
    if x.dim() != 1 or x.is_complex():
        return NotImplemented
    powers = torch.arange(x.size(0) if N is None else N)
    return x[:, None] ** (powers if increasing else powers.flip(0))


def _take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Any:
    if dim is None:
        return input.flatten().gather(0, indices.flatten())
    if input.dim() != indices.dim() or input.dim() == 0:
        return NotImplemented
    a, b = input.movedim(dim, -1), indices.movedim(dim, -1)
    rest = torch.broadcast_shapes(a.shape[:-1], b.shape[:-1])
    b = torch.where(b < 0, b + a.size(-1), b)
    return a.expand(*rest, -1).gather(-1, b.expand(*rest, -1)).movedim(-1, dim)


def _one_hot(input: Tensor, num_classes: Any = -1) -> Any:
    if not _is_dynamic(num_classes):
        return NotImplemented
    return input.new_zeros(*input.shape, num_classes).scatter(-1, input[..., None], 1)


def _unravel_index(indices: Tensor, shape: Any) -> Any:
    if not isinstance(shape, Sequence) or not _is_dynamic(*shape):
        return NotImplemented
    return tuple(indices // math.prod(shape[i + 1 :]) % n for i, n in enumerate(shape))


def _fill_diagonal(x: Tensor, fill_value: Any, wrap: bool = False) -> Any:
    if x.dim() != 2 or wrap:
        return NotImplemented
    return x.masked_fill_(torch.arange(x.size(0))[:, None] == torch.arange(x.size(1)), fill_value)


def _tensor_split(input: Tensor, sections: Any = None, dim: int = 0, **others: Any) -> Any:
    """PyTorch asks of each part whether it gets one of the remaining elements."""
    if others or not isinstance(sections, int) or sections < 1 or not _is_dynamic(input.size(dim)):
        return NotImplemented
    lengths = [(input.size(dim) + sections - 1 - i) // sections for i in range(sections)]
    return torch.ops.aten.split_with_sizes(input, lengths, dim)


def _global_pool(reduce: Callable[..., Tensor], rank: int) -> Callable[..., Any]:
    """For a window that is as large as the input, as in `F.max_pool1d(x, x.size(2))`."""

    def pool(input: Tensor, kernel_size: Any, stride: Any = None, *rest: Any, **named: Any) -> Any:
        window = [*kernel_size] if isinstance(kernel_size, Sequence) else [kernel_size] * rank
        options = [*enumerate(rest), *named.items()]
        is_plain = all(x == 1 if name == "dilation" else not x for name, x in options)
        if not _is_dynamic(*window) or not is_plain or tuple(window) != input.shape[-rank:]:
            return NotImplemented
        return reduce(input, [*range(-rank, 0)], keepdim=True)

    return pool


def _largest(x: Tensor, axes: Sequence[int], keepdim: bool) -> Tensor:
    """Unlike `amax`, it sends the gradient to one element, as pooling does."""
    for axis in reversed(axes):
        x = x.max(axis, keepdim).values
    return x


def _adaptive_avg_pool1d(input: Tensor, output_size: Any) -> Any:
    [length] = output_size if isinstance(output_size, Sequence) else [output_size]
    if not _is_dynamic(length):
        return NotImplemented
    return F.adaptive_avg_pool2d(input.unsqueeze(-2), (1, length)).squeeze(-2)


_FORMULAS: dict[Any, Callable[..., Any]] = {
    torch.linspace: _linspace,
    torch.logspace: _logspace,
    torch.hann_window: _window(lambda x: _hamming(x, 0.5, 0.5)),
    torch.hamming_window: _window(_hamming, "alpha", "beta"),
    torch.blackman_window: _window(_blackman),
    torch.bartlett_window: _window(lambda x: 1 - (2 * x - 1).abs()),
    torch.fft.fftfreq: _fftfreq,
    torch.fft.rfftfreq: _rfftfreq,
    torch.tril_indices: functools.partial(_triangle, True),
    torch.triu_indices: functools.partial(_triangle, False),
    F.affine_grid: _affine_grid,
    torch.cdist: _cdist,
    torch.linalg.multi_dot: _multi_dot,
    **dict.fromkeys((torch.kron, Tensor.kron), _kron),
    **dict.fromkeys((torch.reshape, Tensor.reshape), _reshape),
    torch.vander: _vander,
    **dict.fromkeys((torch.take_along_dim, Tensor.take_along_dim), _take_along_dim),
    F.adaptive_avg_pool1d: _adaptive_avg_pool1d,
    F.one_hot: _one_hot,
    torch.unravel_index: _unravel_index,
    Tensor.fill_diagonal_: _fill_diagonal,
    **dict.fromkeys((torch.tensor_split, Tensor.tensor_split), _tensor_split),
    **{getattr(F, f"avg_pool{n}d"): _global_pool(torch.mean, n) for n in (1, 2, 3)},
    **{getattr(F, f"max_pool{n}d"): _global_pool(_largest, n) for n in (1, 2, 3)},
}


def size_free(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The result of a call by its formula, or NotImplemented."""
    if func not in _FORMULAS or kwargs.get("out") is not None:
        return NotImplemented
    given = (x.shape if isinstance(x, Tensor) else x for x in tree_leaves((args, kwargs)))
    if not _is_dynamic(*(n for x in given for n in (x if isinstance(x, torch.Size) else [x]))):
        return NotImplemented
    return _FORMULAS[func](*args, **{name: x for name, x in kwargs.items() if name != "out"})
