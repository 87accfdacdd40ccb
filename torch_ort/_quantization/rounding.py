"""Rounds weights to integers. The results are the same on every processor."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

INT4_BLOCK = 32
_PIECE = 1 << 20  # how many weights are widened at a time


def _in_pieces(
    weight: Tensor, round_rows: Callable[[Tensor], tuple[Tensor, Tensor]]
) -> tuple[Tensor, Tensor]:
    pieces = weight.detach().split(max(_PIECE // weight.size(1), 1))
    codes, scales = zip(*(round_rows(rows.float().contiguous()) for rows in pieces), strict=True)
    return torch.cat(codes), torch.cat(scales)


def _steps(x: Tensor, scales: Tensor) -> Tensor:
    return torch.where(scales == 0, 0, x / scales).round()


def to_int8(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Codes from -127 to 127, and a column with each row's scale, in the weight's dtype."""

    def round_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
        scales = (rows.abs().amax(1, keepdim=True) / 127).to(weight.dtype)
        return _steps(rows, scales).clamp(-127, 127).to(torch.int8), scales

    return _in_pieces(weight, round_rows)


def to_int4(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Codes in the format "uint4", and a bfloat16 scale for each block. The level -8 has no
    opposite, so a block's largest weight takes it, whatever its sign."""

    def round_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
        blocks = F.pad(rows, (0, -rows.size(1) % INT4_BLOCK)).unflatten(1, (-1, INT4_BLOCK))
        least, most = blocks.amin(2, keepdim=True), blocks.amax(2, keepdim=True)
        scales = (torch.where(most > -least, most, least) / -8).bfloat16()
        codes = (_steps(blocks, scales).clamp(-8, 7) + 8).flatten(1)
        return (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8), scales.squeeze(2)

    return _in_pieces(weight, round_rows)
