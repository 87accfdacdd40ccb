"""Runs a call on the CPU and on the device, and compares all that a user could observe."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.testing._comparison import default_tolerances
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from opinfo.expectations import ANY_OF_EQUALS, UNINITIALIZED
from opinfo.samples import Call, Function, copy_call, in_double_precision, tensors_in

_is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]

# How many times the CPU's own distance from float64 a result may be from it.
ROUNDING_ALLOWANCE = 4


@dataclass
class Observation:
    error: Exception | None = None
    results: list[Any] = field(default_factory=list)  # copied to the CPU
    arguments: list[Any] = field(default_factory=list)  # after the call
    layouts: list[Any] = field(default_factory=list)
    is_sequence: bool = False


def layout_of(x: Any, earlier: list[Tensor]) -> dict[str, list[int]] | None:
    """The strides that matter, and the argument or earlier result whose memory it shares."""
    if x.layout != torch.strided or x.numel() == 0:
        return None
    strides = [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]
    aliased = [i for i, other in enumerate(earlier) if _is_alias(x, other)]
    return {"strides": strides, "aliases": aliased}


def observe(op: Any, function: Function, call: Call, device: str) -> Observation:
    args, kwargs = copy_call(op, call, device)
    arguments = tensors_in((args, kwargs))

    def read(x: Any) -> Any:
        return x.detach().cpu() if isinstance(x, torch.Tensor) else x

    try:
        returned = function(*args, **kwargs)
        results = [read(x) for x in tree_leaves(returned)]
    except Exception as error:
        return Observation(error)
    tensors = tensors_in(returned)
    layouts = [layout_of(x, arguments + tensors[:i]) for i, x in enumerate(tensors)]
    is_sequence = isinstance(returned, tuple | list)
    return Observation(None, results, [read(x) for x in arguments], layouts, is_sequence)


class DrawWatcher(TorchDispatchMode):
    """The entries put the generator back as it was, so only a look at each op shows a draw."""

    drew = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = torch.get_rng_state()
        result = func(*args, **(kwargs or {}))
        self.drew |= not torch.equal(torch.get_rng_state(), before)
        return result


def draws_random_numbers(op: Any, function: Function, call: Call) -> bool:
    watcher = DrawWatcher()
    with watcher:
        observe(op, function, call, "cpu")
    return watcher.drew


def is_as_exact(actual: Any, expected: Any, exact: Any) -> bool:
    """Whether `actual` differs from the float64 result by little more than the CPU's does."""
    if not (isinstance(actual, torch.Tensor) and exact.dtype in (torch.float64, torch.complex128)):
        return False
    rtol, atol = default_tolerances(actual)
    rounded = exact.to(actual.dtype)
    finite = rounded.isfinite() & expected.isfinite()
    noise = (expected.to(exact.dtype) - exact)[finite].abs()
    atol += ROUNDING_ALLOWANCE * (noise.max().item() if noise.numel() else 0)
    near_exact = torch.isclose(actual.to(exact.dtype), exact, rtol, atol, equal_nan=True)
    same = torch.isclose(actual, expected, rtol, atol, equal_nan=True) & ~finite
    return bool((near_exact | same | (actual == rounded)).all())


def assert_same_values(
    test: Any, op: Any, function: Function, call: Call, actual: Any, expected: Any
) -> None:
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        try:
            test.assertEqual(ours, theirs, exact_dtype=True)
        except AssertionError:
            # The device draws other numbers than the CPU. test_random.py checks distributions.
            if draws_random_numbers(op, function, call):
                return
            exact = observe(op, function, in_double_precision(call), "cpu")
            values = exact.results + exact.arguments
            if not (values and is_as_exact(ours, theirs, values[index])):
                raise
            test.used_float64 = True


def assert_same_elements_picked(test: Any, op: Any, call: Call, actual: Any, expected: Any) -> None:
    """The indices are distinct, and name elements that equal those of the CPU's indices."""
    args, kwargs = call
    position, default = ANY_OF_EQUALS[op.name]
    dim = args[position] if len(args) > position else kwargs.get("dim", default)
    x, ours, theirs = torch.atleast_1d(args[0], actual, expected)
    if ours.dim() < x.dim():
        ours, theirs = ours.unsqueeze(dim), theirs.unsqueeze(dim)
    test.assertEqual(x.gather(dim, ours), x.gather(dim, theirs), atol=0, rtol=0)
    test.assertTrue(bool((ours.sort(dim).values.diff(dim=dim) != 0).all()))


def assert_like_cpu(
    test: Any, op: Any, function: Function, call: Call, device: str, *, check_layout: bool = True
) -> None:
    expected = observe(op, function, call, "cpu")
    actual = observe(op, function, call, device)
    if expected.error is not None:
        test.assertIsInstance(actual.error, type(expected.error), f"the CPU says {expected.error}")
        return
    if actual.error is not None:
        raise actual.error

    def describe(results: list[Any]) -> Any:
        return [(x.dtype, x.shape) if isinstance(x, torch.Tensor) else type(x) for x in results]

    assert describe(actual.results) == describe(expected.results), (
        f"got {describe(actual.results)}, and the CPU {describe(expected.results)}"
    )
    assert not check_layout or actual.layouts == expected.layouts, (
        f"got {actual.layouts}, and the CPU {expected.layouts}"
    )
    if op.full_name in UNINITIALIZED:
        return
    has_indices = len(actual.results) == (1 if op.name == "argsort" else 2)
    if op.name in ANY_OF_EQUALS and has_indices and not call[1].get("stable"):
        assert_same_elements_picked(test, op, call, actual.results[-1], expected.results[-1])
        test.assertEqual(actual.results[:-1], expected.results[:-1])
        return
    ours, theirs = actual.results + actual.arguments, expected.results + expected.arguments
    assert_same_values(test, op, function, call, ours, theirs)
