"""Complex tensors in a segment's graph, which has only real dtypes.

A kernel of PyTorch's takes and gives one as a real value with a last axis of 2. An op that only
moves elements is lowered twice, for the real parts and for the imaginary parts.
"""

from typing import Any

import torch

from torch_ort._fx.symbols import NotLowerable

# With views, these are the ops that are lowered by parts, if every number that they get is 0.
MOVES_ELEMENTS = frozenset(
    f"aten::{name}"
    for name in (
        *("clone", "copy", "_to_copy", "_unsafe_view", "cat", "flip", "roll", "constant_pad_nd"),
        *("slice_scatter", "select_scatter", "empty.memory_format", "empty_like"),
        *("empty_strided", "new_empty_strided"),
        *("zeros", "zeros_like", "new_zeros", "full", "full_like", "new_full"),
    )
)


def lower(lowering: Any, name: str, operands: tuple[Any, ...], *types: Any) -> list[int]:
    handles: list[int] | None = lowering.call(name, operands, types)
    if handles is None:
        raise NotLowerable("arguments that the rule does not cover")
    return handles


class Complex:
    """A complex value in either form. The other form is added to the graph when it is needed."""

    def __init__(
        self, lowering: Any, part_type: tuple[torch.dtype, Any], handles: int | tuple[int, int]
    ) -> None:
        self._lowering = lowering
        self._dtype, self._sizes = part_type
        self._pairs = handles if isinstance(handles, int) else None
        self._parts = None if isinstance(handles, int) else handles

    def pairs(self) -> int:
        """The value with a last axis of 2."""
        if self._pairs is None:
            columns = [self._call("unsqueeze", (("value", x), -1), 1) for x in self.parts()]
            self._pairs = self._call("cat", (("list", *(("value", x) for x in columns)), -1), 2)
        return self._pairs

    def parts(self) -> tuple[int, int]:
        if self._parts is None:
            real, imag = (self._call("select.int", (("value", self._pairs), -1, i)) for i in (0, 1))
            self._parts = real, imag
        return self._parts

    def conjugate(self) -> "Complex":
        real, imag = self.parts()
        negated = self._call("neg", (("value", imag),))
        return Complex(self._lowering, (self._dtype, self._sizes), (real, negated))

    def _call(self, name: str, operands: tuple[Any, ...], *last_axis: int) -> int:
        result_type = self._dtype, (*self._sizes, *last_axis)
        return lower(self._lowering, f"aten::{name}", operands, result_type)[0]
