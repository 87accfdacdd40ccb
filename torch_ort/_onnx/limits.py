"""What a file may ask for. docs/onnx.md states the same numbers."""

import math
from collections.abc import Sequence
from typing import Any

FILE_BYTES = 2**31 - 1  # all that protobuf can hold
NODES = 1_000_000  # with each call of a function replaced by its body
INLINED_BYTES = 2**30
DEPTH = 16  # of graphs and functions within each other
RANK = 32
EXTERNAL_READS = 2  # how many times over the data of a file may be read
DUPLICATES = 256  # how many times a file's weights its duplicates of them may come to
DUPLICATE_BYTES = 2**28  # or else this many
EMPTY_ELEMENTS = 2**20  # of a stored tensor that is empty, without its axes of size 0
ELEMENTS = 2**32  # of a tensor that is made from sizes alone
PIXELS = 2**26  # of one channel of a convolution or pooling, which kernels count in 32 bits
GROWTH = 16  # or else this many times those of its input
SETTING = 2**20  # a pad, a stride, a window, or a number of groups or heads
TRIPS = 1_000_000


def require_within(amount: int, limit: int, what: str) -> None:
    if amount > limit:
        raise ValueError(f"{what} is {amount:,}, and the limit is {limit:,}")


def require_trips(count: Any, what: str = "trips") -> None:
    if type(count) is int:
        require_within(count, TRIPS, f"the number of {what}")


def require_settings(what: str, *values: Any, least: int = 1) -> None:
    """PyTorch's kernels multiply these and divide by them, and do not all check them first."""
    for value in values:
        if type(value) is int and not least <= value <= SETTING:
            raise ValueError(f"its {what} must be from {least:,} to {SETTING:,}, not {value:,}")


def require_shape(shape: Sequence[Any], limit: int = ELEMENTS) -> None:
    """An axis of size 0 counts as 1, since a sum or a product over it leaves the other axes."""
    require_within(len(shape), RANK, "the rank")
    if all(type(size) is int for size in shape):
        what = f"the number of elements{' but for the empty axes' if 0 in shape else ''}"
        require_within(abs(math.prod(filter(None, shape))), limit, what)


def require_stored_shape(shape: Sequence[int]) -> None:
    """Data of the right length vouches for a shape, unless the tensor is empty."""
    require_within(len(shape), RANK, "its rank")
    if any(size < 0 for size in shape):
        raise ValueError(f"its shape is {list(shape)}")
    if 0 in shape:
        require_shape(shape, EMPTY_ELEMENTS)
