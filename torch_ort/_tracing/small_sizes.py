"""Traces a function once more for each size of 0 or 1 that it treats apart, under an If.

For `x.new_zeros(4) if x.size(0) == 0 else x.mean(0)` that gives If(n == 0, zeros, mean).
"""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from torch_ort._private import first_expression
from torch_ort._tracing.decisions import Case, Decisions
from torch_ort._tracing.markers import have_one_type, onnx_node, template


def unless(cases: Collection[Case], symbols: Mapping[str, sympy.Symbol]) -> Any:
    """The condition that not all of these hold. SymPy would take `n != 0` for true."""
    return sympy.Or(*(sympy.Ne(symbols[name], n, evaluate=False) for name, n in sorted(cases)))


def _with_size(inputs: Sequence[Tensor], size: Any, n: int) -> list[Tensor]:
    """An axis that is known to be a sum with this size, as a mask's is, shrinks along."""
    resized = []
    for x in inputs:
        for axis, length in enumerate(x.shape):
            own: Any = length
            rest = None if isinstance(own, int) else own.node.expr - size.node.expr
            if rest == 0:
                x = x.index_select(axis, torch.zeros(n, dtype=torch.int64))
            elif rest is not None and rest.free_symbols.isdisjoint(size.node.expr.free_symbols):
                x = x.index_select(axis, torch.arange(own - size + n))
        resized.append(x)
    return resized


class Branches:
    def __init__(
        self, function: Callable[..., list[Tensor]], decisions: Decisions, inputs: Sequence[Tensor]
    ) -> None:
        self._function, self._decisions = function, decisions
        self._places = {
            first_expression(size).name: (i, axis)
            for i, x in enumerate(inputs)
            for axis, size in enumerate(x.shape)
            if not isinstance(size, int)
        }
        self.refused: list[frozenset[Case]] = []  # the sizes for which no branch can be had

    def trace(
        self,
        inputs: Sequence[Tensor],
        cases: frozenset[Case] | None,
        given: frozenset[Case] = frozenset(),
        excluded: frozenset[Case] = frozenset(),
    ) -> list[Tensor]:
        """With a branch for each of `cases`, or if that is None, for each that the function asks
        about. In this branch the `given` cases hold, and the `excluded` ones do not."""
        decisions = self._decisions
        decisions.asked.clear()
        results = self._function(*(x.clone() for x in inputs))
        wrong = {(name, 0) for name in decisions.wrong_at_zero} - excluded
        pending = sorted((decisions.asked | wrong) & cases if cases else decisions.asked - excluded)
        self.refused += [given | {case} for case in sorted(wrong.difference(pending))]
        for index, (name, n) in enumerate(pending):  # The last is tested first.
            i, axis = self._places[name]
            size, path = inputs[i].size(axis), given | {(name, n)}
            if isinstance(size, int):
                continue
            decisions.wrong_at_zero.clear()
            special, count = [], len(self.refused)
            with contextlib.suppress(Exception):  # The code refuses that size, so the model does.
                with decisions.recording(False):
                    resized = _with_size(inputs, size, n)
                special = self.trace(resized, None, path, excluded.union(pending[index + 1 :]))
            if not have_one_type(special, results):
                self.refused[count:] = [path]
                continue
            holds = torch.scalar_tensor(size, dtype=torch.int64) == n
            like = [template(x.shape, x.dtype) for x in results]
            results = onnx_node("If", [holds, *special, *results], like)
        decisions.wrong_at_zero.clear()
        return results
