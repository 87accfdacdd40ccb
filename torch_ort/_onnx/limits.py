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
ELEMENTS = 2**32  # of a tensor that is made from sizes alone
TRIPS = 1_000_000


def require_within(amount: int, limit: int, what: str) -> None:
    if amount > limit:
        raise ValueError(f"{what} is {amount:,}, and the limit is {limit:,}")


def require_shape(shape: Sequence[Any]) -> None:
    require_within(len(shape), RANK, "the rank")
    if all(type(size) is int for size in shape):
        require_within(math.prod(shape), ELEMENTS, "the number of elements")
