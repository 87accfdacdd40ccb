"""Runs a written model in ONNX Runtime, and compares it with PyTorch."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import onnxruntime
import torch
from torch import Tensor

from torch_ort._export.signature import Call, as_real, results_of
from torch_ort._export.trace import Axes, Axis, Trace, dynamic_axes_of
from torch_ort._fx.segment import is_random
from torch_ort._tracing.tracer import attributes_restored
from torch_ort._writing.tensors import CODES, DTYPES
from torch_ort._writing.writer import ancestors

# Relative to each element, and a tenth of it to the largest one.
_TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-3, torch.float16: 2e-2}
_ROUGHEST = 1e-1


class VerificationError(RuntimeError):
    """The model that was written does not compute what PyTorch does."""


def to_ort(x: Tensor) -> onnxruntime.OrtValue:
    """NumPy lacks some dtypes, so each travels as the integer of its width."""
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.itemsize]
    array = x.cpu().contiguous().view(bits).numpy()
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array, CODES[x.dtype])


def from_ort(value: onnxruntime.OrtValue) -> Tensor:
    dtype = DTYPES[value.element_type()]
    return torch.from_dlpack(value) if dtype == torch.bfloat16 else torch.from_numpy(value.numpy())


def _difference(actual: Tensor, expected: Tensor, is_random: bool) -> str | None:
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"it is {actual.dtype}{[*actual.shape]}, not {expected.dtype}{[*expected.shape]}"
    if is_random or expected.numel() == 0:
        return None
    rtol = atol = 0.0
    if expected.is_floating_point():
        rtol = _TOLERANCES.get(expected.dtype, _ROUGHEST)
        # A mask's lowest number would excuse anything.
        sizes = expected.abs().nan_to_num(0, 0, 0)
        largest = sizes.masked_fill(sizes > torch.finfo(sizes.dtype).max / 4, 0).max().item()
        atol = rtol / 10 * max(largest, 1e-2)
    try:
        torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)
    except AssertionError as error:
        return str(error)
    return None


@contextlib.contextmanager
def _state_restored(call: Call, traced: Trace) -> Iterator[None]:
    saved = [(x, x.data, x.clone()) for x in traced.updated]
    try:
        with attributes_restored(call.module):
            yield
    finally:
        for x, data, before in saved:
            x.data = data
            if not torch.equal(x, before):  # a write would upset a pending backward()
                x.copy_(before)


class Verifier:
    def __init__(self, call: Call, axes: Axes, traced: Trace, output_names: Sequence[str]) -> None:
        self._call, self._axes, self._traced = call, dynamic_axes_of(call, axes), traced
        self._names = output_names
        self._are_random = [any(map(is_random, ancestors([x]))) for x in traced.outputs]

    @torch.no_grad()
    def __call__(self, model: bytes | Path) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        try:
            self._session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        except Exception as error:
            raise VerificationError(f"ONNX Runtime cannot load the model: {error}") from error
        example = {axis: axis[1] for axis in self._traced.symbols}
        self._compare(example, self._expected(example))
        for axis, size in example.items():
            sizes = sorted({1, size + 1, 2 * size + 1} - {size})
            if size > 0:
                self._try(example, axis, 0)
            if not sum(self._try(example, axis, other) for other in sizes):
                warnings.warn(
                    f"torch_ort: the axis '{axis[0]}' was verified only at {size}, "
                    f"since PyTorch or the model refuses {sizes}",
                    stacklevel=5,
                )

    def _try(self, example: Mapping[Axis, int], axis: Axis, size: int) -> bool:
        """If the axis cannot change alone, another one goes along, as a mask does with a length."""
        for moved in [{axis}, *({axis, other} for other in example if other != axis)]:
            sizes = {x: n + (size - example[axis]) * (x in moved) for x, n in example.items()}
            if min(sizes[x] for x in moved) < min(size, 1) or self._traced.broken_by(sizes):
                continue
            try:
                expected = self._expected(sizes)
            except Exception:  # The code has its own limits on sizes.
                continue
            self._compare(sizes, expected)
            return True
        return False

    def _inputs(self, sizes: Mapping[Axis, int]) -> list[Tensor]:
        """The example's values are repeated, so that indices and masks stay valid."""
        inputs = []
        for x, axes in zip(self._call.examples, self._axes, strict=True):
            for i, axis in axes.items():
                if x.size(i) == 0:
                    x = x.new_zeros([*x.shape[:i], sizes[axis], *x.shape[i + 1 :]])
                else:
                    x = x.index_select(i, torch.arange(sizes[axis], device=x.device) % x.size(i))
            inputs.append(x.clone(memory_format=torch.contiguous_format))
        return inputs

    def _expected(self, sizes: Mapping[Axis, int]) -> list[Tensor]:
        with _state_restored(self._call, self._traced):
            results = results_of(self._call(self._inputs(sizes)))
            return [as_real(leaf.tensor).to("cpu", copy=True) for leaf in results]

    def _compare(self, sizes: Mapping[Axis, int], expected: Sequence[Tensor]) -> None:
        where = ", ".join(f"{name}={size}" for (name, _), size in sizes.items()) or "the example"
        feed = dict(zip(self._call.names, map(to_ort, self._inputs(sizes)), strict=True))
        try:
            values = self._session.run_with_ort_values(None, feed)
        except Exception as error:
            if any(n == 0 < axis[1] for axis, n in sizes.items()):
                return  # Many of ONNX Runtime's kernels refuse an empty tensor.
            raise VerificationError(f"the model fails at {where}: {error}") from error
        if len(values) != len(expected):
            raise VerificationError(
                f"at {where}, PyTorch has {len(expected)} results, not {len(values)}"
            )
        for name, value, x, drawn in zip(
            self._names, values, expected, self._are_random, strict=True
        ):
            if problem := _difference(from_ort(value), x, drawn):
                raise VerificationError(f"'{name}' differs from PyTorch's at {where}: {problem}")
