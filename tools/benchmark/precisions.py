"""The precisions at which a workload is raced."""

from dataclasses import dataclass
from typing import Literal

Precision = Literal["float32", "bfloat16", "int8", "int4"]
Unit = Literal["FMA", "BF16", "VNNI", "memory"]

GROUP_SIZE = 32  # int4 weights that share a scale


@dataclass(frozen=True)
class Format:
    bits: int  # of a weight, without its scale
    unit: Unit  # the instructions that multiply it fastest
    most_error: (
        float  # an answer further than this from float32's, as a share of its norm, is wrong
    )


PRECISIONS: dict[Precision, Format] = {
    "float32": Format(32, "FMA", 1e-3),
    "bfloat16": Format(16, "BF16", 0.1),
    "int8": Format(8, "VNNI", 0.35),
    "int4": Format(4, "VNNI", 0.6),
}
FLOATS: tuple[Precision, ...] = ("float32", "bfloat16")
